"""One source of tokens: its shards, its split into training and validation, and the samples of each."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from megatrain.data.shards import TokenShard, mapped
from megatrain.data.tokenized import Tokenized, open_tokenized
from megatrain.errors import UserError

__all__ = ["Documents", "Split", "Stream", "Tokenized", "open_tokenized", "split"]

MAX_VALIDATION_TOKENS = 1 << 24
Span = tuple[int, int]


class Stream:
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


class Documents:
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


@dataclass(frozen=True)
class Split:
    train: Stream
    validation: Stream
    held_out: list[Span]
    whole_documents: bool


def split(source: Tokenized, seq_len: int, validation_tokens: int | None) -> Split:
    """Holds out whole documents from all over the source, or its end if every document is too large a share of it.

    Like the order of samples, this is part of the format.
    """
    documents, sample = Documents(source.shards), seq_len + 1
    total = documents.tokens
    target = max(sample, validation_tokens or min(total // 50, MAX_VALIDATION_TOKENS))
    if total < target + sample:
        raise UserError(
            f"{source.name} has {total:,} tokens and needs {target + sample:,}: {sample:,} for one sequence of "
            f"data.seq_len={seq_len} and {target:,} for validation (data.validation_tokens). Give it more text"
        )
    most = min(total - sample, max(total // 3 + total // 50, 2 * target))
    candidates = documents.spread(target // 64 + 1)
    held: list[Span] = []
    size = 0
    # A very long document is taken only if the others do not suffice, since it would be most of the validation.
    for longest, enough in ((max(target // 2, sample), target), (most, max(target // 2, sample))):
        for start, stop in candidates:
            apart = all(stop <= other or end <= start for other, end in held)
            if size < enough and apart and stop - start <= min(longest, most - size):
                held.append((start, stop))
                size += stop - start
    held = sorted(held) if size >= sample else [(total - target, total)]
    edges = [0, *(edge for span in held for edge in span), total]
    rest = list(zip(edges[::2], edges[1::2], strict=True))
    return Split(Stream(source.shards, rest), Stream(source.shards, held), held, size >= sample)
