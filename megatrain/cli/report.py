"""`megatrain report`: writes one HTML page that compares runs."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatrain.cli.options import AsJson
from megatrain.errors import UserError
from megatrain.files import expand_home

MOST_RUNS = 100


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders. They may still be training.")],
    out: Annotated[Path, Option(help="The page to write, or an earlier report to replace.")] = Path("report.html"),
    as_json: AsJson = False,
) -> None:
    """Plot runs' losses, speed, expert load, FP8 underflow and restarts on one self-contained page."""
    if len(runs) > MOST_RUNS:
        raise UserError(f"a report takes at most {MOST_RUNS} runs, and {len(runs):,} were given")

    from megatrain.report.runs import read_run

    found = [read_run(run) for run in dict.fromkeys(runs)]

    from megatrain.report.page import summarise, write_page  # matplotlib is slow to import, so refusals come first

    write_page(found, expand_home(out))
    if as_json:
        print(json.dumps({"out": str(out), "runs": [summarise(run) for run in found]}))
        return
    states = "; ".join(f"{run.name} is {run.state} at step {run.last('step') or 0:.0f}" for run in found)
    print(f"{out}: {states}")
