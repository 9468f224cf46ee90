"""What a checkpoint has read. One that has no record of it is migrated, from its data's identity and its journal."""

from collections.abc import Iterator

from megatrain.checkpoint.folder import Checkpoint, run_folder_of
from megatrain.checkpoint.logs import read_journal
from megatrain.config.loading import flatten
from megatrain.data.loader.reading_schedule import ReadingSchedule, Stretch, phases_of_identity
from megatrain.schema.training import BatchRamp, TrainConfig


def reading_of(checkpoint: Checkpoint) -> ReadingSchedule:
    if "reading" in checkpoint.state:
        return ReadingSchedule.from_json(checkpoint.state["reading"])
    stretches = tuple(reversed(list(_stretches_backwards(checkpoint))))
    return ReadingSchedule(stretches, phases_of_identity(checkpoint.state["data"]))


def _stretches_backwards(checkpoint: Checkpoint) -> Iterator[Stretch]:
    """Each start and rollback logged its next sample. A start also logged its changes, which are undone here."""
    run_dir = run_folder_of(checkpoint.path)
    rows = list(read_journal(run_dir)) if run_dir else []
    saves = [number for number, row in enumerate(rows) if (row["event"], row["step"]) == ("saved", checkpoint.step)]
    keys, later = flatten(checkpoint.config.model_dump()), checkpoint.step + 1

    def stretch(first_step: int, first_sample: int) -> Stretch:
        ramp = {name: keys.get(f"train.batch_ramp.{name}") for name in BatchRamp.model_fields}
        batches = {"global_batch_size": keys["train.global_batch_size"], "batch_ramp": ramp if ramp["start"] else None}
        return Stretch(first_step, first_sample, TrainConfig(**batches))

    for row in reversed(rows[: saves[-1]] if saves else rows):
        if "next_sample" in row and (first_step := row.get("to_step", row["step"]) + 1) < later:
            yield stretch(first_step, row["next_sample"])
            later = first_step
        keys |= {key: old for key, (old, _) in row.get("changes", {}).items()}
    if later > 1:
        yield stretch(1, 0)
