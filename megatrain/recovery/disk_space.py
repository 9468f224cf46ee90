"""Checks at the start of a run that the disk has room for all the checkpoints that the run will keep."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from megatrain.checkpoint.retention import CheckpointSummary, last_before_decay
from megatrain.config import Config
from megatrain.errors import UserError


def check_space(
    config: Config,
    run_dir: Path,
    steps_done: int,
    size: int,
    existing: Sequence[CheckpointSummary],
    say: Callable[[str], None],
) -> None:
    """Refuses a run whose checkpoints, of `size` bytes each, would fill the disk. It has the `existing` ones so far.

    Milestones only get a warning, as the user can move them away while the run goes on.
    """
    free = shutil.disk_usage(run_dir).free
    lasting = last_before_decay([checkpoint for checkpoint in existing if not checkpoint.rolled_back])
    # These will be superseded, so new checkpoints take their room.
    replaceable = sum(not checkpoint.is_milestone and checkpoint not in lasting for checkpoint in existing)
    kinds = _kept_at_once(config, steps_done)
    at_once = min(sum(kinds.values()), replaceable + config.train.steps - steps_done)
    needed = max(at_once - replaceable, 1) * size
    if free < needed:
        raise UserError(
            f"{run_dir} has {free / 1e9:.3g} GB free, and its checkpoints need {needed / 1e9:.3g} GB more: "
            f"{size / 1e9:.3g} GB each, {max(at_once, replaceable + 1)} at once ({', '.join(kinds)}). "
            "Make room, choose another run.dir, or try checkpoint.keep=1 checkpoint.keep_best=false"
        )
    every = config.checkpoint.milestone_every
    milestones = config.train.steps // every - steps_done // every if every else 0
    if free < needed + milestones * size:
        say(
            f"warning: {run_dir} has room for {(free - needed) // size} of the {milestones} milestones to come; "
            "move them away as the run goes, or raise checkpoint.milestone_every"
        )


def _kept_at_once(config: Config, steps_done: int) -> dict[str, int]:
    """Returns the most checkpoints of each kind that can be on the disk together, milestones aside."""
    settings = config.checkpoint
    validates = config.train.validate_every > 0
    kinds = {"the newest": settings.keep, "the one being written": 1}
    # Only `checkpoint.every` moves the target of a rollback, so other saves do not replace it.
    if settings.every and (settings.every_minutes or validates):
        kinds["a rollback's target"] = 1
    if settings.keep_best and validates:
        kinds["the best"] = 1
    before_decay = config.last_step_before_decay
    if settings.keep_before_decay and before_decay is not None and steps_done <= before_decay:
        kinds["the last before the decay"] = 1
    return kinds
