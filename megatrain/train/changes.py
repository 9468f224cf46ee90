"""What a run folder holds already, and which differences from it a start may have."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import JOURNAL, METRICS
from megatrain.checkpoint.identity import IDENTITY
from megatrain.config import Config
from megatrain.config.loading import flatten
from megatrain.data import Corpus
from megatrain.errors import UserError
from megatrain.train.journal import has_saved
from megatrain.train.stops import STOP_FILE

# Prefixes of keys. These make it another run:
FIXED = (
    *("model.", "run.seed", "train.init_from", "train.freeze_trunk", "train.indexer_stage"),
    *("data.seq_len", "data.vocab_size", "data.mask_documents"),
)
# These are free; the data is judged by its contents. Any other key changes what is learnt, and needs permission.
HARMLESS = (
    *("run.", "data.", "parallel.", "checkpoint.", "recovery.", "precision.backend", "train.steps", "train.log_every"),
    *("train.micro_batch_size", "train.recompute", "train.compile", "train.profile", "train.validat"),
)
Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Earlier:
    config: Config
    checkpoint: folder.Checkpoint | None  # the newest that opens


def find_earlier(run_dir: Path) -> Earlier | None:
    """The run in the folder, if it has got as far as logging a step."""
    nearest = next(path for path in (run_dir, *run_dir.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"run.dir={run_dir} cannot be written, as {nearest} is not a writable folder; choose another")
    problems = []
    for path in reversed(folder.list_checkpoints(run_dir)):
        try:
            checkpoint = folder.open_checkpoint(path)
            return Earlier(checkpoint.config, checkpoint)
        except folder.DamagedCheckpoint as error:
            problems.append(str(error))
    if problems or has_saved(run_dir):
        raise none_loads(run_dir, problems or ["its journal tells of checkpoints, and they are gone"])
    if not (run_dir / JOURNAL).is_file():
        for entry in run_dir.glob("[!.]*"):
            expected = ("data", "lost+found", STOP_FILE, IDENTITY)
            if entry.name not in expected and entry.suffix not in (
                ".log",
                ".out",
                ".err",
            ):
                raise UserError(f"run.dir={run_dir} holds {entry.name} and is not a run; choose a new or empty folder")
    logged = (run_dir / METRICS).is_file() and (run_dir / METRICS).stat().st_size
    return Earlier(folder.read_saved_config(run_dir / folder.CONFIG), None) if logged else None


def none_loads(run_dir: Path, problems: Iterable[str]) -> UserError:
    lines = "".join(f"\n  {problem.removesuffix(folder.USE_ANOTHER)}" for problem in problems)
    return UserError(f"no checkpoint of {run_dir} loads. Put a good one back, or set run.dir to start anew:{lines}")


def review_config(earlier: Earlier, config: Config) -> Changes:
    """The keys that differ, each with its old and new value, if the run may go on with them."""
    run_dir, checkpoint = config.run.dir, earlier.checkpoint
    changes = _differences(flatten(earlier.config.model_dump()), flatten(config.model_dump()))
    changes.pop("run.allow_changes", None)
    another = f"{run_dir} holds another run; set run.dir to a new folder"
    # Without a checkpoint there is no record of the data's contents, so its keys have to do.
    fixed = FIXED if checkpoint else (*FIXED, "data.")
    _refuse(f"{another}, or undo", {key: change for key, change in changes.items() if key.startswith(fixed)})
    learning = {key: change for key, change in changes.items() if not key.startswith(HARMLESS)}
    if checkpoint and checkpoint.step > config.train.steps:
        raise UserError(
            f"{run_dir} is at step {checkpoint.step}, past train.steps={config.train.steps}; "
            f"set run.dir to a new folder, or train.steps to {checkpoint.step} or more"
        )
    if checkpoint and checkpoint.step == config.train.steps:
        _refuse(f"{run_dir} holds a finished run; set run.dir to a new folder, or undo", learning)
    if not config.run.allow_changes:
        _refuse(f"{another}, or add run.allow_changes=true to resume it with these changes", learning)
    return changes


def review_data(checkpoint: folder.Checkpoint, corpus: Corpus, run_dir: Path) -> None:
    """The samples read so far must be the same. The data may have moved, and what is yet to come may differ."""
    before, now = checkpoint.state["data"], corpus.identity(checkpoint.state["next_sample"])
    shared = {key: before[key] for key in before if key in now}
    changes = _differences(shared, {key: now[key] for key in shared})
    _refuse(f"{run_dir} was trained on other data; set run.dir to a new folder, or give it the same", changes)


def describe(changes: Changes) -> str:
    return "".join(f"\n  {key}: was {old}, now {new}" for key, (old, new) in changes.items())


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Changes:
    return {key: (before.get(key), now.get(key)) for key in before | now if before.get(key) != now.get(key)}


def _refuse(message: str, changes: Changes) -> None:
    if changes:
        raise UserError(f"{message}:{describe(changes)}")
