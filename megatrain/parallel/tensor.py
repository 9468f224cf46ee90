"""Tensor parallelism, with sequence parallelism.

Between blocks each rank has a slice of the tokens. Attention gathers its latents, which are far narrower than the
hidden state, runs the rank's heads on all tokens, and sums the output back into slices. Dense MLPs and the
vocabulary are cut the same way. Every other weight is whole and sees only the rank's own tokens or heads, so its
gradient is a partial sum, which the engine adds up.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.model import Model
from megatrain.model.delta import DeltaAttention
from megatrain.model.embedding import Vocabulary
from megatrain.model.engram import Engram
from megatrain.model.moe import MLP
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.model.sparse import SparseAttention
from megatrain.parallel.mesh import Axis
from megatrain.parallel.shards import Placement
from megatrain.precision import Linear

# torch 2.13 renamed these two.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def _all_gather(x: Tensor, tp: Axis) -> Tensor:
    out = x.new_empty(len(x) * tp.size, *x.shape[1:])
    getattr(dist, _GATHER)(out, x.contiguous(), tp.group)
    return out


def _reduce_scatter(x: Tensor, tp: Axis) -> Tensor:
    out = x.new_empty(len(x) // tp.size, *x.shape[1:])
    getattr(dist, _SCATTER)(out, x.contiguous(), group=tp.group)
    return out


class _Adjoint(torch.autograd.Function):
    """Each of the two collectives is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: Axis, gather: bool) -> Tensor:
        ctx.tp, ctx.reverse = tp, _reduce_scatter if gather else _all_gather
        return (_all_gather if gather else _reduce_scatter)(x, tp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.reverse(grad, ctx.tp), None, None


class _RankSplit(SequenceParallel):
    def __init__(self, tp: Axis) -> None:
        self.tp = tp

    def own(self, x: Tensor, dim: int = 0) -> Tensor:
        return x.chunk(self.tp.size, dim)[self.tp.rank]

    def gather(self, x: Tensor) -> Tensor:
        return _Adjoint.apply(x, self.tp, True)

    def scatter(self, x: Tensor) -> Tensor:
        return _Adjoint.apply(x, self.tp, False)

    def stack(self, x: Tensor) -> Tensor:
        return _all_gather(x[None], self.tp)


def split_tensors(model: Model, tp: Axis) -> Iterator[tuple[Linear, Placement]]:
    """Inserts the collectives, and says how each weight is to be cut."""
    split = _RankSplit(tp)
    for module in model.modules():
        if isinstance(module, Model | DeltaAttention | SparseAttention | Engram):
            module.split = split

    def share(size: int, offset: int = 0) -> range:
        return range(offset + size * tp.rank // tp.size, offset + size * (tp.rank + 1) // tp.size)

    def by_rows(layer: Linear, parts: int = 1) -> tuple[Linear, Placement]:
        rows, columns = layer.weight.shape
        kept = tuple(share(rows // parts, part * rows // parts) for part in range(parts))
        return layer, Placement((rows, columns), kept, range(columns), "tp")

    def by_columns(layer: Linear) -> tuple[Linear, Placement]:
        rows, columns = layer.weight.shape
        return layer, Placement((rows, columns), (range(rows),), share(columns), "tp")

    def gather_input(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return split.gather(args[0]), *args[1:]

    def gather_output(_: Any, __: Any, out: Tensor) -> Tensor:
        return split.gather(out)

    def scatter_output(_: Any, __: Any, out: Tensor) -> Tensor:
        return split.scatter(out)

    for table in model.children():
        if isinstance(table, Vocabulary):
            table.first_id = share(table.size).start
            yield by_rows(table)
    for _, block in model.blocks():
        attention = block.self_attn
        attention.latent_proj.register_forward_hook(gather_output)
        attention.o_proj.register_forward_hook(scatter_output)
        yield by_columns(attention.o_proj)
        if isinstance(attention, DeltaAttention):
            attention.qkv_proj.register_forward_pre_hook(gather_input)
            yield from (by_rows(attention.qkv_proj, parts=3), by_rows(attention.f_b_proj), by_rows(attention.g_b_proj))
        else:
            if not attention.q_rank:
                attention.q_proj.register_forward_pre_hook(gather_input)
            yield from (by_rows(attention.q_proj), by_rows(attention.kv_b_proj))
        if isinstance(attention, SparseAttention):
            attention.indexer.wk.register_forward_hook(gather_output)
            attention.indexer.weights_proj.register_forward_hook(gather_output)
        if isinstance(block.mlp, MLP):
            block.mlp.register_forward_pre_hook(gather_input)
            block.mlp.register_forward_hook(scatter_output)
            yield from (by_rows(block.mlp.gate_up_proj, parts=2), by_columns(block.mlp.down_proj))
