"""Causal attention, with unequal head sizes for keys and values and optional document masking.

This module picks the kernel. A GPU runs cuDNN or flash attention through `scaled_dot_product_attention`, or the package
flash-attn-4 if a run has chosen it, or with a document mask FlexAttention (`masked_attention.py`). A CPU runs
`blocked_attention.py`. None holds an S × S matrix.

Under context parallelism a rank has only some of the queries. A mask then says where they lie among the keys.
"""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatrain.kernels.blocked_attention import blocked_attention, for_every_head

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class CpuMask(NamedTuple):
    """The arguments of `document_mask`, which a CPU's kernel takes as they are."""

    documents: Tensor
    positions: Tensor | None


DocumentMask: TypeAlias = "CpuMask | BlockMask"

CUDNN, FLASH, FLASH_4 = "cudnn", "flash", "flash-attn-4"
"""The kernels that a GPU may be asked for. Where torch's cannot take the inputs, torch goes on to its next one."""
SMALLEST_MASKED_HEAD = 16
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def document_mask(documents: Tensor, positions: Tensor | None = None) -> DocumentMask:
    """The mask that keeps `attention` inside each document, from ids [B, S] that never fall. All layers share it.

    If only L of the tokens have queries, `positions` [L] lists them, in rising order.
    """
    if documents.is_cpu:
        return CpuMask(documents, positions)
    from megatrain.kernels.masked_attention import block_mask  # it imports the compiler, which takes seconds

    return block_mask(documents, positions)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: "DocumentMask | None" = None, kernel: str | None = None
) -> Tensor:
    """softmax(scale · q kᵀ) v over the earlier tokens: q, k [B, H, S, dq] and v [B, H, S, dv] give [B, H, S, dv].

    k and v may have fewer heads than q. Each then serves an equal run of the query heads.
    With a `mask` that was made for L positions, the queries and the result have L rows instead.
    `kernel` is one of `attention_kernels`, by default the first. It counts only on a GPU and without a mask.
    """
    assert mask is not None or q.shape[2] == k.shape[2], "only a mask can say where the queries lie among the keys"
    if q.numel() == 0:
        return v.clone()
    if q.is_cpu:
        assert mask is None or isinstance(mask, CpuMask)
        return blocked_attention(q, k, v, scale, *(mask or (None, None)))
    size = v.shape[-1]
    q, k, v = pad_heads(q, k, v, mask is not None, kernel)
    if mask is not None:
        from megatrain.kernels.masked_attention import masked_attention

        assert not isinstance(mask, CpuMask), "the mask was made on another device"
        return masked_attention(q, k, v, scale, mask)[..., :size]
    kernel = kernel or _default_kernel(q)
    if kernel == FLASH_4:
        return _flash_attention_4(q, k, v, scale)
    backends = [SDPBackend.CUDNN_ATTENTION, *WITHOUT_CUDNN] if kernel == CUDNN else WITHOUT_CUDNN
    if q.dtype == torch.float32:  # torch's fused FP32 kernel takes no shared heads, and its fallback holds S × S scores
        k, v = for_every_head(k, q.shape[1]), for_every_head(v, q.shape[1])
    shared: dict[str, Any] = {"enable_gqa": True} if k.shape[1] < q.shape[1] else {}
    with sdpa_kernel(backends, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, **shared)[..., :size]


def pad_heads(
    q: Tensor, k: Tensor, v: Tensor, masked: bool, kernel: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds the channels of zeros that the device's kernel needs, which change no result."""
    size = least_head_size(q, v.shape[-1], masked, kernel)
    q, k, v = (x if x.shape[-1] >= size else F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
    return q, k, v


def least_head_size(q: Tensor, v_dim: int, masked: bool, kernel: str | None = None) -> int:
    """The channels up to which a head of queries like q [..., dq], of keys or of values has to be padded."""
    if q.is_cpu or ((kernel or _default_kernel(q)) != FLASH and not masked):
        return 0
    return SMALLEST_MASKED_HEAD if masked else max(q.shape[-1], v_dim)  # flash attention has one head size


def attention_kernels(device: torch.device, compiled: bool) -> list[str]:
    """The kernels that this GPU has for BF16 attention without a mask, the default first.

    flash-attn-4 has a backward pass from Hopper on, which on sm_120 is never deterministic. It would break the graph of
    `compiled` code.
    """
    kernels = [CUDNN, FLASH] if _has_cudnn_attention(device) else [FLASH]
    generations = (9, 10, 11) if torch.are_deterministic_algorithms_enabled() else (9, 10, 11, 12)
    suits = not compiled and torch.cuda.get_device_capability(device)[0] in generations
    # Its module's name is no sign of it, since flash-attn 2 has the same.
    return [*kernels, FLASH_4] if suits and any(metadata.distributions(name=FLASH_4)) else kernels


def _flash_attention_4(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """It takes [B, S, H, d], which is how the heads lie in memory."""
    out, _ = import_module("flash_attn.cute").flash_attn_func(
        *(x.transpose(1, 2) for x in (q, k, v)),
        softmax_scale=scale,
        causal=True,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return out.transpose(1, 2)


def _default_kernel(q: Tensor) -> str:
    return CUDNN if q.dtype == torch.bfloat16 and _has_cudnn_attention(q.device) else FLASH


def _has_cudnn_attention(device: torch.device) -> bool:
    """cuDNN takes unequal head sizes on Hopper and on Blackwell's data-centre GPUs, but has no deterministic mode."""
    takes = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return takes and not torch.are_deterministic_algorithms_enabled()
