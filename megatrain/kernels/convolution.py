"""Operations that look a few tokens back, but never past the start of a document: a shift, and a short convolution.

`convolved_heads` is what linear attention makes of the convolution. On the Triton back end it is one kernel in each
pass, from `triton/convolution.py`. `cases` compares the two.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from megatrain.kernels.cases.case import Case, random_inputs
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu

LENGTH_EPS = 1e-6
"""Added to the squared length of a query or a key."""


def earlier(x: Tensor, lag: int, documents: Tensor | None, fill: int = 0) -> Tensor:
    """x [B, S, ...] as of `lag` tokens before, or `fill` where that is before the sequence or the document."""
    length = x.shape[1]
    lag = min(lag, length)
    if not lag:
        return x
    kept = x[:, : length - lag]
    if documents is not None:
        same = documents[:, lag:] == documents[:, : length - lag]
        kept = kept.where(same.view(*same.shape, *[1] * (x.dim() - 2)), fill)
    return torch.cat([torch.full_like(x[:, :lag], fill), kept], 1)


def short_convolution(x: Tensor, weight: Tensor, documents: Tensor | None, dilation: int = 1) -> Tensor:
    """SiLU of a causal depthwise convolution of x [B, S, C], computed in FP32.

    `weight` is [C, taps]. The last tap is for the token itself, and each one before looks `dilation` further back.
    """
    return _convolve_in_fp32(x, weight, documents, dilation).to(x.dtype)


def _convolve_in_fp32(x: Tensor, weight: Tensor, documents: Tensor | None, dilation: int = 1) -> Tensor:
    taps = weight.T.contiguous().unbind()
    total = x * taps[-1]
    for back, tap in enumerate(reversed(taps[:-1]), 1):
        total = total.addcmul(earlier(x, back * dilation, documents), tap)
    return nn.functional.silu(total)


def convolved_heads(
    kernels: TorchKernels,
    x: Tensor,
    weight: Tensor,
    documents: Tensor | None,
    head_dim: int,
    past: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [B, S, H, D] from the `short_convolution` of x [B, S, 3·H·D].

    Keys have unit length, and queries the length 1/√D. All three are computed in FP32, and rounded once to x's
    dtype. A document's tokens must be consecutive. `past` [B, rows, 3·H·D] has tokens before x's, which are read but
    get no result; `documents` then starts with theirs.
    """
    if isinstance(kernels, Gpu):
        from megatrain.kernels.triton.convolution import ConvolveHeads  # Triton may be missing

        return ConvolveHeads.apply(x, weight, documents, head_dim, past, LENGTH_EPS)
    if past is None:
        convolved = _convolve_in_fp32(x, weight, documents)
    else:
        convolved = _convolve_in_fp32(torch.cat([past, x], 1), weight, documents)[:, past.shape[1] :]
    q, k, v = convolved.unflatten(-1, (3, -1, head_dim)).unbind(2)
    q, k = (y * (y.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt() for y in (q, k))
    return (q * head_dim**-0.5).to(x.dtype), k.to(x.dtype), v.to(x.dtype)


def cases(
    kernels: TorchKernels, device: torch.device, tokens: int, heads: int, head_dim: int, taps: int
) -> Iterator[Case]:
    """Both passes over two sequences, plain, in documents that are shorter than the filters, and after a past."""
    random, _ = random_inputs(kernels, device)
    shape = 2, (tokens + 1) // 2
    x, weight = random(*shape, 3 * heads * head_dim), random(3 * heads * head_dim, taps, dtype=torch.float32)
    grads = [random(*shape, heads, head_dim) for _ in "qkv"]
    # The definition rounds each tap's share of x's gradient to BF16, and the kernel only their sum.
    tolerance = 1e-5 if kernels.dtype == torch.float32 else 1e-2

    @torch.enable_grad()
    def both_passes(each: TorchKernels, documents: Tensor | None, past: Sequence[Tensor]) -> tuple[Tensor, ...]:
        leaves = [y.detach().requires_grad_() for y in (x, weight, *past)]
        outputs = convolved_heads(each, leaves[0], leaves[1], documents, head_dim, *leaves[2:])
        return *(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads)

    documents, past = (random(2, taps - 1 + shape[1]) > 1).cumsum(1), random(2, taps - 1, x.shape[2])
    calls = {
        "": partial(both_passes, documents=None, past=()),
        " in documents": partial(both_passes, documents=documents[:, taps - 1 :], past=()),
        " after a past": partial(both_passes, documents=documents, past=[past] if taps > 1 else []),
    }
    for name, call in calls.items():
        yield Case(f"convolved_heads{name}, both passes", kernels, call, tolerance, 0, 5 * x.nbytes)
