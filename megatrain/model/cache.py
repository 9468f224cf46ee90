"""What the layers remember between passes of generation. Each layer makes its own state, from these parts.

A sequence owns a run of rows, one a token, and one slot for whatever has a fixed size. All of it is addressed by
position, so taking back rejected drafts needs no step of its own: the next pass just starts earlier.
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


@dataclass
class Storage:
    """Sizes and hands out a stage's memory."""

    rows: int
    slots: int
    drafts: int  # the most tokens that can be taken back
    format: str
    device: torch.device
    nbytes: int = field(default=0, init=False)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Zeros, because a masked row still enters the product with the values."""
        tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor


@dataclass(frozen=True)
class Window:
    """The tokens of one pass: B sequences, padded on the right to S."""

    states: Mapping[nn.Module, Any]  # by layer
    slots: list[int]
    counts: list[int]  # of real tokens
    positions: Tensor  # [B, S]; padding repeats the last
    write: Tensor | slice  # [B·S] rows
    read: Tensor | slice  # [B·L] rows: each sequence from its start, padded to the longest
    mask: Tensor | None  # [B, 1, S·heads, L], added to the scores
    turn: Tensor  # [B·S, 1, rope_dim / 2]: each position's cos + i·sin
    interleaved: bool

    def rotate(self, x: Tensor) -> Tensor:
        """`Rotation` as one complex product, for x [B·S, heads, rope_dim]. Each pair of channels leaves adjacent."""
        pairs = x if self.interleaved else torch.stack(x.chunk(2, 2), 3).flatten(2)
        return (pairs.float().view(torch.complex64) * self.turn).view(torch.float32).type_as(x)

    @cached_property
    def real(self) -> Tensor:
        """[B, S]: not padding."""
        steps = torch.arange(self.positions.shape[1], device=self.positions.device)
        return steps < steps.new_tensor(self.counts)[:, None]

    @cached_property
    def _slots(self) -> Tensor:
        return self.positions.new_tensor(self.slots)[:, None]

    def ring(self, positions: Tensor, size: int) -> Tensor:
        """Where positions [B, ·] lie, if each slot keeps its last `size`."""
        return self._slots * size + positions % size


class Rows:
    """A vector for each token: in FP32 or BF16, or as FP8 or packed FP4 with scales."""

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
        """Stores [B·S, width], and gives [B·L, width] in the same dtype."""
        read, found = window.read, []
        for pool, part in zip(self.pools, self._encode(new), strict=True):
            pool[window.write] = part
            found.append(pool[read] if isinstance(read, slice) else pool.index_select(0, read))
        if self.format == "fp8":
            return values_of(QuantizedTensor(found[0].view(FP8), found[1])).type_as(new)
        return (unpack_mxfp4(*found)[:, : self.width] if self.format == "fp4" else found[0]).type_as(new)


class LatentCache:
    """Each token's normed latent and rotated key. Beside an FP8 latent the key stays BF16."""

    def __init__(self, storage: Storage, rank: int, rope_dim: int, up_key: Tensor, up_value: Tensor) -> None:
        self.up_key, self.up_value = up_key, up_value  # [heads, nope_dim, rank] and [heads, rank, v_dim]
        self.keys = Rows(storage, rope_dim, "bf16") if storage.format == "fp8" else None
        self.latents = Rows(storage, rank if self.keys else rank + rope_dim, storage.format)
        self.index_keys: Rows | None = None  # of sparse attention

    def update(self, new: Tensor, window: Window) -> Tensor:
        if self.keys is None:
            return self.latents.update(new, window)
        latent, key = new.tensor_split([self.latents.width], 1)
        return torch.cat([self.latents.update(latent, window), self.keys.update(key, window)], 1)


class RecentInputs:
    """The last `lag` inputs of each sequence, for a convolution or a hash. Before the sequence they are `fill`."""

    def __init__(self, storage: Storage, lag: int, width: int, dtype: torch.dtype, fill: int = 0) -> None:
        self.lag, self.size, self.fill = lag, lag + storage.drafts + 1, fill
        self.pool = storage.zeros(storage.slots * self.size + 1, width, dtype=dtype)  # the last row is spare

    def extend(self, x: Tensor, window: Window) -> Tensor:
        """Stores x [B, S, width], and gives [B, lag + S, width]."""
        positions = window.positions
        before = positions[:, :1] + torch.arange(-self.lag, 0, device=x.device)
        earlier = self.pool[window.ring(before, self.size)].masked_fill_(before[..., None] < 0, self.fill)
        recent = window.real & (positions > positions[:, -1:] - self.size)
        self.pool[window.ring(positions, self.size).where(recent, -1)] = x
        return torch.cat([earlier, x], 1)
