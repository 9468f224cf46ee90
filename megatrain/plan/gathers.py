"""What it takes a rank to have a unit's weights in the recipe's format: the bytes that it gathers, and those it holds.

FSDP gathers each weight in the format that it is multiplied in, as `parallel/narrow_gather.py` describes. DeepSpeed
gathers FP32, and so does FSDP for Transformer Engine, which casts the masters itself.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from megatrain.config import Config
from megatrain.plan.units import PlannedModel, PlannedUnit
from megatrain.plan.weights import WeightSharding, local_shape
from megatrain.recipes import FP32, Format
from megatrain.spec.costs import FP32_BYTES
from megatrain.spec.parameters import ComputeFormat, Cut, ParameterSpec

CAST_WEIGHT_BYTES = 2
"""Of a weight's copy in BF16, or of its two copies in FP8, of which one is transposed for dgrad."""


class GatherBytes(NamedTuple):
    """For some weights, on one rank."""

    gathered: int = 0
    """What one all-gather yields, with its padding."""
    derived: int = 0
    """The working copies, or the part of them, that the rank then makes itself."""
    prepared: int = 0
    """The codes of the rank's own shards, which it keeps through the step."""
    shared_amax: int = 0
    """What is all-reduced once a step, for the blocks that have rows on several ranks."""


def fp32_gatherer(config: Config) -> str | None:
    """The key that has a run gather its quantised weights in FP32, if any."""
    if config.parallel.engine == "deepspeed":
        return "parallel.engine=deepspeed"
    return "precision.backend=transformer_engine" if config.precision.backend == "transformer_engine" else None


@lru_cache(1 << 14)
def unit_gathers(
    planned: PlannedModel, unit: PlannedUnit, sharding: WeightSharding, is_multiplied: bool = True
) -> tuple[GatherBytes, GatherBytes]:
    """For a unit's dense weights, and for its routed experts. The embedding is not multiplied, but only read."""
    dense, experts = [GatherBytes()], [GatherBytes()]
    for weight in unit.weights:
        routed = weight.cut is Cut.EXPERT_PARALLEL
        shards = sharding.expert_shards if routed else sharding.shards
        (experts if routed else dense).append(_weight_bytes(planned, weight, sharding, shards, is_multiplied))
    return GatherBytes(*map(sum, zip(*dense, strict=True))), GatherBytes(*map(sum, zip(*experts, strict=True)))


def _weight_bytes(
    planned: PlannedModel, weight: ParameterSpec, sharding: WeightSharding, shards: int, is_multiplied: bool
) -> GatherBytes:
    recipe, (rows, columns) = planned.recipe, local_shape(weight, sharding)
    formats = {ComputeFormat.FP32: FP32, ComputeFormat.UNQUANTISED: recipe.dtype}
    format = formats.get(weight.compute, recipe.weights)
    shard_rows = -(-rows // shards)
    cast = 0 if format == FP32 else CAST_WEIGHT_BYTES * rows * columns
    if format.quantized and not format.is_square:  # two quantisations, which a CPU decodes to BF16
        cast = 2 * format.nbytes(rows, columns) if planned.gpu else 2 * cast
    if shards * sharding.replicas == 1:
        return GatherBytes(derived=cast * is_multiplied)
    engine = planned.config.parallel.engine
    if format == FP32 or (fp32_gatherer(planned.config) and (format.quantized or engine == "deepspeed")):
        return GatherBytes(FP32_BYTES * shard_rows * shards * columns, cast * is_multiplied)
    if shards == 1:
        return GatherBytes(derived=cast)
    if not format.quantized:
        return GatherBytes(format.nbytes(shard_rows * shards, columns))
    return _quantized_bytes(format, rows, columns, shards, planned.gpu)


def _quantized_bytes(format: Format, rows: int, columns: int, shards: int, gpu: bool) -> GatherBytes:
    assert format.block is not None
    shard_rows, height, directions = -(-rows // shards), math.lcm(*format.block), 1 if format.is_square else 2
    cuts_bands = shard_rows % height != 0
    bands = -(-shard_rows // height) + (height % shard_rows != 0 and cuts_bands)
    scales = bands * (format.nbytes(height, columns) - height * columns)
    own = directions * (shard_rows * columns + scales)
    shared_bands = min(-(-rows // height), shards - 1) if cuts_bands else 0
    amax = FP32_BYTES * shared_bands * -(-columns // math.gcd(*format.block))
    # A GPU multiplies the codes where they arrive, and a transposed copy in dgrad. A CPU decodes them to BF16.
    return GatherBytes(own * shards, rows * columns * (1 if gpu else 2 * directions), own, amax)
