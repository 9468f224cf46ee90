"""Tells which samples each step up to a checkpoint has read, so that a resume or a branch goes on with unread ones.

A checkpoint records this as `state["reading"]`. For one that was saved without it, the same is rebuilt from the run's
journal, in which each start and each rollback logged its next sample.
"""

from collections.abc import Iterator
from typing import Any

from megatrain.checkpoint.folder import Checkpoint, run_folder_of
from megatrain.checkpoint.logs import read_journal
from megatrain.config.loading import flatten
from megatrain.data.loader.reading_schedule import ReadingSchedule, Stretch, phases_of_identity
from megatrain.schema.training import BatchRamp, TrainConfig


def reading_of(checkpoint: Checkpoint) -> ReadingSchedule:
    """Returns the batch sizes, passed samples and phases of the mixture that led up to this checkpoint."""
    if "reading" in checkpoint.state:
        return ReadingSchedule.from_json(checkpoint.state["reading"])
    stretches = tuple(_stretches_newest_first(checkpoint))[::-1]
    return ReadingSchedule(stretches, phases_of_identity(checkpoint.state["data"]))


def _stretches_newest_first(checkpoint: Checkpoint) -> Iterator[Stretch]:
    """Walks the journal backwards, and undoes each start's changes to find the batch size that held before it."""
    keys = flatten(checkpoint.config.model_dump())
    covered_from = checkpoint.step + 1  # the first step of the stretches that have been found
    for row in reversed(_journal_before(checkpoint)):
        first_step = row.get("to_step", row["step"]) + 1
        if "next_sample" in row and first_step < covered_from:
            yield Stretch(first_step, row["next_sample"], _batch_sizes(keys))
            covered_from = first_step
        keys |= {key: old for key, (old, _) in row.get("changes", {}).items()}
    if covered_from > 1:
        yield Stretch(1, 0, _batch_sizes(keys))


def _journal_before(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Returns the journal's rows up to the last save of the checkpoint's step, or all if it tells of no such save."""
    run_dir = run_folder_of(checkpoint.path)
    rows = list(read_journal(run_dir)) if run_dir else []
    saves = [number for number, row in enumerate(rows) if (row["event"], row["step"]) == ("saved", checkpoint.step)]
    return rows[: saves[-1]] if saves else rows


def _batch_sizes(keys: dict[str, Any]) -> TrainConfig:
    """Returns a `train` section with just the batch size and its ramp, from a config's dotted keys."""
    ramp = {name: keys.get(f"train.batch_ramp.{name}") for name in BatchRamp.model_fields}
    settings = {"global_batch_size": keys["train.global_batch_size"], "batch_ramp": ramp if ramp["start"] else None}
    return TrainConfig(**settings)
