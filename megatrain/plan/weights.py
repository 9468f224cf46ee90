"""How many values of a unit's weights one rank has.

Tensor or expert parallelism cuts a weight first. FSDP then shards the rank's part over the data-parallel ranks, or
under hybrid sharding over a group of them, with a replica in each other group.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from megatrain.plan.units import PlannedUnit
from megatrain.spec.parameters import Cut, ParameterSpec


class WeightSharding(NamedTuple):
    """How the ranks of one pipeline stage share its weights."""

    tp: int
    ep: int
    shards: int
    """The ranks over which FSDP shards a weight that is no routed expert's."""
    replicas: int

    @property
    def expert_shards(self) -> int:
        """Tensor parallelism does not cut experts, so its ranks shard them too, once expert parallelism has its own."""
        return self.shards * self.tp // self.ep

    @property
    def ranks(self) -> int:
        """All ranks of the stage."""
        return self.tp * self.shards * self.replicas


class RankWeights(NamedTuple):
    """Counts of values, for some weights as one rank has them."""

    local: int
    """After the cuts of tensor and expert parallelism: what the rank computes with."""
    shard: int
    """After FSDP's cut too. FSDP pads the rows to a multiple of the shards."""
    gathered: int
    """What FSDP gathers and reduces, with that padding; 0 if no other rank has the same weights."""


@lru_cache(1 << 14)
def unit_weights(unit: PlannedUnit, sharding: WeightSharding) -> tuple[RankWeights, RankWeights]:
    """A unit's dense weights and its routed experts, which FSDP keeps apart. Lookup tables are in neither."""
    dense = [weight for weight in unit.weights if weight.cut is not Cut.EXPERT_PARALLEL]
    experts = [weight for weight in unit.weights if weight.cut is Cut.EXPERT_PARALLEL]
    return rank_weights(dense, sharding, sharding.shards), rank_weights(experts, sharding, sharding.expert_shards)


def rank_weights(weights: Iterable[ParameterSpec], sharding: WeightSharding, shards: int) -> RankWeights:
    """Counts weights that FSDP shards over `shards` ranks. Where a cut is uneven, this is for the largest part."""
    local = shard = 0
    for weight in weights:
        rows, columns = local_shape(weight, sharding)
        local += rows * columns
        shard += -(-rows // shards) * columns
    gathered = shard * shards if shards * sharding.replicas > 1 else 0
    return RankWeights(local, shard, gathered)


def local_shape(weight: ParameterSpec, sharding: WeightSharding) -> tuple[int, int]:
    """The rows and columns that a rank computes with. Where a cut is uneven, this is the largest part."""
    if weight.cut is Cut.EXPERT_PARALLEL:
        return -(-weight.rows // sharding.ep), weight.columns
    if weight.cut is Cut.COLUMN_PARALLEL:
        return -(-weight.rows // sharding.tp), weight.columns
    if weight.cut is Cut.ROW_PARALLEL:
        return weight.rows, weight.columns // sharding.tp
    return weight.rows, weight.columns
