"""Which checkpoints of a run stay, and which are superseded.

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
class Summary:
    """What the rules need to know of a checkpoint."""

    path: Path
    step: int
    config: Config
    run_id: str | None  # None if it was saved before runs had ids
    val_loss: float | None
    files: frozenset[str]

    @property
    def rolled_back(self) -> bool:
        return self.path.name.startswith(folder.ROLLED_BACK)

    @property
    def is_milestone(self) -> bool:
        return self.step == self.config.train.steps or (self.path / folder.MILESTONE).exists()


class Retention:
    """Only the rank that holds the run's lock uses this."""

    def __init__(self, run_dir: Path, ids: Sequence[str]) -> None:
        """`ids` are those of the run's `Identity`."""
        self.run_dir, self._ids, self.run_id = run_dir, ids, ids[-1]
        self._summaries: dict[tuple[Path, int], Summary] = {}

    def prune(self, keep: int, anchors: Collection[int]) -> None:
        """Deletes what the checkpoint that has just been saved supersedes."""
        own = self.own()
        live = [checkpoint for checkpoint in own if not checkpoint.rolled_back]
        if not live:
            return
        # Those that a rollback left behind stay for as long as the live ones leave room for them.
        newest = [*(checkpoint for checkpoint in own if checkpoint.rolled_back), *live][-keep:]
        staying = [*newest, *(checkpoint for checkpoint in live if checkpoint.step in anchors)]
        staying += best(own) if live[-1].config.checkpoint.keep_best else []
        staying += before_decay(live) if live[-1].config.checkpoint.keep_before_decay else []
        paths = {checkpoint.path for checkpoint in staying}
        for checkpoint in own:
            with suppress(OSError):  # someone may be moving it away
                if checkpoint.path not in paths and not checkpoint.is_milestone and _is_untouched(checkpoint):
                    folder.remove(checkpoint.path, checkpoint.files)

    def own(self) -> list[Summary]:
        """The checkpoints that this run saved and that open, oldest first. The others are none of its business."""
        paths = [*folder.list_checkpoints(self.run_dir), *folder.list_rolled_back(self.run_dir)]
        summaries = {}
        for path in (path for path in paths if not path.is_symlink()):
            try:
                key = path, (path / folder.INDEX).stat().st_mtime_ns
                summaries[key] = self._summaries.get(key) or self._summarise(path)
            except (UserError, OSError):
                continue
        self._summaries = summaries
        return sorted(filter(self._is_own, summaries.values()), key=lambda checkpoint: checkpoint.step)

    def _summarise(self, path: Path) -> Summary:
        checkpoint = folder.open_checkpoint(path)
        run_id = checkpoint.index.get("run_id")
        val_loss = self._logged_losses.get(checkpoint.step) if run_id is None else checkpoint.index.get("val_loss")
        return Summary(path, checkpoint.step, checkpoint.config, run_id, val_loss, checkpoint.files)

    def _is_own(self, checkpoint: Summary) -> bool:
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


def best(checkpoints: Collection[Summary]) -> list[Summary]:
    """The one with the lowest validation loss. Losses over different numbers of sequences are not compared."""
    winners: dict[int, tuple[float, Summary]] = {}
    for checkpoint in checkpoints:
        sequences, loss = checkpoint.config.train.validation_sequences, checkpoint.val_loss
        if loss is not None and (sequences not in winners or loss < winners[sequences][0]):
            winners[sequences] = loss, checkpoint
    return [checkpoint for _, checkpoint in winners.values()]


def before_decay(checkpoints: list[Summary]) -> list[Summary]:
    """For each decay that one of these checkpoints has reached, the last checkpoint at the peak rate."""
    found = []
    for checkpoint in checkpoints:
        start = checkpoint.config.last_step_before_decay
        if start is not None and checkpoint.step >= start:
            found += [earlier for earlier in checkpoints if earlier.step <= start][-1:]
    return found


def _is_untouched(checkpoint: Summary) -> bool:
    """A file that someone has put into a checkpoint, or a folder that they have made read-only, keeps it."""
    names = {path.name for path in checkpoint.path.iterdir()}
    return names <= checkpoint.files and os.access(checkpoint.path, os.W_OK)
