"""Tensor parallelism, with sequence parallelism.

Between layers each rank has a slice of the tokens. A layer's spec says which of its weights are column-parallel or
row-parallel, and around which submodules the tokens are all-gathered or reduce-scattered. This module only carries that
out, with hooks. Attention, for example, gathers its latents, which are far narrower than the hidden state, runs the
rank's heads on all tokens, and sums the output back into slices. The embedding and head are cut by vocabulary.

Every other weight is whole on each rank but sees only the rank's own tokens or heads. So its gradient is a partial sum,
which the engine adds up.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.model import Model
from megatrain.model.layer import LayerOutput
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.parallel.mesh import Axis
from megatrain.spec.layer import Collective

# torch 2.13 renamed these two.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def all_gather(x: Tensor, axis: Axis) -> Tensor:
    """The ranks' x, joined along the first dimension."""
    out = x.new_empty(len(x) * axis.size, *x.shape[1:])
    getattr(dist, _GATHER)(out, x.contiguous(), axis.group)
    return out


def reduce_scatter(x: Tensor, axis: Axis) -> Tensor:
    """This rank's slice, along the first dimension, of the sum of the ranks' x."""
    out = x.new_empty(len(x) // axis.size, *x.shape[1:])
    getattr(dist, _SCATTER)(out, x.contiguous(), group=axis.group)
    return out


class _GatherOrScatter(torch.autograd.Function):
    """An all-gather or a reduce-scatter over tokens. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: Axis, gather: bool) -> Tensor:
        ctx.tp, ctx.reverse = tp, reduce_scatter if gather else all_gather
        return (all_gather if gather else reduce_scatter)(x, tp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.reverse(grad, ctx.tp), None, None


class TensorParallelRanks(SequenceParallel):
    """`SequenceParallel` over a process group."""

    def __init__(self, tp: Axis) -> None:
        self.tp = tp

    def own(self, x: Tensor, dim: int = 0) -> Tensor:
        return x.chunk(self.tp.size, dim)[self.tp.rank]

    def gather(self, x: Tensor) -> Tensor:
        return _GatherOrScatter.apply(x, self.tp, True)

    def scatter(self, x: Tensor) -> Tensor:
        return _GatherOrScatter.apply(x, self.tp, False)

    def stack(self, x: Tensor) -> Tensor:
        return all_gather(x[None], self.tp)


def insert_collectives(model: Model, tp: Axis) -> None:
    """Connects the model and its layers to the tensor-parallel ranks, as the layers' specs say."""
    ranks = model.sequence_parallel = TensorParallelRanks(tp)
    for layer in model.block_layers():
        layer.sequence_parallel = ranks
        for path, collective in layer.spec.collectives():
            _add_hook(layer.get_submodule(path), collective, ranks, is_layer=not path)


def _add_hook(module: nn.Module, collective: Collective, ranks: SequenceParallel, is_layer: bool) -> None:
    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return ranks.gather(args[0]), *args[1:]

    def after(_: nn.Module, __: Any, out: Any) -> Tensor | LayerOutput:
        exchange = ranks.gather if collective is Collective.GATHER_OUTPUT else ranks.scatter
        return LayerOutput(exchange(out.update), *out[1:]) if is_layer else exchange(out)

    if collective is Collective.GATHER_INPUT:
        module.register_forward_pre_hook(before)
    else:
        module.register_forward_hook(after)
