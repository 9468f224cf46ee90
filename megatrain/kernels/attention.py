"""Causal attention, with unequal head sizes for keys and values and optional document masking.

This module picks the kernel. A GPU runs cuDNN or flash attention through `scaled_dot_product_attention`, or with a
document mask FlexAttention (`masked_attention.py`). A CPU runs `blocked_attention.py`. None holds an S × S matrix.
"""

from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatrain.kernels.blocked_attention import blocked_attention

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

DocumentMask: TypeAlias = "Tensor | BlockMask"

SMALLEST_MASKED_HEAD = 16
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def document_mask(documents: Tensor) -> DocumentMask:
    """The mask that keeps `attention` inside each document, from ids [B, S] that never fall. All layers share it."""
    if documents.is_cpu:
        return documents
    from megatrain.kernels.masked_attention import block_mask  # it imports the compiler, which takes seconds

    return block_mask(documents)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: "DocumentMask | None" = None) -> Tensor:
    """softmax(scale · q kᵀ) v over the earlier tokens: q, k [B, H, S, dq] and v [B, H, S, dv] give [B, H, S, dv]."""
    if q.numel() == 0:
        return v.clone()
    if q.is_cpu:
        assert mask is None or isinstance(mask, Tensor)
        return blocked_attention(q, k, v, scale, mask)
    size = v.shape[-1]
    q, k, v = pad_heads(q, k, v, mask is not None)
    if mask is not None:
        from megatrain.kernels.masked_attention import masked_attention

        assert not isinstance(mask, Tensor), "on a GPU, pass the ids through document_mask"
        return masked_attention(q, k, v, scale, mask)[..., :size]
    backends = [SDPBackend.CUDNN_ATTENTION, *WITHOUT_CUDNN] if _suits_cudnn(q) else WITHOUT_CUDNN
    with sdpa_kernel(backends, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)[..., :size]


def pad_heads(q: Tensor, k: Tensor, v: Tensor, masked: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Adds the channels of zeros that the device's kernel needs, which change no result."""
    if q.is_cpu or (_suits_cudnn(q) and not masked):
        return q, k, v
    size = SMALLEST_MASKED_HEAD if masked else max(q.shape[-1], v.shape[-1])  # flash attention has one head size
    q, k, v = (x if x.shape[-1] >= size else F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
    return q, k, v


def _suits_cudnn(q: Tensor) -> bool:
    return q.dtype == torch.bfloat16 and _has_cudnn_attention(q.device)


def _has_cudnn_attention(device: torch.device) -> bool:
    """cuDNN takes unequal head sizes on Hopper and on Blackwell's data-centre GPUs, but has no deterministic mode."""
    takes = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return takes and not torch.are_deterministic_algorithms_enabled()
