"""Decides how large generation's KV cache is, so that it fits on every pipeline stage.

The cache has rows and slots. A request takes a run of rows, one for each token that it may reach, and one slot, for the
state of any layer that keeps a fixed amount for each sequence. All stages have the same numbers of rows and of slots,
so a request has the same place on each, and the stage with the least room decides.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from megatrain.errors import UserError
from megatrain.parallel.world import World

CPU_CACHE_BYTES = 4 << 30
GPU_CACHE_SHARE = 0.6  # of the memory that is free once the weights are loaded
ROWS_MEASURED = 1024  # a layer may keep one entry for several rows


class CacheSize(NamedTuple):
    """The numbers of rows and of slots. The rows include a spare one, which padding writes to."""

    rows: int
    slots: int


class _StageBytes(NamedTuple):
    """What one stage's cache costs, and what the stage can spend on it."""

    fixed: int  # for the spare row, and whatever else does not depend on the size
    per_row: float
    per_slot: int
    free: float  # the budget, less `fixed`

    def request(self, rows: int) -> float:
        return self.per_slot + rows * self.per_row


def choose_cache_size(
    bytes_of: Callable[[CacheSize], int], rows_needed: list[int], max_running: int, gib: float | None, world: World
) -> CacheSize:
    """Returns as much as the tightest stage can afford, and no more than the requests can use. All ranks call this.

    `bytes_of` gives the bytes that a cache of some size takes on this rank, `rows_needed` has each request's rows at
    its longest, and `gib` is `--cache-gib`.
    """
    stages: list[_StageBytes] = world.gather(_measure(bytes_of, _budget(gib, world.device)))
    longest = max(rows_needed)
    if too_much := [stage.fixed + stage.request(longest) for stage in stages if stage.request(longest) > stage.free]:
        raise UserError(
            f"the longest request has {longest:,} tokens, and its cache does not fit; "
            f"try --cache-gib {max(too_much) / 2**30 * 1.06:.2g}, or fewer new tokens"  # 6% for rounding to two digits
        )
    # Where slots take memory, there are no more of them than there is room for requests of the greatest length.
    affordable_slots = [stage.free / stage.request(longest) for stage in stages if stage.per_slot]
    slots = int(min(len(rows_needed), max_running, *affordable_slots))
    affordable_rows = min((stage.free - slots * stage.per_slot) / stage.per_row for stage in stages)
    # Twice what the running requests fill always leaves a gap for the next one.
    useful_rows = min(sum(rows_needed), 2 * slots * longest)
    return CacheSize(1 + int(min(affordable_rows, useful_rows)), slots)


def _budget(gib: float | None, device: torch.device) -> float:
    if gib is not None:
        return gib * 2**30
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]
    return CPU_CACHE_BYTES


def _measure(bytes_of: Callable[[CacheSize], int], budget: float) -> _StageBytes:
    """Finds the costs from three small caches, as the bytes are linear in the rows and in the slots."""
    fixed = bytes_of(CacheSize(rows=1, slots=0))
    per_row = max(1, bytes_of(CacheSize(1 + ROWS_MEASURED, slots=0)) - fixed) / ROWS_MEASURED  # it may keep none
    per_slot = bytes_of(CacheSize(rows=1, slots=1)) - fixed
    return _StageBytes(fixed, per_row, per_slot, budget - fixed)
