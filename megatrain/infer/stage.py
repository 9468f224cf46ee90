"""One pipeline stage of generation: some of the model's units, with their KV cache.

A forward pass takes a segment of new tokens from each of B sequences, padded on the right to S. The stage works out
which rows of the KV cache those tokens write and read, and gives that to the layers as the `Window` of their `Context`.
Prefill and decode passes differ only in the lengths of their segments.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.kernels.matmul import compute_dtype
from megatrain.kernels.rotation import Rotation
from megatrain.model import Model
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage, Window
from megatrain.model.rope import rotation


class Segment(NamedTuple):
    """The consecutive tokens that one sequence brings to a forward pass, and its place in the KV cache."""

    slot: int
    start: int
    """The sequence's first row of the KV cache."""
    position: int
    """The position of the first of `ids`. All tokens before it are cached."""
    ids: list[int]

    @property
    def end(self) -> int:
        """The position after the last of `ids`."""
        return self.position + len(self.ids)


def padded_width(segments: list[Segment]) -> int:
    """Returns S, the length that all segments of a pass are padded to."""
    return max(len(segment.ids) for segment in segments)


class _Addresses(NamedTuple):
    """Where a pass's tokens lie. `Window` describes `positions`, `write` and `read`."""

    positions: Tensor
    flat_positions: Tensor | slice  # [B·S]
    write: Tensor | slice
    read: Tensor | slice


class InferenceStage:
    """Runs the units in `span` on sequences of up to `longest` tokens, with a KV cache of `storage`'s size."""

    def __init__(self, model: Model, span: range, storage: Storage, longest: int) -> None:
        self.model = model
        self.span = span
        self.storage = storage
        self.device = storage.device
        self.spare_row = storage.rows - 1  # belongs to no sequence; padding writes to it
        self.states: dict[nn.Module, Any] = {layer: layer.new_state(storage) for layer in model.block_layers()}
        # The MTP modules read the trunk's output only when they draft, which may be much later. So the stage that ends
        # the trunk caches it, in the same rows as the KV cache. On other stages this has no columns.
        self.keeps_trunk_outputs = model.config.num_nextn_predict_layers > 0 and hasattr(model, "norm")
        width = model.config.hidden_size if self.keeps_trunk_outputs else 0
        self.trunk_outputs = storage.zeros(storage.rows, width, dtype=model.precision.dtype)
        self.all_positions = torch.arange(longest, device=self.device)
        self.rotations = rotation(model.config, self.all_positions)
        self.busy_seconds = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        """Adds the time inside to `busy_seconds`. On a GPU, it waits for the device before and after."""
        start = self._now()
        yield
        self.busy_seconds += self._now() - start

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def run(self, segments: list[Segment], hidden: Tensor | None) -> Tensor:
        """Runs a pass through this stage's units, and returns their output [B·S, d].

        `hidden` is the output of the stage before, or None on the first stage, which embeds the ids.
        """
        context = self.context(segments)
        hidden = self.model.run(context, self.span, hidden).hidden
        if self.keeps_trunk_outputs:
            assert context.window is not None
            self.trunk_outputs[context.window.write] = hidden
        return hidden

    def logits(self, hidden: Tensor, wanted: list[int], vocab: int) -> Tensor:
        """Returns the logits [len(wanted), vocab] of the wanted rows of `hidden`, whose numbers must ascend.

        `vocab` is the tokenizer's size. The head may have more rows, for ids that stand for no text.
        """
        if len(wanted) < len(hidden):
            # One row is a view, and needs no index on the device.
            hidden = hidden[wanted[0], None] if len(wanted) == 1 else hidden[torch.tensor(wanted, device=self.device)]
        return self.model.head(hidden)[:, :vocab]

    def padded_ids(self, ids: list[list[int]]) -> Tensor:
        """Returns each sequence's ids as a tensor [B, S] on the device, padded on the right."""
        width = max(map(len, ids))
        return torch.tensor([some + [0] * (width - len(some)) for some in ids], device=self.device)

    def context(self, segments: list[Segment]) -> Context:
        """Returns what the layers need for a pass: its ids, their rotary angles, and their window on the KV cache."""
        keys = max(segment.end for segment in segments)  # L: the longest sequence, with its new tokens
        at = self._address_one(segments[0]) if len(segments) == 1 else self._address_batch(segments, keys)
        is_one_token = at.positions.numel() == 1  # which attends to all the keys that it reads
        mask = None if is_one_token else self._causal_mask(at.positions, keys)
        slots = [segment.slot for segment in segments]
        counts = [len(segment.ids) for segment in segments]
        window = Window(self.states, slots, counts, at.positions, at.write, at.read, mask)
        table = self.rotations
        rotate = Rotation(table.cos[at.flat_positions], table.sin[at.flat_positions], table.interleaved)
        return Context(self.padded_ids([segment.ids for segment in segments]), rotate, window=window)

    def _address_one(self, segment: Segment) -> _Addresses:
        """A single sequence is addressed by slices, which give views where a batch needs copies."""
        new = slice(segment.position, segment.end)
        write = slice(segment.start + segment.position, segment.start + segment.end)
        read = slice(segment.start, segment.start + segment.end)
        return _Addresses(self.all_positions[None, new], new, write, read)

    def _address_batch(self, segments: list[Segment], keys: int) -> _Addresses:
        """Padding takes its sequence's last position, and reads that row again, but writes to the spare row."""
        table = torch.tensor([(segment.start, segment.position, segment.end - 1) for segment in segments])
        starts, firsts, lasts = table.to(self.device).split(1, 1)  # each [B, 1], in one copy to the device
        unclamped = firsts + self.all_positions[: padded_width(segments)]
        positions = unclamped.minimum(lasts)
        write = (starts + positions).where(unclamped <= lasts, self.spare_row)
        read = starts + self.all_positions[:keys].minimum(lasts)
        return _Addresses(positions, positions.flatten(), write.flatten(), read.flatten())

    def _causal_mask(self, positions: Tensor, keys: int) -> Tensor:
        """Returns [B, 1, S·heads, L], with −inf for the keys after a query's position.

        All heads attend to the same cached latents, so attention takes them as further queries of one head.
        """
        query_positions = positions.repeat_interleave(self.model.config.num_attention_heads, 1)[:, None, :, None]
        is_later = self.all_positions[:keys] > query_positions
        return torch.where(is_later, -torch.inf, 0.0).to(compute_dtype(self.trunk_outputs))
