"""Keeps one experiment from taking over the folder of another.

A `run.dir` on the command line is what the user means. One that comes from a file or by default may have been copied,
inherited or be the same by chance, so a run remembers which configs have started it, and refuses others.
"""

import os
from collections.abc import Collection
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.identity import Starter, read_identity
from megatrain.config import Config
from megatrain.config.loading import ConfigRequest, flatten
from megatrain.errors import UserError


def run_of(file: Path) -> Path | None:
    """The run that saved this config file, in its folder or in one of its checkpoints."""
    if file.name != folder.CONFIG:
        return None
    if folder.is_run_folder(file.parent):
        return file.parent
    return folder.run_folder_of(file.parent) if folder.is_checkpoint(file.parent) else None


def starter_of(request: ConfigRequest, run_dir: Path) -> Starter:
    if request.file is None:
        return Starter(request.preset or "tiny", None)
    return Starter(os.path.abspath(request.file), os.path.relpath(request.file, run_dir))


def check_owner(request: ConfigRequest, run_dir: Path, changed: Collection[str]) -> None:
    """Refuses to resume the run in `run_dir` from a config that is not its own. `changed` has the keys that differ."""
    if "run.dir" in flatten(request.overrides) or (request.file and run_of(request.file)):
        return
    identity, this = read_identity(run_dir), starter_of(request, run_dir)
    starters = identity.starters if identity else ()
    if any(_is_same(this, starter) for starter in starters):
        return
    # A file that is gone has been renamed. A run from before starters were recorded has none.
    others = [starter.config for starter in starters if starter.relative is None or os.path.exists(starter.config)]
    inherited = "run.dir" in flatten(request.bases) and "run.dir" not in flatten(request.own)
    is_saved_config = Config.model_fields.keys() <= request.own.keys() and "run.allow_changes" in flatten(request.own)
    if others or (set(changed) - {"run.dir"} and (inherited or is_saved_config)):
        whose = f"the run of {others[0]}" if others else "a run with other settings"
        raise UserError(
            f"{run_dir} holds {whose}, and {request.file or this.config} would train there too. For a new experiment, "
            f"set run.dir to a new folder, with train.resume_from={run_dir} if it should go on from that run. "
            f"To resume the run itself, add run.dir={run_dir} to the command"
        )


def _is_same(this: Starter, other: Starter) -> bool:
    """The same file, or one that has moved together with the run's folder."""
    if this.relative is None or other.relative is None:
        return this == other
    return this.relative == other.relative or os.path.realpath(this.config) == os.path.realpath(other.config)
