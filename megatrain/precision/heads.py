"""The forward and backward pass between attention's projections and the attention kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.heads import HeadNorm
from megatrain.kernels.rotation import Rotation
from megatrain.precision.fused import _output


def assemble_heads(
    kernels: TorchKernels, q: Tensor, kv: Tensor, k_rope: Tensor, rotation: Rotation, v_width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries, the keys and the values [T, H, ·]. `kernels/definitions/heads.py` has the shapes.

    It overwrites q, which nothing else may read. Backward overwrites the gradient of the rotated queries, so only
    attention, which makes a new tensor for that, may read those.
    """
    return _AssembleHeads.apply(q, kv, k_rope, rotation.cos, rotation.sin, rotation.interleaved, v_width, kernels)


def split_heads(
    kernels: TorchKernels,
    qkv: Tensor,
    heads: int,
    rotation: Rotation,
    bias: Tensor | None = None,
    norm: HeadNorm | None = None,
    mean_over_ranks: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of one projection. `kernels/definitions/heads.py` has the shapes.

    With `mean_over_ranks`, the norm is over all heads at once, with those that other ranks hold. Both passes call it.
    """
    gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
    return _SplitHeads.apply(qkv, bias, gain, rotation.cos, rotation.sin, heads, eps, mean_over_ranks, kernels)


def _writable(x: Tensor) -> Tensor:
    """x itself where possible. A compiled Function may not change its arguments."""
    return x.clone(memory_format=torch.contiguous_format) if torch.compiler.is_compiling() else x.detach().contiguous()


class _AssembleHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        k_rope: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        v_width: int,
        kernels: TorchKernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.kernels, ctx.interleaved = kernels, interleaved
        ctx.v_dim = kv.shape[2] - (q.shape[2] - k_rope.shape[1])
        q = _writable(q)
        k, v = kernels.assemble_heads(q, kv, k_rope, Rotation(cos, sin, interleaved), v_width)
        return _output(q), _output(k), _output(v)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        q_grad, rotation = _writable(q_grad), Rotation(cos, sin, ctx.interleaved)
        kv_grad, k_rope_grad = ctx.kernels.assemble_heads_backward(q_grad, k_grad, v_grad, rotation, ctx.v_dim)
        return q_grad, kv_grad, k_rope_grad, None, None, None, None, None


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        bias: Tensor | None,
        gain: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        heads: int,
        eps: float,
        mean_over_ranks: Callable[[Tensor], Tensor] | None,
        kernels: TorchKernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean_squares = None if mean_over_ranks is None else mean_over_ranks(_mean_squares(qkv, bias, heads))
        norm = None if gain is None else HeadNorm(gain, eps, mean_squares)
        q, k, v = kernels.split_heads(qkv, heads, Rotation(cos, sin, False), bias, norm)
        q, k, v = _output(q), _output(k), _output(v)
        outputs = () if mean_over_ranks is None else (q, k)  # attention keeps them anyway
        ctx.save_for_backward(None if gain is None else qkv, bias, gain, cos, sin, mean_squares, *outputs)
        ctx.kernels, ctx.eps, ctx.mean_over_ranks = kernels, eps, mean_over_ranks
        return q, k, v

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, bias, gain, cos, sin, mean_squares, *outputs = ctx.saved_tensors
        mean_products = None
        if outputs:  # the product of a value and its gradient is the same before the rotation as after it
            products = (outputs[0] * q_grad, outputs[1] * k_grad)
            mean_products = ctx.mean_over_ranks(torch.stack([x.mean((1, 2), dtype=torch.float32) for x in products], 1))
        norm = None if gain is None else HeadNorm(gain, ctx.eps, mean_squares, mean_products)
        grads = ctx.kernels.split_heads_backward((q_grad, k_grad, v_grad), qkv, Rotation(cos, sin, False), bias, norm)
        return *grads, None, None, None, None, None, None


def _mean_squares(qkv: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """[T, 2] in FP32: the mean square of each token's queries on this rank, and that of its keys."""
    groups = (qkv.shape[1] - heads) // 2
    parts = (qkv if bias is None else qkv + bias).split([heads, groups, groups], 1)[:2]
    lengths = [torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32) for x in parts]
    return torch.stack([n.square() / (x.shape[1] * x.shape[2]) for n, x in zip(lengths, parts, strict=True)], 1)
