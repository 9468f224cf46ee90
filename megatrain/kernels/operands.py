"""What the operations pass to each other: tiled matrices, and the layout of tokens sorted by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.torch_private import is_traced
from megatrain.spec.sizes import TILE

FP8 = torch.float8_e4m3fn
ROWS, COLUMNS, WEIGHTS = (1, TILE), (TILE, 1), (TILE, TILE)  # what one scale covers


def tiles_in(size: int) -> int:
    return (size + TILE - 1) // TILE


class QuantizedTensor(NamedTuple):
    """A matrix [M, K], or experts' weights [E, N, K], as a product takes it.

    FP8 `data` holds codes, and value = code * scale. Any other dtype holds the values themselves. `scale` is
    [M, K/128] for row tiles, [M/128, K] for column tiles and [E, N/128, K/128] for weights; strides are the back end's.
    Weights for a forward product may also be what `pack_mxfp4` gives: int8 `data` and E8M0 `scale`.
    """

    data: Tensor
    scale: Tensor | None = None


class Operand(NamedTuple):
    """One matrix tiled for a sum along its rows' length, and for a sum down its columns. Either may be left out."""

    rows: QuantizedTensor | None
    columns: QuantizedTensor | None


class Groups(NamedTuple):
    """Where each (token, choice) slot lies in a buffer of rows sorted by expert. All of it stays on the device.

    Padding rows hold zeros. Rows from `starts[-1]` on are spare: a back end need not write them, and never reads them.
    """

    starts: Tensor  # [E + 1], each expert's first row
    counts: Tensor  # [E], its real rows
    slot_of_row: Tensor  # [rows], token * K + choice, or -1 for padding
    row_of_slot: Tensor  # [T, K], or -1 for a slot with no expert here
    expert_of_tile: Tensor  # [rows / 128], or E for a spare tile


def sort_by_expert(ids: Tensor, experts: int, assignments: int, align: int) -> Groups:
    """Pads each expert's rows to a multiple of `align`. At most `assignments` of `ids` [T, K] are not -1."""
    device = ids.device
    ordered, slots = ids.flatten().int().sort(stable=True)
    firsts = torch.searchsorted(ordered, torch.arange(experts + 1, dtype=torch.int32, device=device))
    counts = firsts.diff()
    ends = ((counts + (align - 1)) // align * align).cumsum(0)  # not starts[1:]: older Inductors cannot search a slice
    starts = torch.nn.functional.pad(ends, (1, 0))
    if ids.is_cpu and not is_traced(ids):
        size = int(starts[-1])  # only a CPU can look without waiting
    else:
        size = (assignments + min(experts, assignments) * (align - 1)) // align * align
    rows = torch.where(ordered < 0, -1, torch.arange(len(slots), device=device) + (starts - firsts)[ordered])
    slot_of_row = torch.full((size + 1,), -1, device=device).scatter_(0, rows + 1, slots)[1:]
    row_of_slot = torch.empty_like(rows).scatter_(0, slots, rows).view(ids.shape)
    expert_of_tile = torch.searchsorted(ends, torch.arange(0, size, TILE, device=device), right=True)
    return Groups(starts, counts, slot_of_row, row_of_slot, expert_of_tile)
