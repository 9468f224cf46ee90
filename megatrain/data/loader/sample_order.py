"""Which sample comes at which index, by integer arithmetic alone.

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

RAREST = 10**6
Weights = Mapping[str, int]  # positive, by source; their order settles ties in the schedule


@lru_cache(maxsize=4096)
def _round_keys(key: tuple[int, ...]) -> tuple[int, ...]:
    return struct.unpack("<6Q", hashlib.sha384(repr(key).encode()).digest())


def permute(index: int, size: int, key: tuple[int, ...]) -> int:
    """A keyed shuffle of range(size): a Feistel network on a square, repeated until it lands inside the range."""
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
    if min(share for share in shares if share) * RAREST < 1:
        raise UserError(f"a source in data.path has less than 1/{RAREST:,} of the weight; give it more, or 0")
    scale = math.lcm(*(share.denominator for share in shares))
    return tuple(int(share * scale) for share in shares)


def _longest_wait(weights: tuple[int, ...]) -> int:
    return sum(weights) // min(weight for weight in weights if weight) + 2


@lru_cache(maxsize=4)
def _schedule(weights: tuple[int, ...], start: int, stop: int) -> tuple[list[int], "array[int]", "array[int]"]:
    """Each source's count before `start`, then the source and its count at each slot up to `stop`.

    Sample j of a source with share w may take a slot from floor(j/w) on, and is due by ceil((j+1)/w). Taking the
    earliest due keeps every count within one of its share. Whatever waits at some slot is served within the longest
    wait, so the schedule forgets its past, and can be entered that far before `start` from any consistent counts.
    """
    total, entry = sum(weights), max(0, start - _longest_wait(weights))
    counts = [entry * weight // total for weight in weights]
    for source in [s for s, weight in enumerate(weights) if entry * weight % total][: entry - sum(counts)]:
        counts[source] += 1
    early = [(counts[source] * total // weight, source) for source, weight in enumerate(weights) if weight]
    heapq.heapify(early)
    ready: list[tuple[int, int]] = []
    before, sources, numbers = counts, array("i"), array("q")
    for slot in range(entry, stop):
        if slot == start:
            before = counts.copy()
        while early and early[0][0] <= slot:
            source = heapq.heappop(early)[1]
            heapq.heappush(ready, (-(-(counts[source] + 1) * total // weights[source]), source))
        source = heapq.heappop(ready)[1]
        sources.append(source)
        numbers.append(counts[source])
        counts[source] += 1
        heapq.heappush(early, (counts[source] * total // weights[source], source))
    return before, sources[start - entry :], numbers[start - entry :]


class Mixture:
    """Interleaves sources by whole weights, each set of which holds from a given sample on."""

    def __init__(self, phases: Mapping[int, Weights], read_before: Mapping[str, int] | None = None) -> None:
        """Each source goes on after the samples that `read_before` counts for it."""
        self._starts = sorted(phases)
        self._sources = [tuple(phases[start]) for start in self._starts]
        self._weights = [tuple(phases[start].values()) for start in self._starts]
        self._blocks = [max(1024, _longest_wait(weights)) for weights in self._weights]
        self._earlier = [dict(read_before or {})]
        for phase, start in enumerate(self._starts[1:]):
            self._earlier.append(self._counts(phase, start))

    def counts(self, samples: int) -> dict[str, int]:
        """How many samples each source has given, once the mixture has given `samples`."""
        return self._counts(bisect_right(self._starts, samples) - 1, samples)

    def _counts(self, phase: int, samples: int) -> dict[str, int]:
        slot, counts = samples - self._starts[phase], dict(self._earlier[phase])
        for source, count in zip(self._sources[phase], _schedule(self._weights[phase], slot, slot + 1)[0], strict=True):
            counts[source] = counts.get(source, 0) + count
        return counts

    def locate(self, index: int) -> tuple[str, int]:
        """The source of a sample, and how many that source gave before it."""
        phase = bisect_right(self._starts, index) - 1
        position, number = 0, index - self._starts[phase]
        if len(self._sources[phase]) > 1:
            size = self._blocks[phase]
            block, slot = divmod(number, size)
            _, positions, numbers = _schedule(self._weights[phase], block * size, (block + 1) * size)
            position, number = positions[slot], numbers[slot]
        source = self._sources[phase][position]
        return source, self._earlier[phase].get(source, 0) + number
