"""The compressor of DeepSeek-V4's attention, and where the tokens and entries that a query reads are found.

A compressor pools each group of m tokens into one entry. Groups start anew in each document, and an unfinished one is
never read. Groups end at least m tokens apart, so each stretch of m tokens holds the end of at most one: that of the
group which its first token belongs to. So every stretch gets one entry, wherever the documents start, shapes never
vary, and a document's entries lie side by side.

The layer works on *runs* of consecutive tokens, each with the few rows before it. A run is a whole sequence, a chunk of
one under context parallelism, or a request's new tokens in generation. `Runs` and `CachedRuns` hide the difference.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.kernels.rotation import Rotation
from megatrain.kernels.sparse_attention import KeyRanges
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.kv_cache import RecentInputs, Storage, TokenCache, Window
from megatrain.precision.grouped import rotate_heads
from megatrain.spec.layers.compressed_attention import SlidingAttentionSpec


def rotation_at(positions: Tensor, frequency: Tensor) -> Rotation:
    """It keeps lengths, without YaRN's factor, since attention's output is rotated back."""
    angle = positions.reshape(-1, 1, 1) * frequency
    return Rotation(angle.cos(), angle.sin(), interleaved=True)


class CachedPast(NamedTuple):
    """What generation keeps for one module."""

    recent: RecentInputs
    entries: tuple[TokenCache, ...] = ()
    """A compressor's, with one cache for each run of channels that has a format of its own."""


class Runs:
    """A micro-batch of whole sequences, or this rank's chunks of them."""

    def __init__(self, context: Context) -> None:
        assert context.whole is not None
        self.ranks, places, documents = context.context_parallel, context.whole.positions, context.whole.documents
        self.sequences, self.length = places.shape
        self.latest_positions = self.ranks.latest_positions(context.shape[1])
        places = self.ranks.own(places)
        self.document_starts = torch.zeros_like(places)
        if documents is not None:
            self.document_starts = torch.searchsorted(documents.contiguous(), self.ranks.own(documents).contiguous())
        self.positions = (places - self.document_starts).view(self.sequences * self.ranks.chunks, -1)
        """[runs, C]: each token's position in its document."""

    def with_past(self, x: Tensor, lag: int, owner: nn.Module) -> Tensor:
        """From x [T, width] to [runs, lag + C, width]. Rows before the start of a sequence are zeros."""
        x = x.unflatten(0, (self.sequences, -1))
        return self.ranks.with_rows_before(x, lag) if self.ranks.size > 1 else F.pad(x, (0, 0, lag, 0))

    def entries_of_each(self, rate: int) -> int:
        """How many entries each sequence has in the table that `all_entries` gives."""
        return -(-self.length // rate)

    def visible(self, rate: int) -> KeyRanges:
        """The rows of that table which each query may read: the finished groups of its document."""
        offsets = torch.arange(self.sequences, device=self.positions.device)[:, None] * self.entries_of_each(rate)
        first = ((self.document_starts + rate - 1) // rate + offsets).flatten()
        reach = [place // rate + 1 for place in self.latest_positions]
        return KeyRanges(first, first + (self.positions.flatten() + 1) // rate, self.sequences, reach or None)

    def all_entries(
        self, new: Tensor, owner: "Compressor", selection: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """From the runs' own entries to the table [rows, D] of all; or, with `selection` renumbered, of fewer."""
        return self.ranks.gather(new.view(self.sequences, -1, new.shape[2])).flatten(0, 1), selection


class CachedRuns(Runs):
    """One pass of generation. Entry g of a request is cached in row g past its first cache row over the rate."""

    def __init__(self, window: Window, memories: dict[nn.Module, CachedPast]) -> None:
        self.window, self.memories, self.positions = window, memories, window.positions
        self.sequences, self.length, self.latest_positions = len(window.positions), window.length, []
        self.document_starts = torch.zeros_like(window.positions)

    def with_past(self, x: Tensor, lag: int, owner: nn.Module) -> Tensor:
        return self.memories[owner].recent.extend(x.unflatten(0, self.positions.shape), self.window)

    def all_entries(
        self, new: Tensor, owner: "Compressor", selection: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        rate, caches = owner.rate, self.memories[owner].entries
        first_rows, groups = self.window.starts // rate, self.positions[:, ::rate] // rate
        finished = self.window.real[:, ::rate] & ((groups + 1) * rate <= self.positions[:, -1:] + 1)
        written = (first_rows + groups).where(finished, -1).flatten()  # the last row is spare
        for cache, part in zip(caches, new.flatten(0, 1).split([cache.width for cache in caches], 1), strict=True):
            cache.write(written, part)

        last = ((self.positions[:, -1:] + 1) // rate - 1).clamp(min=0)
        rows = (first_rows + torch.arange(self.entries_of_each(rate), device=new.device).minimum(last)).flatten()
        if selection is not None and selection.numel() < len(rows):  # as in decoding: read only what was selected
            rows = rows[selection.clamp(min=0).flatten()]
            numbers = torch.arange(len(rows), dtype=selection.dtype, device=new.device)
            selection = numbers.view(selection.shape).where(selection >= 0, -1)
        return torch.cat([cache.read(rows, new.dtype) for cache in caches], 1), selection


class Compressor(nn.Module):
    """An entry is the RMSNorm of Σ softmax(gate + position bias) ⊙ value over a group, with a softmax for each channel.

    Where an entry pools two groups, each token has two values and two gates: the first for the next group's entry, and
    the second for its own.
    """

    def __init__(self, spec: SlidingAttentionSpec, build: Builder) -> None:
        super().__init__()
        self.rate, self.pooled_groups, self.precision = spec.rate, spec.pooled_groups, build.precision
        self.lag = self.pooled_groups * self.rate - 1
        self.position_bias = build.tensor("position_bias")
        self.kv_gate_proj = build.linear("kv_gate_proj")
        self.kv_norm = build.norm("kv_norm")

    def forward(self, x: Tensor, runs: Runs, frequency: Tensor) -> Tensor:
        """From the normed x [T, d] to [runs, ⌈C / rate⌉, D], rotated to the position of each group's first token."""
        anchors = runs.positions[:, :: self.rate]
        group_starts = anchors - anchors % self.rate
        pooled = self.pool(runs.with_past(self.kv_gate_proj(x), self.lag, self), anchors)
        rotate = rotation_at(group_starts, frequency)
        entries = rotate_heads(self.precision.kernels, self.kv_norm(pooled.flatten(0, 1))[:, None], rotate)
        return entries.view(pooled.shape)

    def pool(self, projected: Tensor, anchors: Tensor) -> Tensor:
        """The entries before the norm, from `projected` [runs, lag + C, ·] and each stretch's first position."""
        (runs, rows, width), rate, parts, device = projected.shape, self.rate, self.pooled_groups, projected.device
        size, slots = width // (2 * parts), torch.arange(parts * rate, device=device)
        first_rows = torch.arange(anchors.shape[1], device=device) * rate + (rate - 1) - anchors % rate
        tokens = (first_rows[..., None] + slots).clamp(max=rows - 1)
        tokens = tokens + torch.arange(runs, device=device)[:, None, None] * rows
        # As vectors of `size`, a token is its values and then its gates. Only entries that are never read take a
        # vector twice, and their gradient is 0, so the order in which backward adds does not matter.
        values = 2 * parts * tokens + slots // rate
        taken = projected.reshape(-1, size).index_select(0, torch.stack([values, values + parts]).flatten())
        value, gate = taken.float().view(2, *tokens.shape, size).unbind()
        gate = gate + self.position_bias.view(rate, parts, size).transpose(0, 1).flatten(0, 1)
        if parts > 1:  # a document's first group has none before it
            gate = gate.masked_fill(((anchors < rate)[..., None] & (slots < rate))[..., None], -torch.inf)
        return (value * gate.softmax(2)).sum(2).to(projected.dtype)

    def new_memory(self, storage: Storage, formats: dict[str, int]) -> CachedPast:
        """`formats` has the format of each run of an entry's channels, with its length."""
        recent = RecentInputs(storage, self.lag, len(self.kv_gate_proj.weight), self.precision.dtype)
        rows = storage.rows // self.rate + 2
        return CachedPast(
            recent, tuple(TokenCache(storage, width, name, rows) for name, width in formats.items() if width)
        )
