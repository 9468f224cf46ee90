"""Looks at `run.dir` before training starts: whether it can be written, and which run it holds already.

Nothing here changes the folder or imports torch.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import JOURNAL, METRICS, Checkpoint
from megatrain.config import Config
from megatrain.errors import UserError
from megatrain.recovery.journal import has_saved
from megatrain.recovery.stops import STOP_FILE

# What a folder may hold before a run starts in it, besides hidden files. Schedulers open their logs before the job.
HARMLESS_NAMES = ("data", "lost+found", STOP_FILE)
LOG_SUFFIXES = (".log", ".out", ".err")


@dataclass(frozen=True)
class EarlierRun:
    """The run that a folder holds already."""

    last_start: Config
    """The config of its last start, which may be newer than that of its checkpoint."""
    checkpoint: Checkpoint | None
    """Its newest checkpoint that opens."""

    @property
    def config(self) -> Config:
        """The config under which the weights were trained."""
        return self.checkpoint.config if self.checkpoint else self.last_start


def check_folder(run_dir: Path) -> None:
    """Refuses a folder that cannot be written, or that holds something other than a run."""
    nearest = next(path for path in (run_dir, *run_dir.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"run.dir={run_dir} cannot be written, as {nearest} is not a writable folder; choose another")
    if folder.is_run_folder(run_dir):
        return
    for entry in run_dir.glob("[!.]*"):
        if entry.name not in HARMLESS_NAMES and entry.suffix not in LOG_SUFFIXES:
            raise UserError(f"run.dir={run_dir} holds {entry.name} and is not a run; choose a new or empty folder")


def find_earlier_run(run_dir: Path) -> EarlierRun | None:
    """Returns the run in the folder, if it has got as far as logging a step.

    A run that has saved checkpoints, of which none opens, is refused: starting it again would hide the loss.
    """
    config_file = run_dir / folder.CONFIG
    problems = []
    for path in reversed(folder.list_checkpoints(run_dir)):
        try:
            checkpoint = folder.open_checkpoint(path)
        except folder.DamagedCheckpoint as error:
            problems.append(error.problem)
        else:
            last_start = folder.read_saved_config(config_file) if config_file.is_file() else checkpoint.config
            return EarlierRun(last_start, checkpoint)
    if problems or has_saved(run_dir):
        raise no_checkpoint_loads(run_dir, problems or ["its journal tells of checkpoints, and they are gone"])
    metrics = run_dir / METRICS
    if (run_dir / JOURNAL).is_file() and metrics.is_file() and metrics.stat().st_size > 0:
        return EarlierRun(folder.read_saved_config(config_file), None)
    return None


def no_checkpoint_loads(run_dir: Path, problems: Iterable[str]) -> UserError:
    """Returns the error for a run that cannot be resumed, with one line for each problem."""
    lines = "".join(f"\n  {problem}" for problem in problems)
    return UserError(f"no checkpoint of {run_dir} loads. Put a good one back, or set run.dir to start anew:{lines}")
