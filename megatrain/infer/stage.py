"""One pipeline stage of generation: some of the model's units, with their KV cache.

It runs passes of the trunk and of the MTP depths. Prefill and decode passes differ only in the lengths of their
segments, from which `addressing.py` derives what the layers need.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.infer.addressing import Addressing, Segment, padded_width, table_of
from megatrain.infer.replay import PassShape, Replayer
from megatrain.kernels.matmul import compute_dtype
from megatrain.model import Model
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage
from megatrain.model.model import StageOutput


class InferenceStage:
    """Runs the units in `span` on sequences of up to `longest` tokens, with a KV cache of `storage`'s size."""

    def __init__(self, model: Model, span: range, storage: Storage, longest: int) -> None:
        self.model = model
        self.span = span
        self.storage = storage
        self.device = storage.device
        storage.longest = longest
        self.states: dict[nn.Module, Any] = {layer: layer.new_state(storage) for layer in model.block_layers()}
        # The MTP modules read the trunk's output only when they draft, which may be much later. So the stage that ends
        # the trunk caches it, in the same rows as the KV cache. On other stages this has no columns.
        self.keeps_trunk_outputs = model.config.num_nextn_predict_layers > 0 and model.holds_head
        width = model.spec.mtp_width if self.keeps_trunk_outputs else 0
        self.trunk_outputs = storage.zeros(storage.rows, width, dtype=model.precision.dtype)
        self.addressing = Addressing(model.config, storage, self.states, compute_dtype(self.trunk_outputs))
        self.slots = storage.slots
        """How many sequences it can hold."""
        self.replayer: Replayer | None = None
        self.busy_seconds = 0.0

    def replay_with(self, kind: type[Replayer]) -> None:
        """From now on decode passes are recorded and replayed, for which the last slot is set aside."""
        self.slots -= 1
        angles = self.addressing.rotations
        self.replayer = kind(self._compute_table, self.model, self.storage, [angles.cos, angles.sin])

    def widest_replay(self, depth: int) -> int:
        """The most tokens for each sequence that a decode pass brings to the trunk, or if it drafts to an MTP depth."""
        return 2 * self.storage.drafts if depth else self.storage.drafts + 1

    def warm_ups(self) -> int:
        """A count that grows when a pass compiles a kernel, or is not yet replayed as later ones will be."""
        return self.model.precision.kernels.compilations() + (self.replayer.unrecorded.total() if self.replayer else 0)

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
        return self._run(0, segments, None, hidden)[0]

    def run_depth(
        self, depth: int, segments: list[Segment], future_ids: list[list[int]], hidden: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Runs a pass through one MTP depth. Returns its input to the head [B·S, d], and the next depth's `hidden`.

        The first depth is given None, and reads the trunk's cached output.
        """
        return self._run(depth, segments, future_ids, hidden)

    def _run(
        self, depth: int, segments: list[Segment], future_ids: list[list[int]] | None, hidden: Tensor | None
    ) -> tuple[Tensor, ...]:
        width = padded_width(segments)
        lines, keys = table_of(segments, width, future_ids), max([segment.end for segment in segments])
        if self.replayer and width <= self.widest_replay(depth):
            outputs = self.replayer.run(PassShape(depth, width, len(lines), keys), lines, hidden)
            if outputs is not None:
                return outputs
        table = torch.tensor(lines, device=self.device)
        if len(lines) == 1:
            return self._compute(depth, table, self.addressing.from_line(table, width, lines[0]), hidden)
        return self._compute_table(depth, width, table, self.addressing.all_positions[:keys], hidden)

    def _compute_table(
        self, depth: int, width: int, table: Tensor, columns: Tensor, hidden: Tensor | None
    ) -> tuple[Tensor, ...]:
        return self._compute(depth, table, self.addressing.from_table(table, width, columns), hidden)

    def _compute(self, depth: int, table: Tensor, context: Context, hidden: Tensor | None) -> tuple[Tensor, ...]:
        assert context.window is not None
        if depth == 0:
            out = self.model.run(context, self.span, hidden)
            if self.keeps_trunk_outputs:
                self.trunk_outputs[context.window.write] = out.hidden
            return (out.head_inputs.get(0, out.hidden),)
        out = StageOutput(self.trunk_outputs[context.window.write] if hidden is None else hidden)
        self.model.run_depth(depth, table[:, -context.shape[1] :], context, out)
        return out.head_inputs[depth], out.hidden

    def logits(self, hidden: Tensor, wanted: list[int], vocab: int) -> Tensor:
        """Returns the logits [len(wanted), vocab] of the wanted rows of `hidden`, whose numbers must ascend.

        `vocab` is the tokenizer's size. The head may have more rows, for ids that stand for no text.
        """
        if len(wanted) < hidden.shape[0]:
            # One row is a view, and needs no index on the device.
            hidden = hidden[wanted[0], None] if len(wanted) == 1 else hidden[torch.tensor(wanted, device=self.device)]
        return self.model.head(hidden)[:, :vocab]
