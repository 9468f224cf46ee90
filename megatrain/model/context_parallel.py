"""How the ranks of context parallelism share a micro-batch's sequences, in terms that need no process group.

P ranks share each sequence of S tokens. It is cut into equal chunks, and each rank gets as many as every other. A
rank's L = S / P tokens are its chunks, in the sequence's order.

Causal attention costs a token as many keys as come before it in its document, and the chunks are dealt so that this
is even. For one document, rank r has chunks r and 2P − 1 − r of 2P: an early one and a late one, the *zigzag* order.
With document masking there are more chunks, and each micro-batch deals them anew by their cost.

Every rank has the whole `Batch` and finds the same deal, so no id or position is ever exchanged. Activations cross
ranks in two ways. `gather` gives every rank all tokens; the rows before a chunk, for a convolution, come from gathering
the chunks' ends. `scan` carries a recurrent layer's state from chunk to chunk.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.spec.chunks import MASK_BLOCK


class ContextGroup:
    """The ranks that share each sequence. This class is a single rank; `parallel/context.py` has the subclass."""

    rank, size = 0, 1

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's x along a new first dimension. Backward sums the ranks' gradients in FP32."""
        return x[None]

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends x[r] to rank r. Item r of the result is what rank r sent here."""
        return x


@dataclass(frozen=True)
class ContextParallel:
    """One micro-batch's chunks on the ranks. By default there is one rank, whose one chunk is the whole sequence."""

    group: ContextGroup = field(default_factory=ContextGroup)
    deal: Tensor | None = None
    """[P, chunks]: the numbers of each rank's chunks, rising. It stays on the device, so a CUDA graph can deal anew."""
    is_zigzag: bool = True

    @classmethod
    def zigzag(cls, group: ContextGroup, device: torch.device) -> Self:
        """For sequences that are one document each."""
        early = torch.arange(group.size, device=device)
        return cls(group, torch.stack([early, 2 * group.size - 1 - early], 1))

    @classmethod
    def by_cost(cls, group: ContextGroup, documents: Tensor, chunks: int) -> Self:
        """Deals each rank so many chunks of sequences with these documents [B, S]. All B are cut alike.

        The chunks go out in rounds of P, the costliest first. In a round, the rank with the least work so far takes the
        costliest. Costs are integers and the sorts are stable, so every rank and pipeline stage gets the same result.
        """
        costs, device = _attention_costs(documents, chunks * group.size), documents.device
        costs, numbers = (x.view(chunks, -1) for x in costs.sort(descending=True, stable=True))
        work, places = costs[0], [torch.arange(group.size, device=device)]
        for round_costs in costs[1:]:
            places.append(work.argsort(stable=True).argsort())  # each rank's place, from the least work to the most
            work = work + round_costs.gather(0, places[-1])
        return cls(group, numbers.gather(1, torch.stack(places)).T.sort().values, is_zigzag=False)

    @property
    def size(self) -> int:
        """P"""
        return self.group.size

    @property
    def chunks(self) -> int:
        """How many chunks of a sequence a rank has."""
        return 1 if self.deal is None else self.deal.shape[1]

    def positions(self, length: int, device: torch.device) -> Tensor:
        """[L]: where this rank's `length` tokens lie in the whole sequence."""
        return self.own(torch.arange(length * self.size, device=device), dim=0)

    def latest_positions(self, length: int) -> list[int]:
        """For each of this rank's `length` tokens, the latest position that it can have, as far as the host knows."""
        chunk, count, rank = length // self.chunks, self.chunks * self.size, self.group.rank
        numbers = (rank, count - 1 - rank) if self.is_zigzag and self.size > 1 else range(count - self.chunks, count)
        return [position for number in numbers for position in range(number * chunk, (number + 1) * chunk)]

    def own(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of something that every rank has whole: from [B, S, ...] to [B, L, ...]."""
        if self.deal is None:
            return x
        by_chunk = x.unflatten(dim, (self.deal.numel(), -1))
        return by_chunk.index_select(dim, self.deal[self.group.rank]).flatten(dim, dim + 1)

    def gather(self, x: Tensor) -> Tensor:
        """An all-gather, from [B, L, ...] to [B, S, ...] in the sequence's order.

        The rows need not be tokens. Any number will do, if each of the rank's chunks has an equal run of them.
        """
        if self.deal is None:
            return x
        by_rank = self.group.stack(x).movedim(0, 1).unflatten(2, (self.chunks, -1)).flatten(1, 2)
        return by_rank.index_select(1, self.deal.flatten().argsort()).flatten(1, 2)

    def scan(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Applies a function of all chunks in order to x [B·chunks, H, ...], which has an item for each chunk and head.

        Each rank takes a share of the sequences' heads, which are padded to a multiple of P. The function maps
        [its heads, P·chunks, ...] to as many items, and those go back to where their chunks are.
        """
        assert self.deal is not None
        by_head = x.unflatten(0, (-1, self.chunks)).transpose(1, 2).flatten(0, 1)  # [B·H, chunks, ...]
        heads, order = len(by_head), self.deal.flatten()
        if spare := -heads % self.size:
            by_head = torch.cat([by_head, by_head.new_zeros(spare, *by_head.shape[1:])])
        received = self.group.all_to_all(by_head.unflatten(0, (self.size, -1)))  # [P, its heads, chunks, ...]
        results = function(received.transpose(0, 1).flatten(1, 2).index_select(1, order.argsort()))
        by_rank = results.index_select(1, order).unflatten(1, self.deal.shape).transpose(0, 1)
        by_head = self.group.all_to_all(by_rank).flatten(0, 1)[:heads]
        return by_head.unflatten(0, (-1, x.shape[1])).transpose(1, 2).flatten(0, 1)

    def sum(self, x: Tensor) -> Tensor:
        """The sum of the ranks' x, without a gradient."""
        return x if self.deal is None else self.group.stack(x.detach()).sum(0)

    def by_chunk(self, x: Tensor) -> Tensor:
        """From [B, L, ...] to [B·chunks, L / chunks, ...]: each chunk as a sequence."""
        return x.unflatten(1, (self.chunks, -1)).flatten(0, 1)

    def rows_before(self, x: Tensor, rows: int) -> Tensor:
        """From [B, L, ...] to [B·chunks, rows, ...]: the rows before each chunk, from whichever ranks have them.

        Before the start of the whole sequence there are zeros. A chunk may be shorter than `rows`.
        """
        if not rows:
            return self.by_chunk(x)[:, :0]
        ends = self.gather(x.unflatten(1, (self.chunks, -1))[:, :, -rows:].flatten(1, 2))
        return self.windows(ends, rows, with_chunk=False)

    def with_rows_before(self, x: Tensor, rows: int) -> Tensor:
        """`by_chunk`, with each chunk after its `rows_before`."""
        return torch.cat([self.rows_before(x, rows), self.by_chunk(x)], 1)

    def windows(self, whole: Tensor, rows: int, with_chunk: bool = True, fill: int = 0) -> Tensor:
        """`with_rows_before` for something that every rank has whole, [B, S, ...]; or only the rows before."""
        assert self.deal is not None
        chunk = whole.shape[1] // self.deal.numel()
        padded = F.pad(whole, (0, 0) * (whole.dim() - 2) + (rows, 0), value=fill)
        within = torch.arange(rows + chunk * with_chunk, device=whole.device)
        places = self.deal[self.group.rank][:, None] * chunk + within
        return padded.index_select(1, places.flatten()).unflatten(1, places.shape).flatten(0, 1)


def _attention_costs(documents: Tensor, chunks: int) -> Tensor:
    """[chunks]: the blocks of keys that each chunk's blocks of queries read, from their first query's document on."""
    length = documents.shape[1]
    block = math.gcd(length // chunks, MASK_BLOCK)
    document_starts = torch.searchsorted(documents.contiguous(), documents[:, ::block].contiguous())
    blocks_read = torch.arange(1, length // block + 1, device=documents.device) - document_starts // block
    return blocks_read.view(len(documents), chunks, -1).sum((0, 2))
