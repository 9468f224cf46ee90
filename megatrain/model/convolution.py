"""Operations that look a few tokens back, but never past the start of a document: a shift, and a short convolution."""

import torch
from torch import Tensor, nn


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
    taps = weight.T.contiguous().unbind()
    total = x * taps[-1]
    for back, tap in enumerate(reversed(taps[:-1]), 1):
        total = total.addcmul(earlier(x, back * dilation, documents), tap)
    return nn.functional.silu(total).to(x.dtype)
