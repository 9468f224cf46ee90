"""One source of tokens: its shards, its split into training and validation, and the samples of each."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from megatrain.data.shards.megatron import TokenShard, mapped

Span = tuple[int, int]


class TokenStream:
    """Spans of a source's tokens, joined end to end."""

    def __init__(self, shards: Sequence[TokenShard], spans: Sequence[Span]) -> None:
        starts = [0, *accumulate(shard.tokens for shard in shards)]
        self._runs: list[tuple[TokenShard, int, int]] = []
        for start, stop in spans:
            while start < stop:
                number = bisect_right(starts, start) - 1
                end = min(stop, starts[number + 1])
                self._runs.append((shards[number], start - starts[number], end - starts[number]))
                start = end
        self._starts = [0, *accumulate(stop - start for _, start, stop in self._runs)]
        self.tokens = self._starts[-1]

    def place(self, position: int) -> tuple[TokenShard, int]:
        number = bisect_right(self._starts, position) - 1
        shard, start, _ = self._runs[number]
        return shard, start + position - self._starts[number]

    def read(self, position: int, out: np.ndarray) -> None:
        number = bisect_right(self._starts, position) - 1
        shard, start, stop = self._runs[number]
        start += position - self._starts[number]
        while start + len(out) > stop:
            out[: stop - start] = mapped(shard)[start:stop]
            out, number = out[stop - start :], number + 1
            shard, start, stop = self._runs[number]
        out[:] = mapped(shard)[start : start + len(out)]


class DocumentFinder:
    """Finds documents by their place in the stream."""

    def __init__(self, shards: Sequence[TokenShard]) -> None:
        self._shards = shards
        self._starts = [0, *accumulate(shard.tokens for shard in shards)]
        self.tokens = self._starts[-1]

    def boundary(self, position: int) -> int:
        if position >= self.tokens:
            return self.tokens
        number = bisect_right(self._starts, position) - 1
        return self._starts[number] + self._shards[number].boundary(position - self._starts[number])

    def spread(self, width: int) -> list[Span]:
        """64 runs of whole documents of at least this width, where any first few are spread evenly."""
        points = (int(f"{i:06b}"[::-1], 2) * self.tokens // 64 + self.tokens // 128 for i in range(64))
        starts = dict.fromkeys(self.boundary(point) for point in points)
        return [(start, self.boundary(start + width)) for start in starts if start < self.tokens]
