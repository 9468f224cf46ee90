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


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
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

    def __init__(self, weights: Mapping[int, tuple[int, ...]]) -> None:
        self.starts: list[int] = []
        self.weights: list[tuple[int, ...]] = []
        self._earlier: list[list[int]] = []
        for start, ratio in sorted(weights.items()):
            if ratio not in self.weights[-1:]:
                self._earlier.append(self.counts(start) if start else [0] * len(ratio))
                self.starts.append(start)
                self.weights.append(ratio)
        self._blocks = [max(1024, _longest_wait(ratio)) for ratio in self.weights]

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` come from each source."""
        phase = bisect_right(self.starts, samples) - 1
        slot = samples - self.starts[phase]
        within = _schedule(self.weights[phase], slot, slot + 1)[0]
        return [a + b for a, b in zip(self._earlier[phase], within, strict=True)]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many that source gave before it."""
        if len(self.weights[0]) == 1:
            return 0, index
        phase = bisect_right(self.starts, index) - 1
        size = self._blocks[phase]
        block, slot = divmod(index - self.starts[phase], size)
        _, sources, numbers = _schedule(self.weights[phase], block * size, (block + 1) * size)
        return sources[slot], self._earlier[phase][sources[slot]] + numbers[slot]
