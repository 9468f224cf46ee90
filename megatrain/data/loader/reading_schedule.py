"""Records which sample indices each step of a run reads, and under which weights of the sources.

A config alone says this only for an undisturbed run. A rollback passes over samples, and a resume may change the batch
size or the mixture. So every checkpoint holds a `ReadingSchedule` of what has been read, and the config plans only the
steps that follow.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatrain.data.loader.sample_order import Mixture, Weights
from megatrain.schema.training import TrainConfig

BATCH_KEYS = {"global_batch_size", "batch_ramp"}


class Stretch(NamedTuple):
    """Steps that read consecutive samples under one plan of batch sizes. It lasts until the next stretch begins."""

    first_step: int
    first_sample: int
    batches: TrainConfig

    @classmethod
    def under(cls, train: TrainConfig, first_step: int, first_sample: int) -> "Stretch":
        """A stretch that starts at this step and sample, with the batch sizes of `train`."""
        return cls(first_step, first_sample, TrainConfig(**train.model_dump(include=BATCH_KEYS)))

    def samples(self, step: int) -> range:
        """The sample indices of a step in this stretch."""
        planned = self.batches.samples(step)
        shift = self.first_sample - self.batches.samples_before(self.first_step)
        return range(planned.start + shift, planned.stop + shift)


@dataclass(frozen=True)
class ReadingSchedule:
    """A run's samples and weights, past and planned.

    Samples are numbered in the order in which the run reads them. A source is named by its `source_key`, which follows
    its contents and not its path.
    """

    stretches: tuple[Stretch, ...] = ()
    phases: Mapping[int, Weights] = field(default_factory=dict)
    """The sources' weights, from each sample at which they change."""
    read_before: Mapping[str, int] = field(default_factory=dict)
    """The samples of each source that the weights had been trained on before this run began."""

    def samples(self, step: int) -> range:
        """The sample indices of a step's global batch."""
        return next(stretch for stretch in reversed(self.stretches) if stretch.first_step <= step).samples(step)

    def mixture(self) -> Mixture:
        """The mixture that says which source each sample index belongs to."""
        return Mixture(self.phases, self.read_before)

    def continued(
        self, step: int, sample: int, train: TrainConfig, weights: Mapping[int, Weights]
    ) -> "ReadingSchedule":
        """The schedule of a run whose next step and sample are these: this one's past, and the config's future.

        `weights` maps a step to the weights that the config gives from it on.
        """
        stretches = [stretch for stretch in self.stretches if stretch.first_step < step]
        ahead = Stretch.under(train, step, sample)
        last = stretches[-1] if stretches else None
        if last is None or last.batches != ahead.batches or last.samples(step).start != sample:
            stretches.append(ahead)
        phases = {start: shares for start, shares in self.phases.items() if start < sample}
        current = max(start for start in weights if start <= step)
        for start in sorted(start for start in weights if start >= current):
            # The order of the sources counts too, as it settles ties in the mixture.
            if not phases or list(phases[max(phases)].items()) != list(weights[start].items()):
                phases[ahead.samples(max(start, step)).start] = weights[start]
        return ReadingSchedule(tuple(stretches), phases, self.read_before)

    def for_new_run(self, next_sample: int) -> "ReadingSchedule":
        """The start of a new run that reads each source from where this one had got to."""
        return ReadingSchedule(read_before=self.mixture().counts(next_sample))

    def to_json(self) -> dict[str, Any]:
        """The form in which a checkpoint holds it."""
        stretches = [
            {"step": step, "sample": sample, **batches.model_dump(include=BATCH_KEYS)}
            for step, sample, batches in self.stretches
        ]
        phases = [{"sample": start, "weights": dict(weights)} for start, weights in self.phases.items()]
        return {"stretches": stretches, "phases": phases, "read_before": dict(self.read_before)}

    @classmethod
    def from_json(cls, tree: Mapping[str, Any]) -> "ReadingSchedule":
        """Reads the result of `to_json`."""
        stretches = [
            Stretch(row["step"], row["sample"], TrainConfig(**{key: row[key] for key in BATCH_KEYS}))
            for row in tree["stretches"]
        ]
        return cls(tuple(stretches), {row["sample"]: row["weights"] for row in tree["phases"]}, tree["read_before"])


def source_key(fingerprint: str, held_out: str) -> str:
    """The name of a source's training split, from the digests of its contents and of its held-out documents."""
    return f"{fingerprint}-{held_out}"


def phases_of_identity(identity: Mapping[str, Any]) -> dict[int, Weights]:
    """The phases that a result of `Corpus.identity` spells out. Older checkpoints have no other record of them."""
    keys = list(map(source_key, identity["data.path contents"], identity["held-out documents"]))
    phases: dict[int, Weights] = {}
    for phase in identity["data.path weights"]:
        weights, start = phase.split(" from sample ")
        phases[int(start)] = {key: n for key, n in zip(keys, map(int, weights.split(":")), strict=True) if n}
    return phases
