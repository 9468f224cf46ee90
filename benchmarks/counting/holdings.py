"""Works out which part of a weight any rank would hold, for counts and dry runs in which that rank does not exist."""

import math
from collections.abc import Iterator

import torch

from megatrain.config.layout import Layout
from megatrain.optim.muon import holdings_of
from megatrain.optim.owners import Holding
from megatrain.parallel.mesh import Axis
from megatrain.parallel.shards import Placement, Shard
from megatrain.spec.parameters import Cut, ParameterSpec


def holdings(parameter: ParameterSpec, layout: Layout, rank: int) -> Iterator[Holding]:
    """Of the rank with this number within its stage. See the two meshes in `parallel/mesh.py`."""
    tp, ep, sharing = layout.parallel.tp, layout.parallel.ep, layout.shard_size * layout.parallel.tp
    placement = Placement.of(parameter, Axis(rank % tp, tp), Axis(rank % ep, ep), Axis())
    cut_over = ep if parameter.cut is Cut.EXPERT_PARALLEL else tp
    rows, columns = placement.local_shape
    each = math.ceil(rows / (sharing // cut_over))
    own = range(rows)[rank % sharing // cut_over * each :][:each]
    value = torch.empty(len(own) * columns, device="meta")
    return holdings_of(Shard(parameter.name, placement, own.start * columns, value, None, True, True))
