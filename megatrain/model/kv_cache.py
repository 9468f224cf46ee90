"""The KV cache, and whatever else the layers remember between passes of generation.

Each layer builds its own state from the parts here. A sequence owns a run of rows, one for each token, and one slot for
whatever has a fixed size. All of it is addressed by position, so taking back rejected drafts needs no step of its own:
the next pass just starts earlier, and overwrites them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import FP8, QuantizedTensor
from megatrain.quant import pack_mxfp4, quantize, unpack_mxfp4
from megatrain.recipes import FP8_TILES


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
    nbytes: int = field(default=0, init=False)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Allocates part of a state. Unset memory would not do: a masked row is still multiplied, and may hold NaN."""
        tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor


@dataclass(frozen=True)
class Window:
    """Where one pass of generation writes and reads the cache. It has S new tokens for each of B sequences.

    Sequences with fewer are padded on the right. Rows are given as a slice where that is possible, since a view is
    cheaper than a copy.
    """

    states: Mapping[nn.Module, Any]
    """What each layer's `new_state` made."""
    slots: list[int]
    counts: list[int]
    """Each sequence's real tokens in this pass."""
    positions: Tensor
    """[B, S]. Padding repeats the last real one."""
    write: Tensor | slice
    """The [B·S] rows of the new tokens."""
    read: Tensor | slice
    """[B·L] rows: each sequence from its start, padded to the longest."""
    mask: Tensor | None
    """[B, 1, S·heads, L], to be added to the attention scores."""

    @cached_property
    def real(self) -> Tensor:
        """[B, S]: True for the tokens that are not padding."""
        steps = torch.arange(self.positions.shape[1], device=self.positions.device)
        return steps < steps.new_tensor(self.counts)[:, None]

    @cached_property
    def _slots(self) -> Tensor:
        return self.positions.new_tensor(self.slots)[:, None]

    def ring(self, positions: Tensor, size: int) -> Tensor:
        """The rows of positions [B, ·] in a buffer where each slot has a ring of its last `size` positions."""
        return self._slots * size + positions % size


class TokenCache:
    """One vector for each cached token: in FP32 or BF16, or as FP8 or packed FP4 with scales."""

    def __init__(self, storage: Storage, width: int, format: str) -> None:
        self.width, self.format = width, format
        parts = self._encode(torch.zeros(1, width))
        self.pools = [storage.zeros(storage.rows, part.shape[1], dtype=part.dtype) for part in parts]

    def _encode(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.format == "fp8":
            tiles = quantize(x)
            return tiles.codes.view(torch.uint8), tiles.scale
        if self.format == "fp4":  # each token by itself, so that none sets a floor on another's scales
            return tuple(part.squeeze(1).view(torch.uint8) for part in pack_mxfp4(x.unsqueeze(1)))
        return (x.float() if self.format == "fp32" else x.bfloat16(),)

    def update(self, new: Tensor, window: Window) -> Tensor:
        """Stores the new tokens' vectors [B·S, width]. Returns those that the window reads, in the same dtype."""
        read, found = window.read, []
        for pool, part in zip(self.pools, self._encode(new), strict=True):
            pool[window.write] = part
            found.append(pool[read] if isinstance(read, slice) else pool.index_select(0, read))
        if self.format == "fp8":
            return values_of(QuantizedTensor(found[0].view(FP8), found[1], FP8_TILES)).type_as(new)
        return (unpack_mxfp4(*found)[:, : self.width] if self.format == "fp4" else found[0]).type_as(new)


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
