"""Sorts a rank's shards into optimizer groups, and checks that the groups cover every weight that is trained."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from megatrain.parallel.shards import Shard
from megatrain.spec.parameters import OptimizerGroup, ParameterSpec


def group_shards(shards: Sequence[Shard], parameters: Mapping[str, ParameterSpec]) -> dict[OptimizerGroup, list[Shard]]:
    """Every trainable shard, in exactly one group. One without a group is an error, and gets no default."""
    groups = defaultdict(list)
    for shard in shards:
        if not shard.trainable:
            continue
        if shard.name not in parameters or not parameters[shard.name].is_optimized:
            raise TypeError(f"{shard.name} has a gradient but no optimizer group; give it one in its layer's spec")
        groups[parameters[shard.name].group].append(shard)
    return groups
