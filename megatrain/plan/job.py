"""A config under one layout: what the estimates of memory, traffic and speed all start from."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from heapq import nlargest
from itertools import groupby
from typing import NamedTuple

from megatrain.config import Config, ModelConfig
from megatrain.config.account import Unit, Weight, table, units
from megatrain.config.layout import Layout

ROUTING_DRAWS = 200_000


class StageUnits(NamedTuple):
    runs: tuple[tuple[int, int], ...]
    """(index, count) for each run of like units. Like units share an index, so their costs are worked out once."""
    embeds: int
    predicts: int


class Held(NamedTuple):
    """Counts of values, for weights as one rank has them."""

    whole: int = 0
    """After the cuts of tensor and expert parallelism."""
    shard: int = 0
    """After data parallelism's too. FSDP pads the rows to a multiple of the ranks."""
    gathered: int = 0
    """What FSDP gathers and reduces; 0 if no other rank has the same weights."""
    low_precision: int = 0


class Sharing(NamedTuple):
    """How the ranks of one stage share its weights."""

    tp: int
    ep: int
    shard: int
    replicas: int

    def shards(self, experts: bool) -> int:
        return self.shard * self.tp // self.ep if experts else self.shard

    @property
    def ranks(self) -> int:
        return self.tp * self.shard * self.replicas

    def hold(self, weights: tuple[Weight, ...], experts: bool) -> Held:
        """The routed experts among these weights, or the others. FSDP keeps them apart."""
        shards, whole, shard, low = self.shards(experts), 0, 0, 0
        for weight in weights:
            if (weight.cut == "experts") == experts and weight.cut != "table":
                rows = -(-weight.rows // (self.ep if experts else self.tp if weight.cut == "rows" else 1))
                columns = weight.columns // (self.tp if weight.cut == "columns" else 1)
                whole, shard = whole + rows * columns, shard + -(-rows // shards) * columns
                low += rows * columns * weight.low_precision
        return Held(whole, shard, shard * shards if shards * self.replicas > 1 else 0, low)


class Shape:
    """One config's units, and what has been worked out about them. It hashes by identity, so caches are quick."""

    def __init__(self, config: Config, gpu: bool = True) -> None:
        self.config, self.model, self.gpu = config, config.model, gpu
        self.units: tuple[Unit, ...] = units(config.model, config.data.seq_len)
        kinds = [(unit.attention, unit.mlp, unit.recalled, unit.embeds, unit.predicts) for unit in self.units]
        self.first_like = [kinds.index(kind) for kind in kinds]
        self.counts = Counter(self.first_like)
        self.fp8 = config.precision.recipe not in ("fp32", "bf16")
        self.value_bytes = 4 if config.precision.recipe == "fp32" else 2
        self.table_trains = not config.train.freeze_trunk and config.train.indexer_stage != "warmup"

    def trains(self, index: int) -> bool:
        """The indexers' warm-up counts as training nothing, as they are small."""
        return self.table_trains or (self.config.train.freeze_trunk and index > self.model.num_hidden_layers + 1)

    def operand_bytes(self, width: int) -> int:
        """One row in the recipe's format. FP8 has an FP32 scale for each 128 codes."""
        return width + 4 * -(-width // 128) if self.fp8 else width * self.value_bytes


def last_batch_size(config: Config) -> int:
    """The run's largest."""
    return len(config.train.samples(config.train.steps))


@dataclass(frozen=True)
class Job:
    shape: Shape
    layout: Layout
    recompute: str
    batch_size: int

    @classmethod
    def of(cls, config: Config, layout: Layout, gpu: bool = True) -> "Job":
        return cls(Shape(config, gpu), layout, config.train.recompute, last_batch_size(config))

    @property
    def ranks(self) -> int:
        return self.layout.dp * self.layout.parallel.tp * self.layout.parallel.pp

    @property
    def micro_batches(self) -> int:
        return self.batch_size // (self.layout.dp * self.layout.micro_batch_size)

    @property
    def tokens(self) -> int:
        """In one micro-batch."""
        return self.layout.micro_batch_size * self.shape.config.data.seq_len

    @property
    def sharing(self) -> Sharing:
        layout = self.layout
        return Sharing(layout.parallel.tp, layout.parallel.ep, layout.shard_size, layout.dp // layout.shard_size)

    @property
    def stages(self) -> tuple[tuple[StageUnits, ...], ...]:
        """Those of each pipeline rank."""
        pp = self.layout.parallel.pp
        return _stages(self.shape, self.layout.stages, pp, self.layout.pipeline_rank(pp))

    def tables(self, stages: tuple[StageUnits, ...]) -> int:
        """How many of the embedding and the head a rank with these stages holds."""
        count = any(stage.embeds for stage in stages) + any(stage.predicts for stage in stages)
        return min(count, 1) if self.shape.model.tie_word_embeddings else count


@lru_cache(1024)
def _stages(
    shape: Shape, spans: tuple[range, ...], pp: int, second_round_starts_at: int
) -> tuple[tuple[StageUnits, ...], ...]:
    stages = [
        StageUnits(
            tuple((index, len(list(run))) for index, run in groupby(shape.first_like[span.start : span.stop])),
            sum(shape.units[index].embeds for index in span),
            sum(shape.units[index].predicts for index in span),
        )
        for span in spans
    ]
    second = stages[pp:][:: -1 if second_round_starts_at else 1]
    return tuple(zip(stages[:pp], second, strict=True) if second else zip(stages, strict=True))


@lru_cache(1 << 14)
def held(shape: Shape, sharing: Sharing, index: int | None) -> tuple[Held, Held]:
    """A unit's other weights and its routed experts. Unit None is the embedding, or the head."""
    weights = (table(shape.model),) if index is None else shape.units[index].weights
    return sharing.hold(weights, experts=False), sharing.hold(weights, experts=True)


@lru_cache
def ranks_visited(model: ModelConfig, ep: int) -> float:
    """The mean number of ranks that hold a token's experts, if the router's scores are independent and alike."""
    if ep == 1:
        return 1.0
    choices, each = _sample_choices(model), model.n_routed_experts // ep
    return sum(len({expert // each for expert in chosen}) for chosen in choices) / len(choices)


@lru_cache(4)
def _sample_choices(model: ModelConfig) -> list[list[int]]:
    """Sampled, as no formula says how group-limited routing spreads the choices over the groups that it keeps."""
    draw, experts = random.Random(0).random, model.n_routed_experts
    size, best, choices = experts // model.n_group, 2 if model.scoring_func == "sigmoid" else 1, []
    for _ in range(min(8000, ROUTING_DRAWS // experts)):
        scores = [draw() for _ in range(experts)]
        groups = [(sum(sorted(scores[at : at + size])[-best:]), at) for at in range(0, experts, size)]
        allowed = [expert for _, at in nlargest(model.topk_group, groups) for expert in range(at, at + size)]
        choices.append(sorted(allowed, key=scores.__getitem__)[-model.num_experts_per_tok :])
    return choices
