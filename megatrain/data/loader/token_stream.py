"""Treats a source's shards as one long array of tokens: reads spans of it, and finds where its documents start.

Positions count tokens from the start of the first shard, and a span is (start, stop).
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from megatrain.data.shards.megatron import TokenShard, mapped_tokens

Span = tuple[int, int]


class TokenStream:
    """Some spans of a source's tokens, joined end to end into a stream of length `tokens`."""

    def __init__(self, shards: Sequence[TokenShard], spans: Sequence[Span]) -> None:
        starts = [0, *accumulate(shard.tokens for shard in shards)]
        # The spans, cut at the shards' edges, as (shard, start, stop) with positions inside that shard.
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
        """The shard that holds this position of the stream, and the token's offset in it."""
        number = bisect_right(self._starts, position) - 1
        shard, start, _ = self._runs[number]
        return shard, start + position - self._starts[number]

    def read(self, position: int, out: np.ndarray) -> None:
        """Fills `out` with the tokens from this position of the stream on."""
        number = bisect_right(self._starts, position) - 1
        shard, start, stop = self._runs[number]
        start += position - self._starts[number]
        while start + len(out) > stop:
            out[: stop - start] = mapped_tokens(shard)[start:stop]
            out = out[stop - start :]
            number += 1
            shard, start, stop = self._runs[number]
        out[:] = mapped_tokens(shard)[start : start + len(out)]


class DocumentFinder:
    """Finds documents by position among all of a source's tokens."""

    def __init__(self, shards: Sequence[TokenShard]) -> None:
        self._shards = shards
        self._starts = [0, *accumulate(shard.tokens for shard in shards)]
        self.tokens = self._starts[-1]

    def boundary(self, position: int) -> int:
        """The position of the first document that starts at or after this one, or else the end of its shard."""
        if position >= self.tokens:
            return self.tokens
        number = bisect_right(self._starts, position) - 1
        return self._starts[number] + self._shards[number].boundary(position - self._starts[number])

    def spread(self, width: int) -> list[Span]:
        """Up to 64 spans of whole documents, each at least `width` tokens long unless the source ends first.

        They come in bit-reversed order of position, so that any first few are spread evenly over the source.
        """
        points = (int(f"{i:06b}"[::-1], 2) * self.tokens // 64 + self.tokens // 128 for i in range(64))
        starts = dict.fromkeys(self.boundary(point) for point in points)
        return [(start, self.boundary(start + width)) for start in starts if start < self.tokens]
