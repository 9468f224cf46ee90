"""Works out which rows of the KV cache a pass of generation writes and reads, and gives that to the layers.

A pass takes a segment of new tokens from each of B sequences, padded on the right to S. The host describes it in one
table of integers, with a line for each sequence. All else is derived from that table on the device. So passes of one
shape run the same operations wherever their sequences lie and however long they are, and can be replayed.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.kernels.rotation import Rotation
from megatrain.model.context import Context
from megatrain.model.kv_cache import SHORT_SEQUENCE, Storage, Window
from megatrain.model.rope import rotation

SLOT, START, POSITION, COUNT, FIRST_ID = range(5)
"""The columns of a table. S ids follow, and in a pass of an MTP depth then S future ids."""
SPARE_ROW = -1
"""The cache's last row belongs to no sequence, and padding writes to it."""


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
    return max([len(segment.ids) for segment in segments])


def table_of(segments: list[Segment], width: int, future_ids: list[list[int]] | None = None) -> list[list[int]]:
    """Returns the lines of a pass's table. `future_ids` has as many for each segment as that has ids."""
    lines = [[slot, start, first, len(ids), *ids, *[0] * (width - len(ids))] for slot, start, first, ids in segments]
    if future_ids is not None:
        for line, future in zip(lines, future_ids, strict=True):
            line += future + [0] * (width - len(future))
    return lines


def _columns_of(table: Tensor, width: int) -> tuple[Tensor, ...]:
    return table.split_with_sizes([1, 1, 1, 1, width, table.shape[1] - FIRST_ID - width], 1)


class Addressing:
    """Makes each pass's `Context`, for the layers whose `states` lie in `storage`. Masks have the given dtype."""

    def __init__(
        self, config: ModelConfig, storage: Storage, states: Mapping[nn.Module, Any], dtype: torch.dtype
    ) -> None:
        self.states, self.dtype, self.is_short = states, dtype, storage.longest <= SHORT_SEQUENCE
        self.all_positions = torch.arange(storage.longest, device=storage.device)
        self.rotations = rotation(config, self.all_positions)
        # Each pass copies this, because `torch.compile` cannot trace the default factories of a new `Context`.
        self.blank = Context(self.all_positions[None], self.rotations)

    def from_table(self, table: Tensor, width: int, columns: Tensor) -> Context:
        """For any pass. `columns` counts from 0 to L, which is at least the longest sequence with its new tokens.

        Padding takes its sequence's last position, and reads that row again, but writes to the spare row. A line whose
        count is 0 is all padding, and so changes no sequence's rows.
        """
        slots, starts, firsts, counts, ids, _ = _columns_of(table, width)
        steps = torch.arange(width, device=table.device)
        lasts = firsts + (counts - 1).clamp_min(0)
        positions = (firsts + steps).minimum(lasts)
        write = (starts + positions).where(steps < counts, SPARE_ROW).flatten()
        read = (starts + columns.minimum(lasts)).flatten()
        mask, keys = self._causal_mask(positions, columns), columns.shape[0]
        window = Window(self.states, slots, starts, counts, positions, keys, write, read, mask, self.is_short)
        return self._context(ids, window, positions.flatten())

    def from_line(self, table: Tensor, width: int, line: list[int]) -> Context:
        """For an eager pass of one sequence. It is addressed by slices, which give views where a batch needs copies."""
        slots, starts, _, counts, ids, _ = _columns_of(table, width)
        start, new = line[START], slice(line[POSITION], line[POSITION] + width)
        positions = self.all_positions[None, new]
        write, read = slice(start + new.start, start + new.stop), slice(start, start + new.stop)
        mask = None if width == 1 else self._causal_mask(positions, self.all_positions[: new.stop])
        return self._context(
            ids, Window(self.states, slots, starts, counts, positions, new.stop, write, read, mask), new
        )

    def _context(self, ids: Tensor, window: Window, flat_positions: Tensor | slice) -> Context:
        angles = self.rotations
        rotate = Rotation(angles.cos[flat_positions], angles.sin[flat_positions], angles.interleaved)
        return replace(self.blank, ids=ids, rotate=rotate, window=window)

    def _causal_mask(self, positions: Tensor, columns: Tensor) -> Tensor:
        """Returns [B, 1, S, L], with −inf for the keys after a query's position."""
        return torch.where(columns > positions[:, None, :, None], -torch.inf, 0.0).to(self.dtype)
