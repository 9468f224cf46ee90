"""`megatrain export`: writes a saved model as a Hugging Face folder."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from megatrain.cli.options import AsJson, Format, Model, Plugins
from megatrain.errors import UserError
from megatrain.files import expand_home


def export(
    model: Model,
    out: Annotated[Path, Option(help="A new or empty folder, or an earlier export of the same run.")],
    format: Format = "bf16",
    shard_gb: Annotated[float, Option(help="Most gigabytes in one file, unless one tensor is larger.")] = 5,
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as a Hugging Face folder, for transformers, vLLM and SGLang."""
    if not 0 < shard_gb < 1e6:
        raise UserError(f"--shard-gb {shard_gb} must be a positive number of gigabytes, such as 5")

    from megatrain.infer.export import export as export_folder
    from megatrain.infer.saved import open_model
    from megatrain.parallel.world import read_launch

    if read_launch().rank:  # one process reads any layout
        return
    saved = open_model(model)
    out = expand_home(out)
    written = export_folder(saved, out, format, int(shard_gb * 1e9))
    if as_json:
        print(json.dumps({"out": str(out), "source": str(saved.path), "format": format, **asdict(written)}))
        return
    print(f"{out}: {written.tensors:,} tensors, {written.bytes / 1e6:,.1f} MB in {format}, from {saved.path}")
    for note in written.notes:
        print(note)
