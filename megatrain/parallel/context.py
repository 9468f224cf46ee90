"""Context parallelism: the two collectives behind `model/context_parallel.py`, which says how a sequence is shared.

In everything else, context-parallel ranks are data-parallel ranks. They compute with the same weights on different
tokens, so the engines shard the weights over them and sum their gradients, and they share out the experts.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.model import Model
from megatrain.model.context_parallel import ContextGroup
from megatrain.parallel.mesh import Axis
from megatrain.parallel.tensor import all_gather, reduce_scatter


class _Stack(torch.autograd.Function):
    """An all-gather. A key's gradient is a sum over the ranks, which in BF16 would be rounded at each hop of a ring."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cp: Axis) -> Tensor:
        ctx.cp = cp
        return all_gather(x[None], cp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(grad.float(), ctx.cp)[0].to(grad.dtype), None


class _AllToAll(torch.autograd.Function):
    """With equal parts, an all-to-all is its own backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cp: Axis) -> Tensor:
        ctx.cp, out = cp, x.new_empty(x.shape)
        dist.all_to_all_single(out, x.contiguous(), group=cp.group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.cp), None


class ContextProcessGroup(ContextGroup):
    """`ContextGroup` over a process group."""

    def __init__(self, cp: Axis) -> None:
        self.cp, self.rank, self.size = cp, cp.rank, cp.size

    def stack(self, x: Tensor) -> Tensor:
        return _Stack.apply(x, self.cp)

    def all_to_all(self, x: Tensor) -> Tensor:
        return _AllToAll.apply(x, self.cp)


def share_sequences(model: Model, cp: Axis) -> None:
    """Has the model run this rank's chunks of each sequence. Its layers find the ranks in their `Context`."""
    model.context_group = ContextProcessGroup(cp)
