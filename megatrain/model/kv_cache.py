"""The KV cache, and whatever else the layers remember between passes of generation.

Each layer builds its own state from the parts here. A sequence owns a run of rows, one for each token, and one slot for
whatever has a fixed size. All of it is addressed by position, so taking back rejected drafts needs no step of its own:
the next pass just starts earlier, and overwrites them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import FP8, QuantizedTensor
from megatrain.kernels.torch_private import computed_once, is_known
from megatrain.quant import pack_mxfp4, quantize, unpack_mxfp4
from megatrain.recipes import FP8_TILES

# Within both limits, compiled attention goes element by element. Inductor fuses that with reading the cache, which is
# quicker than calling torch's kernel. With more keys or queries it is slower.
SHORT_SEQUENCE = 256
MOST_FUSED_QUERY_VALUES = 1024


@dataclass
class Storage:
    """The sizes of a stage's cache. Layers allocate through it, so that it can count their bytes."""

    rows: int
    """Tokens that it holds, over all sequences."""
    slots: int
    """Sequences that it holds."""
    drafts: int
    """The most tokens that can be taken back."""
    format: str
    """Of the KV cache: `fp32`, `bf16` or `fp8`."""
    device: torch.device
    longest: int = field(default=1, init=False)
    """The most tokens that a sequence reaches. The stage sets it before any layer allocates."""
    tensors: list[Tensor] = field(default_factory=list, init=False)
    is_quantized: bool = field(default=False, init=False)
    """Whether any part of it is held as codes and scales."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Allocates part of a state. Unset memory would not do: a masked row is still multiplied, and may hold NaN."""
        self.tensors.append(torch.zeros(shape, dtype=dtype, device=self.device))
        return self.tensors[-1]


@dataclass(frozen=True)
class Window:
    """Where one pass of generation writes and reads the cache. It has S new tokens for each of B sequences.

    Sequences with fewer are padded on the right. Places and lengths are tensors on the device, so that a pass can be
    replayed with other values. Only an eager pass of one sequence gives its rows as slices, to spare a copy.
    """

    states: Mapping[nn.Module, Any]
    """What each layer's `new_state` made."""
    slots: Tensor
    starts: Tensor
    counts: Tensor
    """These three are [B, 1]: each sequence's slot, its first row, and its real tokens in this pass."""
    positions: Tensor
    """[B, S]. Padding repeats the last real one."""
    length: int
    """L: at least the length of the longest sequence, with its new tokens."""
    write: Tensor | slice
    """The [B·S] rows of the new tokens."""
    read: Tensor | slice
    """[B·L] rows: each sequence from its start, and then its last row again."""
    mask: Tensor | None
    """[B, 1, S, L], to be added to the attention scores. None for one token that sees all that it reads."""
    is_short: bool = False
    """Whether no sequence of the job grows past `SHORT_SEQUENCE` tokens."""

    @property
    def real(self) -> Tensor:
        """[B, S]: True for the tokens that are not padding."""
        return torch.arange(self.positions.shape[1], device=self.positions.device) < self.counts

    def mask_for(self, heads: int) -> Tensor | None:
        """The mask for attention that takes so many heads of each token as further queries: [B, 1, S·heads, L]."""
        mask = self.mask
        return mask if mask is None or mask.shape[2] == 1 else mask.repeat_interleave(heads, 2)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
        """Attention of q [B, G, S·heads, D] over the rows that it reads, k and v [B, G, L, ·]."""
        mask = self.mask_for(heads)
        may_fuse = self.is_short and q.dtype == torch.float32  # in BF16 it would round every product and score
        if may_fuse and is_dynamo_compiling() and is_known(q.numel() <= MOST_FUSED_QUERY_VALUES):
            scores = (computed_once(q)[..., None, :] * k[:, :, None]).sum(4) * scale
            weights = (scores if mask is None else scores + mask).softmax(3)
            return (computed_once(weights)[..., None] * v[:, :, None]).sum(3)
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)

    def ring(self, positions: Tensor, size: int) -> Tensor:
        """The rows of positions [B, ·] in a buffer where each slot has a ring of its last `size` positions."""
        return self.slots * size + positions % size


class TokenCache:
    """One vector for each cached token, or for each of `rows`: in FP32 or BF16, or as FP8 or packed FP4 with scales."""

    def __init__(self, storage: Storage, width: int, format: str, rows: int | None = None) -> None:
        self.width, self.format = width, format
        parts = self._encode(torch.zeros(1, width))
        rows = storage.rows if rows is None else rows
        self.pools = [storage.zeros(rows, part.shape[1], dtype=part.dtype) for part in parts]
        storage.is_quantized |= len(parts) > 1

    def _encode(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.format == "fp8":
            tiles = quantize(x)
            return tiles.codes.view(torch.uint8), tiles.scale
        if self.format == "fp4":  # each token by itself, so that none sets a floor on another's scales
            return tuple(part.squeeze(1).view(torch.uint8) for part in pack_mxfp4(x.unsqueeze(1)))
        return (x.float() if self.format == "fp32" else x.bfloat16(),)

    def write(self, rows: Tensor | slice, x: Tensor) -> None:
        """Stores the vectors x [N, width] in N rows."""
        for pool, part in zip(self.pools, self._encode(x), strict=True):
            pool[rows] = part

    def read(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """The vectors [N, width] of N rows."""
        found = [pool[rows] if isinstance(rows, slice) else pool.index_select(0, rows) for pool in self.pools]
        if self.format == "fp8":
            return values_of(QuantizedTensor(found[0].view(FP8), found[1], FP8_TILES)).to(dtype)
        return (unpack_mxfp4(*found)[:, : self.width] if self.format == "fp4" else found[0]).to(dtype)

    def update(self, new: Tensor, window: Window) -> Tensor:
        """Stores the new tokens' vectors [B·S, width]. Returns those that the window reads, in the same dtype."""
        self.write(window.write, new)
        return self.read(window.read, new.dtype)


class RecentInputs:
    """The last `lag` inputs of each sequence, for a convolution or a hash. Before the sequence they are `fill`."""

    def __init__(self, storage: Storage, lag: int, width: int, dtype: torch.dtype, fill: int = 0) -> None:
        self.lag, self.size, self.fill = lag, lag + storage.drafts + 1, fill
        self.pool = storage.zeros(storage.slots * self.size + 1, width, dtype=dtype)  # padding writes to the last

    def extend(self, x: Tensor, window: Window) -> Tensor:
        """Stores x [B, S, width], and returns it with the inputs before it: [B, lag + S, width]."""
        positions = window.positions
        before = positions[:, :1] + torch.arange(-self.lag, 0, device=x.device)
        earlier = self.pool[window.ring(before, self.size)].masked_fill_(before[..., None] < 0, self.fill)
        recent = window.real & (positions > positions[:, -1:] - self.size)
        self.pool[window.ring(positions, self.size).where(recent, -1)] = x
        return torch.cat([earlier, x], 1)
