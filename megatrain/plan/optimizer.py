"""Estimates the optimizer's state and the time of its update, from the parameters' specs and their sharding."""

from functools import lru_cache
from typing import NamedTuple

from megatrain.plan.rates import Rates
from megatrain.plan.units import PlannedModel, PlannedUnit
from megatrain.plan.weights import WeightSharding, rank_weights
from megatrain.spec.costs import FP32_BYTES, share_sent
from megatrain.spec.muon import ITERATIONS, muon_matrices, muon_rows, newton_schulz_flops
from megatrain.spec.parameters import Cut

ADAMW_BYTES_MOVED = 8 * FP32_BYTES
"""For each value: the norm reads the gradient, and AdamW reads four tensors and writes three."""
MUON_BYTES_MOVED = 34 * FP32_BYTES
"""For each value: Muon's elementwise passes are not fused. This counts them, with the copies to and from its GEMMs."""


class MuonWork(NamedTuple):
    """What Muon does for one unit in a step, for one rank of its stage, if the owners are balanced."""

    values: int
    """In the rank's shards."""
    flops: float
    sent_bytes: float


@lru_cache(1 << 14)
def muon_work(planned: PlannedModel, unit: PlannedUnit, sharding: WeightSharding) -> MuonWork:
    """All zero under AdamW, and for a unit that does not train."""
    config, values, sent = planned.config.optimizer, 0, 0.0
    value_bytes = planned.recipe.dtype.bits // 8
    for weight in unit.weights if unit.trains else ():
        if not muon_rows(weight, config):
            continue
        is_expert = weight.cut is Cut.EXPERT_PARALLEL
        shards = sharding.expert_shards if is_expert else sharding.shards
        values += rank_weights([weight], sharding, shards).shard
        copies = sharding.replicas * (sharding.tp if weight.cut is Cut.WHOLE else 1)
        if is_expert and weight.experts % (sharding.ep * shards) == 0:  # whole on a rank, so only copies are sent it
            sent += weight.size * value_bytes * (copies - 1)
        else:  # to the owner, and back to each copy
            sent += weight.size * value_bytes * (1 + copies) * share_sent(sharding.ranks)
    return MuonWork(values, _muon_flops(planned, unit) / sharding.ranks, sent / sharding.ranks)


@lru_cache(1 << 10)
def _muon_flops(planned: PlannedModel, unit: PlannedUnit) -> int:
    """Of all ranks together. A unit may have thousands of matrices, so they are not counted again for each layout."""
    config = planned.config.optimizer
    steps = len(ITERATIONS[config.muon_iteration])
    weights = [weight for weight in unit.weights if unit.trains and muon_rows(weight, config)]
    shapes = ((len(rows), weight.columns) for weight in weights for rows in muon_matrices(weight, config))
    return sum(newton_schulz_flops(*shape, steps) for shape in shapes)


def state_bytes(planned: PlannedModel, unit: PlannedUnit, sharding: WeightSharding, values: int) -> int:
    """The optimizer's state for the `values` that a rank keeps of a unit: AdamW's two moments, or Muon's momentum."""
    for_muon = muon_work(planned, unit, sharding).values
    return FP32_BYTES * for_muon + moment_bytes(planned) * (values - for_muon)


def checkpoint_bytes(planned: PlannedModel) -> int:
    """Of one checkpoint: every tensor of the model in FP32, and the optimizer's state for those that train."""
    one_rank = WeightSharding(tp=1, ep=1, shards=1, replicas=1)
    total = FP32_BYTES * sum(parameter.size for parameter in planned.spec.parameters.values())
    matrices = 1 if planned.model.tie_word_embeddings else 2
    for unit, count in (*planned.counts.items(), (planned.vocabulary, matrices)):
        if unit.trains:
            values = sum(weight.size for weight in unit.weights) + unit.lookup_table_size
            total += count * state_bytes(planned, unit, one_rank, values)
    return total


def moment_bytes(planned: PlannedModel) -> int:
    """Of AdamW's two moments, for one value."""
    return 4 if planned.config.optimizer.moments == "bf16" else 8


def least_state_bytes(planned: PlannedModel) -> int:
    """Of the optimizer's state, for the value that needs the least."""
    return FP32_BYTES if planned.config.optimizer.name == "muon" else moment_bytes(planned)


def update_seconds(
    planned: PlannedModel, unit: PlannedUnit, sharding: WeightSharding, values: int, rates: Rates
) -> float:
    """The time of the update for the `values` that a rank keeps of a unit. Nothing overlaps it."""
    muon = muon_work(planned, unit, sharding)
    moved = ADAMW_BYTES_MOVED * (values - muon.values) + MUON_BYTES_MOVED * muon.values
    link = rates.link if sharding.ranks <= rates.per_node else rates.network
    return moved / rates.memory + muon.flops / rates.head + muon.sent_bytes / link
