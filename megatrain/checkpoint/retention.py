"""Decides which checkpoints of a run stay, and deletes those that are superseded.

A checkpoint is deleted only if this run is known to have saved it, it holds nothing but what was saved, and none of
these rules keeps it:

- it is among the newest `checkpoint.keep`, or a rollback would return to it;
- it is a milestone, or the last step of a run that finished there;
- it has the lowest validation loss;
- it is the last one before a `wsd` decay.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.logs import read_journal, validation_losses
from megatrain.config import Config
from megatrain.errors import UserError


@dataclass(frozen=True)
class CheckpointSummary:
    """What the rules need to know of a checkpoint."""

    path: Path
    step: int
    config: Config
    run_id: str | None  # None if it was saved before runs had ids
    val_loss: float | None
    files: frozenset[str]

    @property
    def rolled_back(self) -> bool:
        """Whether a rollback has set it aside."""
        return self.path.name.startswith(folder.ROLLED_BACK)

    @property
    def is_milestone(self) -> bool:
        """Whether it is kept for good: it ends a run, or has the file `KEEP`."""
        return self.step == self.config.train.steps or (self.path / folder.MILESTONE).exists()


class Retention:
    """Applies the rules to a run, whose `Identity` has these `ids`. Only the rank with the run's lock uses it."""

    def __init__(self, run_dir: Path, ids: Sequence[str]) -> None:
        self.run_dir = run_dir
        self.run_id = ids[-1]
        self._ids = ids
        self._summaries: dict[tuple[Path, int], CheckpointSummary] = {}  # by path and its index's time of change

    def prune(self, keep: int, anchors: Collection[int]) -> None:
        """Deletes what a new checkpoint supersedes. The newest `keep` stay, and so do the steps in `anchors`."""
        own = self.own_checkpoints()
        live = [checkpoint for checkpoint in own if not checkpoint.rolled_back]
        if not live:
            return
        # Those that a rollback left behind stay for as long as the live ones leave room for them.
        rolled_back = [checkpoint for checkpoint in own if checkpoint.rolled_back]
        staying = [*rolled_back, *live][-keep:]
        staying += [checkpoint for checkpoint in live if checkpoint.step in anchors]
        settings = live[-1].config.checkpoint
        if settings.keep_best:
            staying += best_validated(own)
        if settings.keep_before_decay:
            staying += last_before_decay(live)
        paths = {checkpoint.path for checkpoint in staying}
        for checkpoint in own:
            with suppress(OSError):  # someone may be moving it away
                if checkpoint.path not in paths and not checkpoint.is_milestone and _is_untouched(checkpoint):
                    folder.remove(checkpoint.path, checkpoint.files)

    def own_checkpoints(self) -> list[CheckpointSummary]:
        """Returns the checkpoints that this run saved and that open, oldest first. No other is ever deleted."""
        paths = [*folder.list_checkpoints(self.run_dir), *folder.list_rolled_back(self.run_dir)]
        summaries = {}
        for path in paths:
            if path.is_symlink():
                continue
            try:
                key = path, (path / folder.INDEX).stat().st_mtime_ns
                summaries[key] = self._summaries.get(key) or self._summarise(path)
            except (UserError, OSError):
                continue
        self._summaries = summaries
        return sorted(filter(self._is_own, summaries.values()), key=lambda checkpoint: checkpoint.step)

    def _summarise(self, path: Path) -> CheckpointSummary:
        checkpoint = folder.open_checkpoint(path)
        run_id = checkpoint.index.get("run_id")
        val_loss = self._logged_losses.get(checkpoint.step) if run_id is None else checkpoint.index.get("val_loss")
        return CheckpointSummary(path, checkpoint.step, checkpoint.config, run_id, val_loss, checkpoint.files)

    def _is_own(self, checkpoint: CheckpointSummary) -> bool:
        if checkpoint.run_id == self.run_id:
            return True
        # A copy of a run folder owns the copied checkpoints, unless it only copied a link to the original's.
        if len(self._ids) > 1 and (self.run_dir / folder.CHECKPOINTS).is_symlink():
            return False
        if checkpoint.run_id is None:
            return checkpoint.step in self._steps_without_id
        return checkpoint.run_id in self._ids

    @cached_property
    def _steps_without_id(self) -> set[int]:
        """The journal is the only record of the checkpoints that were saved before runs had ids."""
        return {row["step"] for row in read_journal(self.run_dir) if row["event"] == "saved" and "run_id" not in row}

    @cached_property
    def _logged_losses(self) -> dict[int, float]:
        return validation_losses(self.run_dir)


def best_validated(checkpoints: Collection[CheckpointSummary]) -> list[CheckpointSummary]:
    """Returns the checkpoint with the lowest validation loss, for each number of sequences that was validated on."""
    winners: dict[int, tuple[float, CheckpointSummary]] = {}
    for checkpoint in checkpoints:
        sequences = checkpoint.config.train.validation_sequences
        loss = checkpoint.val_loss
        if loss is not None and (sequences not in winners or loss < winners[sequences][0]):
            winners[sequences] = loss, checkpoint
    return [checkpoint for _, checkpoint in winners.values()]


def last_before_decay(checkpoints: list[CheckpointSummary]) -> list[CheckpointSummary]:
    """Returns, for each decay that one of these checkpoints has reached, the last checkpoint at the peak rate."""
    found = []
    for checkpoint in checkpoints:
        start = checkpoint.config.last_step_before_decay
        if start is not None and checkpoint.step >= start:
            found += [earlier for earlier in checkpoints if earlier.step <= start][-1:]
    return found


def _is_untouched(checkpoint: CheckpointSummary) -> bool:
    """Whether nobody has put a file into the checkpoint or made it read-only, either of which keeps it."""
    names = {path.name for path in checkpoint.path.iterdir()}
    return names <= checkpoint.files and os.access(checkpoint.path, os.W_OK)
