"""`megatrain average`: writes the mean of several checkpoints as a model."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatrain.cli.options import AsJson, Format, Plugins
from megatrain.errors import UserError
from megatrain.files import expand_home

MOST_MODELS = 1000


def average(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Checkpoints, or any models of one shape.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    format: Format = "fp32",
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Write the mean of checkpoints as a Hugging Face folder, which every command takes as a MODEL."""
    if not 2 <= len(models) <= MOST_MODELS:
        raise UserError(
            f"give 2 to {MOST_MODELS} models, such as RUN/checkpoints/step-*; a run folder means its newest checkpoint"
        )

    from megatrain.infer.averaging import mean_of
    from megatrain.infer.export import export
    from megatrain.infer.saved import open_model
    from megatrain.parallel.world import read_launch

    if read_launch().rank:  # one process reads any layout
        return
    opened, out = [open_model(model) for model in models], expand_home(out)
    mean, origin = mean_of(opened)
    written = export(mean, out, format, origin=origin)
    if len({(model.run.run.seed, model.run.train.init_from) for model in opened if model.run}) > 1:
        written.notes.append("these runs differ in run.seed or train.init_from; a mean needs a common ancestor")
    if as_json:
        sources = [str(model.path) for model in opened]
        print(json.dumps({"out": str(out), "sources": sources, "format": format, **asdict(written)}))
        return
    print(f"{out}: the mean of {len(opened)} models, {written.bytes / 1e6:,.1f} MB in {format}")
    for note in written.notes:
        print(note)
