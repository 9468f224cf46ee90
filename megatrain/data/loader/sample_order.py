"""Decides which sample comes at each index of a run, by integer arithmetic alone.

`Mixture` interleaves the sources so that each stays within one sample of its share, and `permute` shuffles an epoch of
one source. Both answer for any index without going through those before it.

A run must resume in every later release, so any change to these results is a change of format.
"""

import hashlib
import heapq
import math
import struct
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache

from megatrain.errors import UserError

MAX_WEIGHT_RATIO = 10**6  # of all sources together to the smallest one
Weights = Mapping[str, int]  # positive, by source; their order settles ties in the schedule


@lru_cache(maxsize=4096)
def _round_keys(key: tuple[int, ...]) -> tuple[int, ...]:
    return struct.unpack("<6Q", hashlib.sha384(repr(key).encode()).digest())


def permute(index: int, size: int, key: tuple[int, ...]) -> int:
    """Where a shuffle of range(size), chosen by `key`, sends `index`.

    The shuffle is a Feistel network on the smallest square that holds the range. It is applied again until the result
    lies inside the range, which is known as cycle walking.
    """
    side, keys = math.isqrt(size - 1) + 1, _round_keys(key)
    while True:
        left, right = divmod(index, side)
        for round_key in keys:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
            left, right = right, (left + ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 64)) % side
        if (index := left * side + right) < size:
            return index


def integer_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """The smallest integers in the ratio of the weights as typed: 0.7 and 0.3 give 7 and 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    if min(share for share in shares if share) * MAX_WEIGHT_RATIO < 1:
        raise UserError(f"a source in data.path has less than 1/{MAX_WEIGHT_RATIO:,} of the weight; give it more, or 0")
    scale = math.lcm(*(share.denominator for share in shares))
    return tuple(int(share * scale) for share in shares)


def _longest_wait(weights: tuple[int, ...]) -> int:
    """A bound on how many slots a sample can wait in `_schedule` once it is allowed."""
    return sum(weights) // min(weight for weight in weights if weight) + 2


@lru_cache(maxsize=4)
def _schedule(weights: tuple[int, ...], start: int, stop: int) -> tuple[list[int], "array[int]", "array[int]"]:
    """Assigns the slots from `start` up to `stop` to sources, earliest deadline first.

    Returns each source's count of samples before `start`, each slot's source, and that source's count before the slot.

    Sample j of a source with share w may take a slot from floor(j/w) on, and is due by ceil((j+1)/w). Taking the
    earliest due keeps every count within one of its share. Whatever waits at some slot is served within the longest
    wait, so the schedule forgets its past, and can be entered that far before `start` from any consistent counts.
    """
    total = sum(weights)
    entry = max(0, start - _longest_wait(weights))
    # Round each source's count at the entry down, and then some of them up, so that they add up to the entry.
    counts = [entry * weight // total for weight in weights]
    for source in [s for s, weight in enumerate(weights) if entry * weight % total][: entry - sum(counts)]:
        counts[source] += 1
    # Each source's next sample is in one of two heaps: by the slot from which it is allowed, or by its deadline.
    not_yet_allowed = [(counts[source] * total // weight, source) for source, weight in enumerate(weights) if weight]
    heapq.heapify(not_yet_allowed)
    ready: list[tuple[int, int]] = []
    before = counts
    sources, numbers = array("i"), array("q")
    for slot in range(entry, stop):
        if slot == start:
            before = counts.copy()
        while not_yet_allowed and not_yet_allowed[0][0] <= slot:
            source = heapq.heappop(not_yet_allowed)[1]
            deadline = -(-(counts[source] + 1) * total // weights[source])  # rounded up
            heapq.heappush(ready, (deadline, source))
        source = heapq.heappop(ready)[1]
        sources.append(source)
        numbers.append(counts[source])
        counts[source] += 1
        heapq.heappush(not_yet_allowed, (counts[source] * total // weights[source], source))
    return before, sources[start - entry :], numbers[start - entry :]


class Mixture:
    """Interleaves sources by integer weights.

    `phases` maps a sample's index to the weights that hold from it on. Each source goes on after the samples that
    `read_before` counts for it.
    """

    def __init__(self, phases: Mapping[int, Weights], read_before: Mapping[str, int] | None = None) -> None:
        self._starts = sorted(phases)
        self._sources = [tuple(phases[start]) for start in self._starts]
        self._weights = [tuple(phases[start].values()) for start in self._starts]
        # The schedule is worked out, and cached, in blocks of slots.
        self._block_sizes = [max(1024, _longest_wait(weights)) for weights in self._weights]
        self._counts_at_start = [dict(read_before or {})]
        for phase, start in enumerate(self._starts[1:]):
            self._counts_at_start.append(self._counts(phase, start))

    def counts(self, samples: int) -> dict[str, int]:
        """How many samples each source has given, once the mixture has given `samples`."""
        return self._counts(bisect_right(self._starts, samples) - 1, samples)

    def _counts(self, phase: int, samples: int) -> dict[str, int]:
        slot = samples - self._starts[phase]
        counts = dict(self._counts_at_start[phase])
        for source, count in zip(self._sources[phase], _schedule(self._weights[phase], slot, slot + 1)[0], strict=True):
            counts[source] = counts.get(source, 0) + count
        return counts

    def locate(self, index: int) -> tuple[str, int]:
        """The source of a sample, and how many that source gave before it."""
        phase = bisect_right(self._starts, index) - 1
        position = 0  # of the source, among those of this phase
        number = index - self._starts[phase]
        if len(self._sources[phase]) > 1:
            size = self._block_sizes[phase]
            block, slot = divmod(number, size)
            _, positions, numbers = _schedule(self._weights[phase], block * size, (block + 1) * size)
            position, number = positions[slot], numbers[slot]
        source = self._sources[phase][position]
        return source, self._counts_at_start[phase].get(source, 0) + number
