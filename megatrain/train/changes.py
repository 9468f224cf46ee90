"""What a run folder holds already, and which differences from it a resume or a branch may have."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import JOURNAL, METRICS, Checkpoint
from megatrain.config import Config
from megatrain.config.loading import flatten
from megatrain.data import Corpus
from megatrain.errors import UserError
from megatrain.train.journal import has_saved
from megatrain.train.stops import STOP_FILE

# Prefixes of keys. These make it another run:
FIXED = (
    *("model.", "run.seed", "train.init_from", "train.resume_from", "train.freeze_trunk", "train.indexer_stage"),
    *("data.seq_len", "data.vocab_size", "data.mask_documents"),
)
# These are free; the data is judged by its contents. Any other key changes what is learnt, and needs permission.
HARMLESS = (
    *("run.", "data.", "parallel.", "checkpoint.", "recovery.", "precision.backend", "train.steps", "train.log_every"),
    *("train.micro_batch_size", "train.recompute", "train.compile", "train.profile", "train.validat"),
)
JUMP = 2  # the factor by which the learning rate must change to count as a jump
Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Earlier:
    last_start: Config
    checkpoint: Checkpoint | None  # the newest that opens

    @property
    def config(self) -> Config:
        """The one under which the weights were trained."""
        return self.checkpoint.config if self.checkpoint else self.last_start


def check_folder(run_dir: Path) -> None:
    """Refuses a folder that cannot be written, or that holds something other than a run."""
    nearest = next(path for path in (run_dir, *run_dir.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"run.dir={run_dir} cannot be written, as {nearest} is not a writable folder; choose another")
    for entry in () if folder.is_run_folder(run_dir) else run_dir.glob("[!.]*"):
        if entry.name not in ("data", "lost+found", STOP_FILE) and entry.suffix not in (".log", ".out", ".err"):
            raise UserError(f"run.dir={run_dir} holds {entry.name} and is not a run; choose a new or empty folder")


def find_earlier(run_dir: Path) -> Earlier | None:
    """The run in the folder, if it has got as far as logging a step."""
    problems, file = [], run_dir / folder.CONFIG
    for path in reversed(folder.list_checkpoints(run_dir)):
        try:
            checkpoint = folder.open_checkpoint(path)
        except folder.DamagedCheckpoint as error:
            problems.append(str(error))
        else:
            return Earlier(folder.read_saved_config(file) if file.is_file() else checkpoint.config, checkpoint)
    if problems or has_saved(run_dir):
        raise none_loads(run_dir, problems or ["its journal tells of checkpoints, and they are gone"])
    logged = (run_dir / JOURNAL).is_file() and (run_dir / METRICS).is_file() and (run_dir / METRICS).stat().st_size
    return Earlier(folder.read_saved_config(file), None) if logged else None


def none_loads(run_dir: Path, problems: Iterable[str]) -> UserError:
    lines = "".join(f"\n  {problem.removesuffix(folder.USE_ANOTHER)}" for problem in problems)
    return UserError(f"no checkpoint of {run_dir} loads. Put a good one back, or set run.dir to start anew:{lines}")


def is_free(key: str) -> bool:
    return key.startswith(HARMLESS) and not key.startswith(FIXED)


def between(was: Config, now: Config) -> Changes:
    """The keys that differ, each with its old and new value. A vocabulary that is not settled yet is no difference."""
    now = now.with_keys("model", vocab_size=now.model.vocab_size or was.model.vocab_size)
    before, after = flatten(was.model_dump()), flatten(now.model_dump())
    changes = {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}
    changes.pop("run.allow_changes", None)
    return changes


def review_resume(earlier: Earlier, config: Config) -> Changes:
    """The keys that differ, if the run may go on with them."""
    run_dir, checkpoint, changes = config.run.dir, earlier.checkpoint, between(earlier.config, config)
    another = f"{run_dir} holds another run; set run.dir to a new folder"
    if "train.resume_from" in changes and config.train.resume_from:
        raise UserError(f"a branch needs a folder of its own, and {run_dir} holds a run; set run.dir to a new folder")
    # Without a checkpoint there is no record of the data's contents, so its keys have to do.
    fixed = FIXED if checkpoint else (*FIXED, "data.")
    _refuse(f"{another}, or undo", {key: change for key, change in changes.items() if key.startswith(fixed)})
    learning = {key: change for key, change in changes.items() if not key.startswith(HARMLESS)}
    branch = f"set run.dir to a new folder, with train.resume_from={run_dir} to go on from this run"
    if checkpoint and checkpoint.step > config.train.steps:
        raise UserError(
            f"{run_dir} is at step {checkpoint.step}, past train.steps={config.train.steps}; "
            f"set run.dir to a new folder, or train.steps to {checkpoint.step} or more"
        )
    if checkpoint and checkpoint.step == config.train.steps:
        _refuse(f"{run_dir} holds a finished run; {branch}; or undo", learning)
    if not config.run.allow_changes:
        _refuse(f"{another}, or add run.allow_changes=true to resume it with these changes", learning)
        if checkpoint and (jump := rate_jump(checkpoint, config)):
            raise UserError(
                f"with train.steps={config.train.steps} in place of {earlier.config.train.steps}, {jump}. "
                f"Add run.allow_changes=true if you mean that, or {branch} under another schedule"
            )
    return changes


def review_branch(source: Checkpoint, config: Config) -> Changes:
    """A branch puts nothing at risk, so it may change all that a resume may, and needs no permission."""
    changes = between(source.config, config)
    for key in ("run.dir", "train.resume_from"):
        changes.pop(key, None)
    if "train.init_from" in changes and config.train.init_from:
        raise UserError(
            f"train.init_from={config.train.init_from} and train.resume_from={config.train.resume_from} are two places "
            "to start from; leave one out, or set it to null"
        )
    fixed = {key: change for key, change in changes.items() if key.startswith((*FIXED, "data.validation_tokens"))}
    _refuse(f"a branch of {source.path} keeps these; start from its weights with train.init_from, or undo", fixed)
    if source.step >= config.train.steps:
        raise UserError(
            f"{source.path} is at step {source.step}, which leaves nothing of train.steps={config.train.steps}; "
            "raise train.steps, or branch from an earlier checkpoint"
        )
    return changes


def rate_jump(checkpoint: Checkpoint, config: Config) -> str | None:
    """Describes how the new config moves the rate of the next step, if it moves it far."""
    step = checkpoint.step + 1
    was, now = (c.optimizer.lr_at(step, c.train.steps) for c in (checkpoint.config, config))
    if step <= config.train.steps and max(was, now) > JUMP * min(was, now):
        return f"the learning rate jumps from {was:.3g} to {now:.3g} at step {step}"
    return None


def review_data(checkpoint: Checkpoint, corpus: Corpus, trained: Path) -> None:
    """The samples read so far must be the same. `trained` is the run or checkpoint to name if they are not."""
    _refuse(
        f"{trained} was trained on other data; give it the same, or to go on with this data set run.dir to a new "
        f"folder, with train.resume_from={trained} and data.path",
        corpus.differences(checkpoint.state, checkpoint.config.train),
    )


def describe(changes: Changes) -> str:
    return "".join(f"\n  {key}: was {old}, now {new}" for key, (old, new) in changes.items())


def spell(value: Any) -> str:
    """A value as an override would give it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(", ", ": ")).replace('"', "")


def _refuse(message: str, changes: Changes) -> None:
    if changes:
        raise UserError(f"{message}:{describe(changes)}")
