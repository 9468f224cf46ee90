"""A run of the model's units with their caches, and the passes that go through it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.kernels.matmul import compute_dtype
from megatrain.model import Model
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage, Window
from megatrain.model.rope import Rotation, rotation


class Row(NamedTuple):
    """One sequence's part in a pass."""

    slot: int
    start: int  # its first row of the cache
    cached: int  # the position of the first of `ids`
    ids: list[int]


class InferenceStage:
    """For sequences of up to `longest` tokens. The last of the storage's rows is spare, and padding writes to it."""

    def __init__(self, model: Model, span: range, storage: Storage, longest: int) -> None:
        self.model, self.span, self.storage = model, span, storage
        self.spare, self.device = storage.rows - 1, storage.device
        self.states: dict[nn.Module, Any] = {layer: layer.new_state(storage) for layer in model.block_layers()}
        # The MTP chain reads the trunk's output only when it drafts, which may be much later.
        width = model.config.hidden_size if model.config.num_nextn_predict_layers and hasattr(model, "norm") else 0
        self.outputs = storage.zeros(storage.rows, width, dtype=model.precision.dtype)
        self.steps = torch.arange(longest, device=self.device)
        self.rotations = rotation(model.config, self.steps)
        self.busy = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        """Adds the time inside to `busy`."""
        start = self._now()
        yield
        self.busy += self._now() - start

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def ids(self, rows: list[Row]) -> Tensor:
        """[B, S], padded on the right."""
        width = max(len(row.ids) for row in rows)
        return torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in rows], device=self.device)

    def context(self, rows: list[Row]) -> Context:
        config, width = self.model.config, max(len(row.ids) for row in rows)
        length = max(row.cached + len(row.ids) for row in rows)
        places: Tensor | slice
        write: Tensor | slice
        read: Tensor | slice
        if len(rows) == 1:  # views, where a batch needs copies
            _, start, cached, _ = rows[0]
            places, read = slice(cached, length), slice(start, start + length)
            write = slice(start + cached, start + length)
            positions = self.steps[None, places]
        else:
            table = torch.tensor([(row.start, row.cached, row.cached + len(row.ids) - 1) for row in rows])
            starts, firsts, lasts = table.to(self.device).split(1, 1)
            unclamped = firsts + self.steps[:width]
            positions = unclamped.minimum(lasts)
            places, write = positions.flatten(), (starts + positions).where(unclamped <= lasts, self.spare).flatten()
            read = (starts + self.steps[:length].minimum(lasts)).flatten()
        mask = None
        if len(rows) > 1 or width > 1:
            ahead = self.steps[:length] > positions.repeat_interleave(config.num_attention_heads, 1)[:, None, :, None]
            mask = torch.where(ahead, -torch.inf, 0.0).to(compute_dtype(self.outputs))
        slots, counts = [row.slot for row in rows], [len(row.ids) for row in rows]
        window = Window(self.states, slots, counts, positions, write, read, mask)
        rotate = Rotation(self.rotations.cos[places], self.rotations.sin[places], self.rotations.interleaved)
        return Context(self.ids(rows), rotate, window=window)

    def run(self, rows: list[Row], hidden: Tensor | None) -> Tensor:
        """The trunk's units of this stage: [B·S, d]."""
        context = self.context(rows)
        hidden = self.model.run(context, self.span, hidden).hidden
        if self.outputs.shape[1] and context.window:
            self.outputs[context.window.write] = hidden
        return hidden

    def logits(self, hidden: Tensor, wanted: list[int], vocab: int) -> Tensor:
        """For the wanted rows of `hidden`, and only for the ids that the tokenizer has."""
        if len(wanted) < len(hidden):
            hidden = hidden[wanted[0], None] if len(wanted) == 1 else hidden[torch.tensor(wanted, device=self.device)]
        return self.model.head(hidden)[:, :vocab]
