"""DeepSeek-V4's attention: one softmax over a sliding window of tokens, some compressed entries, and a sink.

Tokens and entries go into one table, whose rows are both keys and values for all heads. Each query gets a list of the
rows that it reads, and the kernels of sparse attention do the rest. A value is rotated like its key, so the output is
rotated back by the query's position, which leaves only relative positions in it. The sink is a learned logit for each
head that has no value, so a head can attend to nothing.

The indexer learns as DeepSeek-V3.2's does, from the KL divergence of its scores from attention's probabilities. Only
the entries count in it, and not the window or the sink.

A compressor pools each group of m tokens into one entry. Groups start anew in each document, and an unfinished one is
never read. Groups end at least m tokens apart, so each stretch of m tokens holds the end of at most one: that of the
group which its first token belongs to. So every stretch gets one entry, wherever the documents start, shapes never
vary, and a document's entries lie side by side.

The layer works on *runs* of consecutive tokens, each with the few rows before it. A run is a whole sequence, a chunk of
one under context parallelism, or a request's new tokens in generation. `Runs` and `CachedRuns` hide the difference.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.config import Config
from megatrain.kernels import sparse_attention
from megatrain.kernels.cases import Case
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.rotation import Rotation
from megatrain.kernels.sparse_attention import KeyRanges
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.kv_cache import RecentInputs, Storage, TokenCache, Window
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.layers.sparse_attention import Index, LightningIndexer
from megatrain.model.recompute import attend_recomputing_inputs
from megatrain.model.rope import frequencies
from megatrain.precision import RMSNorm
from megatrain.precision.grouped import grouped_linear, head_rotation_cases, rotate_heads
from megatrain.spec.layers.compressed_attention import (
    MOST_LISTED,
    IndexedCompressedAttentionSpec,
    SlidingAttentionSpec,
)
from megatrain.spec.layers.sparse_attention import warms_up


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


class EntryIndexer(LightningIndexer):
    """With one key for each entry."""

    def __init__(self, spec: IndexedCompressedAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.topk = spec.topk
        self.q_b_proj = build.linear("q_b_proj")
        self.weights_proj = build.linear("weights_proj")
        self.compressor = Compressor(spec, build.under("compressor"))

    def forward(self, x: Tensor, q_latent: Tensor, rotate: Rotation, runs: Runs, frequency: Tensor) -> Index:
        """Both inputs are normed already."""
        q = rotate_heads(self.precision.kernels, self.q_b_proj(q_latent).unflatten(1, (self.heads, -1)), rotate)
        q, keys = q.squeeze(0), self.compressor(x, runs, frequency)
        if self.element:
            q, keys = (sparse_attention.rotate_and_round(self.precision.kernels, y, self.element) for y in (q, keys))
        head_weights = self.weights_proj(x).float() * (self.heads * self.head_dim) ** -0.5
        return Index(q, runs.all_entries(keys, self.compressor)[0], head_weights)


class CompressedAttention(Layer):
    """Under tensor parallelism it has fewer heads and groups than the config, so those are read from the tensors."""

    spec: SlidingAttentionSpec
    replayable = True
    loops_over_sizes = True

    def __init__(self, spec: SlidingAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.head_dim, self.window = spec.head_dim, spec.keys.sliding_window
        self.rope, self.rope_dim = spec.rope, spec.model.qk_rope_head_dim
        self.sinks = build.tensor("sinks")
        self.latent_proj = build.linear("latent_proj")
        self.q_a_norm = build.norm("q_a_norm")
        self.q_b_proj = build.linear("q_b_proj")
        self.kv_norm = build.norm("kv_norm")
        self.o_a_proj = build.linear("o_a_proj")
        self.o_a_proj.experts = spec.keys.o_groups
        self.o_b_proj = build.linear("o_b_proj")
        self.compressor = Compressor(spec, build.under("compressor")) if spec.rate else None
        is_indexed = isinstance(spec, IndexedCompressedAttentionSpec)
        self.indexer = EntryIndexer(spec, build.under("indexer")) if is_indexed else None  # type: ignore[arg-type]
        self.warms_up = False

    def prepare_training(self, config: Config) -> None:
        self.warms_up = warms_up(config)

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        kernels, x = self.precision.kernels, norm(x)
        runs = Runs(context) if context.window is None else CachedRuns(context.window, context.window.states[self])
        frequency, _ = frequencies(self.rope, self.rope_dim, x.device)
        rotate = rotation_at(runs.positions, frequency)
        q_latent, key = self.latent_proj(x).split_with_sizes([self.spec.q_rank, self.head_dim], 1)
        key = rotate_heads(kernels, self.kv_norm(key)[:, None], rotate).view(key.shape)
        tokens = runs.with_past(key, self.window - 1, self).flatten(0, 1)

        entries = index = selection = None
        if self.indexer is not None:
            with torch.no_grad():
                normed_latent = self.q_a_norm(q_latent)
            index = self.indexer(x.detach(), normed_latent, rotate, runs, frequency)
            if not self.warms_up:
                visible, in_fp8 = runs.visible(self.spec.rate), bool(self.indexer.element)
                q, keys, head_weights = index
                selection = sparse_attention.select(kernels, q, keys, head_weights, self.indexer.topk, visible, in_fp8)
        if self.compressor is not None:
            entries, selection = runs.all_entries(self.compressor(x, runs, frequency), self.compressor, selection)

        def queries(q_latent: Tensor) -> tuple[Tensor]:
            q = self.q_b_proj(q_latent, self.q_a_norm).view(len(q_latent), -1, self.head_dim)
            return (rotate_heads(kernels, q, rotate, self.q_a_norm.eps).squeeze(0),)

        learner = index if index and torch.is_grad_enabled() and index.queries.requires_grad else None
        attend = partial(self.attend, tokens, entries, selection, learner, runs, context)
        if context.recompute == "projections":
            out, loss = attend_recomputing_inputs(attend, queries, q_latent)
        else:
            out, loss = attend(*queries(q_latent))
        by_group = rotate_heads(kernels, out, Rotation(rotate.cos, -rotate.sin, True), groups=self.o_a_proj.experts)
        return LayerOutput(self.o_b_proj(grouped_linear(by_group.flatten(2), self.o_a_proj)), loss)

    def attend(
        self,
        tokens: Tensor,
        entries: Tensor | None,
        selection: Tensor | None,
        index: Index | None,
        runs: Runs,
        context: Context,
        q: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        """The heads' outputs [T, H, D], and the loss of the indexer that gave `index`.

        Without a `selection`, a query reads all the entries that it may. Those lists grow with the sequence, so long
        ones are made for some queries at a time, and backward makes them again.
        """
        rate, sinks = self.spec.rate, self.sequence_parallel.own(self.sinks)
        table = tokens if entries is None else torch.cat([tokens, entries])
        window = _window_rows(runs.positions, self.window)
        visible = runs.visible(rate) if rate and selection is None else None
        longest = runs.entries_of_each(rate) if visible else 0

        def attend_some(q: Tensor, rows: slice) -> tuple[Tensor, Tensor | None]:
            chosen = _all_rows(visible, rows, longest) if visible else selection
            listed = window[rows]
            if chosen is not None:
                listed = torch.cat([listed, (chosen + len(tokens)).where(chosen >= 0, -1)], 1)
            size = self.head_dim
            out, probabilities, _ = sparse_attention.attend(
                self.precision.kernels, q, table, listed, size, size**-0.5, sinks
            )
            if index is None or chosen is None:
                return out, None
            return out, self.indexer_kl(index, rows, chosen, probabilities[:, self.window :], context)

        step = max(1, MOST_LISTED // max(longest, 1))
        if len(q) <= step or visible is None:
            return attend_some(q, slice(None))
        run = partial(checkpoint, attend_some, use_reentrant=False, preserve_rng_state=False)
        parts = [
            (run if q.requires_grad else attend_some)(some, slice(start, start + step))
            for start, some in zip(range(0, len(q), step), q.split(step), strict=True)
        ]
        losses = [loss for _, loss in parts if loss is not None]
        return torch.cat([out for out, _ in parts]), torch.stack(losses).sum() if losses else None

    def indexer_kl(self, index: Index, rows: slice, chosen: Tensor, probabilities: Tensor, context: Context) -> Tensor:
        """These queries' part of the indexer's loss, which is a mean over each sequence and a sum over the sequences.

        Tensor-parallel ranks add up their heads' probabilities. All then compute the same loss, and count a share.
        """
        assert context.padding is not None and context.whole is not None
        by_rank = self.sequence_parallel.stack(probabilities)
        counted = ~context.padding[0].flatten()[rows] / (len(by_rank) * context.whole.ids.shape[1])
        targets = sparse_attention.selected_targets(chosen, by_rank.sum(0), max(index.queries.shape[1:]))
        own = index.queries[rows], index.keys, index.head_weights[rows]
        return sparse_attention.indexer_kl(self.precision.kernels, *own, targets, counted)

    def new_state(self, storage: Storage) -> dict[nn.Module, CachedPast]:
        """Beside FP8 channels, the rotary ones stay BF16. The window is never quantised."""
        size, rope_dim = self.head_dim, self.rope_dim
        state: dict[nn.Module, CachedPast] = {
            self: CachedPast(RecentInputs(storage, self.window - 1, size, self.precision.dtype))
        }
        if self.compressor is not None:
            formats = {"fp8": size - rope_dim, "bf16": rope_dim} if storage.format == "fp8" else {storage.format: size}
            state[self.compressor] = self.compressor.new_memory(storage, formats)
        if (indexer := self.indexer) is not None:
            formats = {indexer.cache_format(storage): indexer.head_dim}
            state[indexer.compressor] = indexer.compressor.new_memory(storage, formats)
        return state


def cases(kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]) -> Iterator[Case]:
    """For the self-check. `sizes` are the rotary channels, and then those of sparse attention's cases."""
    rope_dim, heads, head_dim = sizes[:3]
    yield from head_rotation_cases(kernels, device, tokens, (heads, head_dim, rope_dim))
    yield from sparse_attention.cases(kernels, device, tokens, sizes[1:])


def _window_rows(positions: Tensor, window: int) -> Tensor:
    """[T, window]: the rows of each token's window among [runs · (window − 1 + C)], or -1 before its document."""
    runs, length = positions.shape
    rows = torch.arange(runs * (window - 1 + length), dtype=torch.int32, device=positions.device)
    distances = torch.arange(window - 1, -1, -1, device=positions.device)
    return rows.view(runs, -1).unfold(1, window, 1).where(distances <= positions[..., None], -1).flatten(0, 1)


def _all_rows(visible: KeyRanges, queries: slice, longest: int) -> Tensor:
    """[queries, longest]: every row in each query's range, and then -1."""
    rows = visible.first[queries, None].int() + torch.arange(longest, dtype=torch.int32, device=visible.first.device)
    return rows.where(rows < visible.stop[queries, None], -1)
