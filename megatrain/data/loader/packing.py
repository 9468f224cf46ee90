"""Packs whole conversations into samples, and holds some of them out for validation.

Packing is best-fit decreasing: the longest conversation comes first, and each goes into the fullest sample that still
has room for it. It needs only their lengths, so every rank works it out for itself. Like the order of samples, the
result is part of the format.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from megatrain.data.loader.sample_order import permute
from megatrain.data.loader.samples import Sample
from megatrain.data.loader.token_source import TokenSource
from megatrain.data.shards.conversations import CONTINUES, TARGET, ChatShard
from megatrain.errors import UserError


def best_fit(lengths: Sequence[int], capacity: int) -> list[int]:
    """Puts each length in turn into the fullest bin that has room, or else into a new one. Returns each one's bin."""
    rooms: list[int] = []  # the sizes of the free room in the bins, ascending and each once
    bins_with: dict[int, list[int]] = defaultdict(list)
    chosen, bins = [], 0
    for length in lengths:
        if (place := bisect_left(rooms, length)) == len(rooms):
            room, number = capacity, bins
            bins += 1
        else:
            room = rooms[place]
            number = bins_with[room].pop()
            if not bins_with[room]:
                del rooms[place]
        if not bins_with[room - length]:
            insort(rooms, room - length)
        bins_with[room - length].append(number)
        chosen.append(number)
    return chosen


class Conversations:
    """All conversations of a source, numbered across its shards, for samples of `seq_len + 1` tokens.

    `fits` says which are short enough. A few longer ones are left out with a line in `notes`, and many are refused.
    """

    def __init__(self, source: TokenSource, seq_len: int) -> None:
        assert source.chat
        self.capacity = seq_len + 1
        self._shards = [shard for shard in source.shards if isinstance(shard, ChatShard)]
        self.lengths = np.concatenate([shard.lengths() for shard in self._shards])
        self._starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        self._shard_starts = np.cumsum([0, *(shard.tokens for shard in self._shards)])
        if self.lengths.sum() != self._shard_starts[-1] or self.lengths.min() < 2:
            raise UserError(f"an index of {source.name} is damaged; copy or prepare it again")
        self.fits = self.lengths <= self.capacity
        self.notes = []
        if too_long := np.count_nonzero(~self.fits):
            tokens, place = source.chat.longest
            problem = f"{too_long:,} of the {len(self.fits):,} conversations do not fit into data.seq_len={seq_len}"
            longest = f"the longest has {tokens:,} tokens, and is {place}"
            if 2 * too_long > len(self.fits):
                raise UserError(f"{source.name}: {problem}; {longest}. Raise data.seq_len, or --seq-len for `eval`")
            self.notes.append(f"warning: {problem}, and are left out; {longest}")

    def place(self, number: int) -> tuple[ChatShard, int]:
        """The shard that holds a conversation, and the offset of its first token there."""
        shard = np.searchsorted(self._shard_starts, self._starts[number], "right") - 1
        return self._shards[shard], int(self._starts[number] - self._shard_starts[shard])

    def read(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's ids and mask."""
        shard, offset = self.place(number)
        return shard.read(offset, int(self.lengths[number]))

    def held_out(self, tokens: int) -> np.ndarray:
        """Which conversations are validation: a fixed random choice of about so many tokens.

        Those that were split from one record stay together, and at least half of the tokens stay for training.
        """
        count = len(self.lengths)
        held = np.zeros(count, bool)
        size, most = 0, self.lengths[self.fits].sum() // 2
        for first in (permute(index, count, (count,)) for index in range(count)):
            if self._continues(first):
                continue
            record = slice(first, next(n for n in range(first + 1, count + 1) if not self._continues(n)))
            if size + (more := self.lengths[record][self.fits[record]].sum()) <= most:
                held[record] = True
                size += more
            if size >= min(tokens, most):
                break
        return held

    def _continues(self, number: int) -> bool:
        return number < len(self.lengths) and self.read(number)[1][0] == CONTINUES


class PackedConversations:
    """The `chosen` conversations that fit, packed into `samples` samples that have `tokens` tokens in all."""

    def __init__(self, conversations: Conversations, chosen: np.ndarray | bool = True) -> None:
        self._conversations = conversations
        numbers = np.flatnonzero(conversations.fits & chosen)
        numbers = numbers[np.argsort(-conversations.lengths[numbers], kind="stable")]
        lengths = conversations.lengths[numbers]
        bins = np.array(best_fit(lengths.tolist(), conversations.capacity), np.int64)
        self._numbers = numbers[np.argsort(bins, kind="stable")]
        self._edges = np.cumsum([0, *np.bincount(bins)])
        self.samples = len(self._edges) - 1
        self.tokens = int(lengths.sum())

    def place(self, sample: int) -> tuple[ChatShard, int]:
        """Where the sample's first conversation lies."""
        return self._conversations.place(self._numbers[self._edges[sample]])

    def read(self, sample: int) -> Sample:
        """The sample's conversations, end to end."""
        numbers = self._numbers[self._edges[sample] : self._edges[sample + 1]]
        ids, masks = zip(*map(self._conversations.read, numbers), strict=True)
        documents = np.repeat(np.arange(len(numbers)), self._conversations.lengths[numbers])
        return Sample(np.concatenate(ids, dtype=np.int64), documents, np.concatenate(masks) == TARGET)
