"""A config under one layout, which the estimates of memory, traffic and speed all start from."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

from megatrain.config import Config
from megatrain.config.layout import Layout
from megatrain.config.wgrads import MERGED_FORMATS, merged_wgrads
from megatrain.plan.units import PlannedModel, PlannedUnit, workload
from megatrain.plan.weights import WeightSharding
from megatrain.spec.costs import Workload


class StageUnits(NamedTuple):
    """What one pipeline stage holds."""

    runs: tuple[tuple[PlannedUnit, int], ...]
    """Each run of like units, in order, with its length."""
    embeds: int
    """How many of its units read the embedding."""
    predicts: int
    """How many go through the head."""


RankStages = tuple[StageUnits, ...]
"""The one or two stages of a pipeline rank, in the model's order."""


def last_batch_size(config: Config) -> int:
    """The sequences in the run's last step, which under a batch ramp is its largest."""
    return len(config.train.samples(config.train.steps))


@dataclass(frozen=True)
class Job:
    """One way to run a step of `batch_size` sequences. Its layout and `recompute` count, not those of the config."""

    planned: PlannedModel
    layout: Layout
    recompute: str
    batch_size: int

    @classmethod
    def of(cls, config: Config, layout: Layout, gpu: bool = True, per_node: int = 1) -> "Job":
        """The config's last step, as the config asks for it, on nodes of `per_node` devices."""
        return cls(PlannedModel(config, gpu, per_node), layout, config.train.recompute, last_batch_size(config))

    @property
    def ranks(self) -> int:
        return self.layout.copies * self.layout.parallel.tp * self.layout.parallel.pp

    @property
    def micro_batches(self) -> int:
        """In a step, on each data-parallel rank."""
        return self.batch_size // (self.layout.dp * self.layout.micro_batch_size)

    @property
    def work(self) -> Workload:
        """One micro-batch on one rank."""
        parallel = self.layout.parallel
        tokens = self.layout.micro_batch_size * self.planned.config.data.seq_len
        return workload(self.planned, tokens, parallel.tp, parallel.ep, parallel.cp, self.recompute)

    @property
    def merged_wgrads(self) -> int:
        """The micro-batches that share one wgrad GEMM of the experts. Only the Triton kernels merge them."""
        config = self.planned.config
        on_triton = self.planned.gpu and config.precision.backend in ("auto", "triton")
        if not on_triton or self.planned.recipe.weights not in MERGED_FORMATS:
            return 1
        return min(merged_wgrads(config, self.layout, self.recompute), self.micro_batches)

    @property
    def sharding(self) -> WeightSharding:
        layout, shards = self.layout, self.layout.shard_size
        return WeightSharding(layout.parallel.tp, layout.parallel.ep, shards, layout.copies // shards)

    @property
    def stages(self) -> tuple[RankStages, ...]:
        """Those of each pipeline rank."""
        parallel = self.layout.parallel
        return _stages_by_rank(self.planned, self.layout.stages, parallel.pp, parallel.splits_backward)

    @cached_property
    def output_bytes(self) -> list[int]:
        """One micro-batch's residual state on one rank, as it leaves each stage."""
        work, units = self.work, self.planned.units
        vector = work.own_tokens * self.planned.model.hidden_size * work.value_bytes
        passed_on = [units[span.start].state.vectors for span in self.layout.stages[1:]]
        return [vectors * vector for vectors in (*passed_on, units[-1].state.streams)]

    def stage_numbers(self, rank: int) -> list[int]:
        """Those of a pipeline rank's stages, in order."""
        return [stage for stage in range(len(self.layout.stages)) if self.layout.pipeline_rank(stage) == rank]

    def vocabulary_matrices(self, stages: RankStages) -> int:
        """How many of the two, the embedding and the head, these stages hold. If they are tied, they count as one."""
        embeds = predicts = False
        for stage in stages:
            embeds = embeds or stage.embeds > 0
            predicts = predicts or stage.predicts > 0
        if embeds and predicts and not self.planned.model.tie_word_embeddings:
            return 2
        return 1 if embeds or predicts else 0


@lru_cache(1024)
def _stages_by_rank(planned: PlannedModel, spans: tuple[range, ...], pp: int, v_shaped: bool) -> tuple[RankStages, ...]:
    """Deals the stages to the ranks as `Layout.pipeline_rank` does."""
    stages = [_stage_units(planned.units[span.start : span.stop]) for span in spans]
    first_round, second_round = stages[:pp], stages[pp:]
    if not second_round:
        return tuple((stage,) for stage in stages)
    if v_shaped:
        second_round.reverse()
    return tuple(zip(first_round, second_round, strict=True))


def _stage_units(units: tuple[PlannedUnit, ...]) -> StageUnits:
    runs = tuple((unit, len(list(run))) for unit, run in groupby(units))
    return StageUnits(runs, sum(unit.embeds for unit in units), sum(unit.predicts for unit in units))
