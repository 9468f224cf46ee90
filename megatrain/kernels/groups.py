"""Sorts tokens by expert, so that a grouped GEMM finds each expert's rows side by side.

Each of T tokens chooses K experts. A *slot* is one such choice, numbered token * K + choice. A *row* is a slot's place
in the buffer that is sorted by expert. The sort is stable, so an expert's rows are in the order of their tokens.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.torch_private import is_traced
from megatrain.spec.sizes import TILE


class Groups(NamedTuple):
    """Where each slot lies among the sorted rows. All of it stays on the device, so the host never waits for it.

    Each expert's rows are followed by padding, which holds zeros. Rows from `starts[-1]` on are spare: a back end need
    not write them, and never reads them.
    """

    starts: Tensor  # [E + 1], each expert's first row
    counts: Tensor  # [E], its real rows
    slot_of_row: Tensor  # [rows], or -1 for padding
    row_of_slot: Tensor  # [T, K], or -1 for a slot whose expert is on another rank
    expert_of_tile: Tensor  # [rows / 128], or E for a spare tile


class HostGroups(NamedTuple):
    """The same order without padding, and with the groups' sizes on the host. It takes far fewer torch calls.

    It serves the torch back end's forward pass over a few tokens, where a call costs more than its arithmetic.
    """

    experts: list[int]  # those that have rows, in the order of the rows
    counts: list[int]  # the rows of each
    top_k: int
    slot_of_row: Tensor | None  # [T * K]; None for a single token, whose slots need no sort


def sort_by_expert(expert_ids: Tensor, experts: int, assignments: int, align: int) -> Groups:
    """Pads each expert's rows to a multiple of `align`. At most `assignments` of `expert_ids` [T, K] are not -1."""
    device = expert_ids.device
    sorted_ids, slots = expert_ids.flatten().int().sort(stable=True)
    unpadded_starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, dtype=torch.int32, device=device))
    counts = unpadded_starts.diff()
    ends = ((counts + (align - 1)) // align * align).cumsum(0)  # not starts[1:]: older Inductors cannot search a slice
    starts = torch.nn.functional.pad(ends, (1, 0))
    if expert_ids.is_cpu and not is_traced(expert_ids):
        size = int(starts[-1])  # only a CPU can look without waiting
    else:
        size = most_rows(experts, assignments, align)
    padded_places = torch.arange(len(slots), device=device) + (starts - unpadded_starts)[sorted_ids]
    rows = torch.where(sorted_ids < 0, -1, padded_places)
    # Slots that have no row all land on one extra element in front, which is cut off.
    slot_of_row = torch.full((size + 1,), -1, device=device).scatter_(0, rows + 1, slots)[1:]
    row_of_slot = torch.empty_like(rows).scatter_(0, slots, rows).view(expert_ids.shape)
    expert_of_tile = torch.searchsorted(ends, torch.arange(0, size, TILE, device=device), right=True)
    return Groups(starts, counts, slot_of_row, row_of_slot, expert_of_tile)


def most_rows(experts: int, assignments: int, align: int) -> int:
    """The most rows, with padding, that any routing can need."""
    return (assignments + min(experts, assignments) * (align - 1)) // align * align


def sort_on_host(expert_ids: Tensor) -> HostGroups | None:
    """For `expert_ids` [T, K] with T ≥ 1. None if any is -1."""
    tokens, top_k = expert_ids.shape
    if tokens == 1:
        groups = HostGroups(expert_ids.tolist()[0], [1] * top_k, top_k, None)
    else:
        sorted_ids, slot_of_row = expert_ids.flatten().sort(stable=True)
        counts = Counter(sorted_ids.tolist())
        groups = HostGroups(list(counts), list(counts.values()), top_k, slot_of_row)
    return None if -1 in groups.experts else groups


def rows_by_expert(groups: Groups | HostGroups) -> Iterator[tuple[int, slice]]:
    """Each expert that has real rows, with those rows. For `Groups` on a GPU this is a host sync."""
    if isinstance(groups, Groups):
        yield from ((expert, rows) for expert, rows in spans(groups.starts, groups.counts) if rows.stop > rows.start)
        return
    start = 0
    for expert, count in zip(groups.experts, groups.counts, strict=True):
        yield expert, slice(start, start + count)
        start += count


def spans(starts: Tensor, counts: Tensor) -> Iterator[tuple[int, slice]]:
    """Every expert with its real rows, which may be none, from the two tensors of `Groups`."""
    for expert, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=False)):
        yield expert, slice(start, start + count)
