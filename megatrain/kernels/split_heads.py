"""From the one projection of grouped-query attention to the heads that the attention kernel reads.

The projection makes H heads of queries, then G of keys and G of values, all of D channels. A head's first channels are
the rotary ones, and their two halves are paired. Each pass is defined here in plain torch, and on the Triton back end
goes to `triton/split_heads.py`. `cases` compares the two.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, case_of, random_inputs
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu
from megatrain.kernels.rotation import Rotation
from megatrain.kernels.torch_private import function_output


class HeadNorm(NamedTuple):
    """An RMSNorm of the queries and the keys, of each head by itself unless `mean_squares` is given."""

    gain: Tensor
    """[H + G, D] in FP32."""
    eps: float
    mean_squares: Tensor | None = None
    """[T, 2] in FP32, for a norm over all heads: the mean square of a token's queries, and that of its keys."""
    mean_products: Tensor | None = None
    """[T, 2], for its backward: the same means of the norm's output times the output's gradient."""


def _launches() -> Any:
    """The Triton back end's module. Only its use imports Triton, which may be missing."""
    from megatrain.kernels.triton import split_heads

    return split_heads


def split_heads(
    kernels: TorchKernels,
    qkv: Tensor,
    heads: int,
    rotation: Rotation,
    bias: Tensor | None = None,
    norm: HeadNorm | None = None,
    mean_over_ranks: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of `_split_forward`, as a step of autograd.

    With `mean_over_ranks`, the norm is over all heads at once, with those that other ranks hold. Both passes call it.
    """
    gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
    return _SplitHeads.apply(qkv, bias, gain, rotation.cos, rotation.sin, heads, eps, mean_over_ranks, kernels)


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
        q, k, v = _split_forward(kernels, qkv, heads, Rotation(cos, sin, False), bias, norm)
        q, k, v = function_output(q), function_output(k), function_output(v)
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
        grads = _split_backward(ctx.kernels, (q_grad, k_grad, v_grad), qkv, Rotation(cos, sin, False), bias, norm)
        return *grads, None, None, None, None, None, None


def _mean_squares(qkv: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """[T, 2] in FP32: the mean square of each token's queries on this rank, and that of its keys."""
    groups = (qkv.shape[1] - heads) // 2
    parts = (qkv if bias is None else qkv + bias).split([heads, groups, groups], 1)[:2]
    lengths = [torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32) for x in parts]
    return torch.stack([n.square() / (x.shape[1] * x.shape[2]) for n, x in zip(lengths, parts, strict=True)], 1)


def _split_forward(
    kernels: TorchKernels, qkv: Tensor, heads: int, rotation: Rotation, bias: Tensor | None, norm: HeadNorm | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [T, H, D], keys and values [T, G, D] from qkv [T, H + 2G, D], none of them a view of it.

    In FP32, it adds `bias` [H + 2G, D], and then normalises and rotates the queries and the keys.
    """
    if isinstance(kernels, Gpu):
        return _launches().launch_split_heads(qkv, heads, rotation, bias, norm)
    groups, rotated = (qkv.shape[1] - heads) // 2, 2 * rotation.cos.shape[2]
    qk, v = _biased(qkv, bias).split([heads + groups, groups], 1)
    if norm is not None:
        qk = qk * _inverse_rms(qk, heads, norm) * norm.gain
    qk = torch.cat([*rotation(qk[..., :rotated]), qk[..., rotated:]], 2)
    parts = qk[:, :heads], qk[:, heads:], v
    q, k, v = (x.to(qkv.dtype, copy=True, memory_format=torch.contiguous_format) for x in parts)
    return q, k, v


def _split_backward(
    kernels: TorchKernels,
    grads: tuple[Tensor, Tensor, Tensor],
    qkv: Tensor | None,
    rotation: Rotation,
    bias: Tensor | None,
    norm: HeadNorm | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """From the gradients of q, k and v, those of qkv, of the bias and of the gain. Only a norm needs `qkv`."""
    if isinstance(kernels, Gpu):
        return _launches().launch_split_heads_backward(grads, qkv, rotation, bias, norm)
    heads, rotated, gain_grad = grads[0].shape[1], 2 * rotation.cos.shape[2], None
    grad = torch.cat(grads, 1).float()
    qk_grad = grad[:, : heads + grads[1].shape[1]]
    rotation.write_gradient(qk_grad[..., :rotated], qk_grad[..., :rotated])
    if norm is not None:
        assert qkv is not None
        qk = _biased(qkv, bias)[:, : qk_grad.shape[1]]
        inverse_rms = _inverse_rms(qk, heads, norm)
        unit = qk * inverse_rms
        gain_grad, unit_grad = (qk_grad * unit).sum(0), qk_grad * norm.gain
        qk_grad.copy_((unit_grad - unit * _means(unit_grad * unit, heads, norm.mean_products)) * inverse_rms)
    return grad.to(grads[0].dtype), None if bias is None else grad.sum(0), gain_grad


def _biased(qkv: Tensor, bias: Tensor | None) -> Tensor:
    return qkv.float() if bias is None else qkv.float() + bias


def _inverse_rms(qk: Tensor, heads: int, norm: HeadNorm) -> Tensor:
    return (_means(qk.square(), heads, norm.mean_squares) + norm.eps).rsqrt()


def _means(x: Tensor, heads: int, given: Tensor | None) -> Tensor:
    """[T, H + G, 1]: the mean of each head of x, or else the `given` mean of all queries or of all keys."""
    if given is None:
        return x.mean(2, keepdim=True)
    return torch.cat([given[:, :1].expand(-1, heads), given[:, 1:].expand(-1, x.shape[1] - heads)], 1).unsqueeze(2)


def cases(kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]) -> Iterator[Case]:
    """Each pass: plain, with a bias and a norm by head, and with a norm over all heads.

    `sizes` are a head's channels, and how many of them are rotated.
    """
    (size, rotated), (random, _) = sizes, random_inputs(kernels, device)
    heads, groups = 4, 2
    qkv = random(tokens, heads + 2 * groups, size)
    grads = random(tokens, heads, size), random(tokens, groups, size), random(tokens, groups, size)
    shapes = (tokens, 1, rotated // 2), (heads + 2 * groups, size), (heads + groups, size), (tokens, 2)
    angle, bias, gain, means = (random(*shape, dtype=torch.float32) for shape in shapes)
    rotation = Rotation(angle.cos(), angle.sin(), False)
    forms = {
        "": (None, None),
        " (bias, norm by head)": (bias, HeadNorm(gain, 1e-2)),
        " (norm over all heads)": (None, HeadNorm(gain, 1e-2, means.square(), means)),
    }
    for name, options in forms.items():
        yield case_of(f"split_heads{name}", kernels, 2 * qkv.nbytes, _split_forward, qkv, heads, rotation, *options)
        moved = (3 if options[1] else 2) * qkv.nbytes
        yield case_of(f"split_heads_backward{name}", kernels, moved, _split_backward, grads, qkv, rotation, *options)
