"""Whether the disk has room for all the checkpoints that a run will keep."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from megatrain.checkpoint.retention import Summary, before_decay
from megatrain.config import Config
from megatrain.errors import UserError


def check_space(
    config: Config, run_dir: Path, done: int, size: int, own: Sequence[Summary], say: Callable[[str], None]
) -> None:
    """Refuses a run whose checkpoints, of `size` bytes each, would fill the disk. It has `own` after `done` steps."""
    plan, last, free = config.checkpoint, config.train.steps, shutil.disk_usage(run_dir).free
    lasting = before_decay([checkpoint for checkpoint in own if not checkpoint.rolled_back])
    held = sum(not checkpoint.is_milestone and checkpoint not in lasting for checkpoint in own)  # and will make room
    decay = config.last_step_before_decay if plan.keep_before_decay else None
    kinds = {
        "the newest": plan.keep,
        "the one being written": 1,
        # Only `checkpoint.every` moves the target of a rollback, so other saves do not replace it.
        "a rollback's target": int(bool(plan.every and (plan.every_minutes or config.train.validate_every))),
        "the best": int(plan.keep_best and config.train.validate_every > 0),
        "the last before the decay": int(decay is not None and done <= decay),
    }
    at_once = min(sum(kinds.values()), held + last - done)
    if free < (need := max(at_once - held, 1) * size):
        raise UserError(
            f"{run_dir} has {free / 1e9:.3g} GB free, and its checkpoints need {need / 1e9:.3g} GB more: "
            f"{size / 1e9:.3g} GB each, {max(at_once, held + 1)} at once "
            f"({', '.join(kind for kind, count in kinds.items() if count)}). Make room, choose another run.dir, or "
            "try checkpoint.keep=1 checkpoint.keep_best=false"
        )
    milestones = last // plan.milestone_every - done // plan.milestone_every if plan.milestone_every else 0
    if free < need + milestones * size:
        say(
            f"warning: {run_dir} has room for {(free - need) // size} of the {milestones} milestones to come; "
            "move them away as the run goes, or raise checkpoint.milestone_every"
        )
