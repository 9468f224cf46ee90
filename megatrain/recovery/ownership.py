"""Keeps one experiment from taking over the folder of another.

A `run.dir` on the command line is what the user means. One that comes from a file or by default may have been copied,
inherited or be the same by chance. So a run remembers the configs that have started it, its starters, and refuses
others.
"""

import os
from collections.abc import Collection
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.identity import Starter, read_identity
from megatrain.config import Config
from megatrain.config.loading import ConfigRequest, flatten
from megatrain.errors import UserError


def run_that_saved(config_file: Path) -> Path | None:
    """Returns the run that wrote this config file, into its folder or into one of its checkpoints, if any did."""
    if config_file.name != folder.CONFIG:
        return None
    parent = config_file.parent
    if folder.is_run_folder(parent):
        return parent
    return folder.run_folder_of(parent) if folder.is_checkpoint(parent) else None


def starter_of(request: ConfigRequest, run_dir: Path) -> Starter:
    """Returns the record of the config file or the preset that a command names."""
    if request.file is None:
        return Starter(request.preset or "tiny", None)
    return Starter(os.path.abspath(request.file), os.path.relpath(request.file, run_dir))


def check_owner(request: ConfigRequest, run_dir: Path, changed: Collection[str]) -> None:
    """Refuses to resume the run in `run_dir` from a config that is not its own. `changed` has the keys that differ."""
    if "run.dir" in flatten(request.overrides) or (request.file and run_that_saved(request.file)):
        return
    identity = read_identity(run_dir)
    starters = identity.starters if identity else ()  # a run from before starters were recorded has none
    this = starter_of(request, run_dir)
    if any(_is_same(this, starter) for starter in starters):
        return
    # A starter whose file is gone has been renamed, and may well be this one.
    others = [starter.config for starter in starters if starter.relative is None or os.path.exists(starter.config)]
    differs = bool(set(changed) - {"run.dir"})
    if others or (differs and _borrows_run_dir(request)):
        whose = f"the run of {others[0]}" if others else "a run with other settings"
        raise UserError(
            f"{run_dir} holds {whose}, and {request.file or this.config} would train there too. For a new experiment, "
            f"set run.dir to a new folder, with train.resume_from={run_dir} if it should go on from that run. "
            f"To resume the run itself, add run.dir={run_dir} to the command"
        )


def _borrows_run_dir(request: ConfigRequest) -> bool:
    """Whether the file inherits `run.dir` from its `base`, or is a copy of a config that a run saved."""
    own_keys = flatten(request.own)
    inherits = "run.dir" in flatten(request.bases) and "run.dir" not in own_keys
    is_saved_config = Config.model_fields.keys() <= request.own.keys() and "run.allow_changes" in own_keys
    return inherits or is_saved_config


def _is_same(this: Starter, other: Starter) -> bool:
    """Whether these are the same preset, the same file, or a file that has moved together with the run's folder."""
    if this.relative is None or other.relative is None:
        return this == other
    return this.relative == other.relative or os.path.realpath(this.config) == os.path.realpath(other.config)
