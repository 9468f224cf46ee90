"""The seam through which the model takes part in context parallelism, without knowing of ranks.

P ranks share each sequence of S tokens. It is cut into 2P chunks, and rank r has chunks r and 2P − 1 − r: an early one
and a late one, so that causal attention costs every rank the same. This is the *zigzag* order. A rank's L = S / P
tokens are those two chunks, one after the other.

Every rank has the whole `Batch`, so no id or position is ever exchanged. Activations cross ranks in one way only:
`gather`. The rows before a chunk, for a convolution, come from gathering the chunks' ends.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


class ContextParallel:
    """The ranks that share each sequence.

    This class is a single rank, whose one chunk is the whole sequence. `parallel/context.py` puts a subclass in its
    place, which sets `rank` and `size` and supplies `stack`.
    """

    rank, size = 0, 1

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's x along a new first dimension. Backward sums the ranks' gradients in FP32."""
        return x[None]

    def chunks(self, length: int) -> list[range]:
        """The positions in the whole sequence of this rank's `length` tokens."""
        if self.size == 1:
            return [range(length)]
        chunk = length // 2
        return [range(number * chunk, (number + 1) * chunk) for number in (self.rank, 2 * self.size - 1 - self.rank)]

    def positions(self, length: int, device: torch.device) -> Tensor:
        """`chunks` as one tensor [L]."""
        return torch.cat([torch.arange(chunk.start, chunk.stop, device=device) for chunk in self.chunks(length)])

    def own(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of something that every rank has whole: from [B, S, ...] to [B, L, ...]."""
        if self.size == 1:
            return x
        return torch.cat([x.narrow(dim, at.start, len(at)) for at in self.chunks(x.shape[dim] // self.size)], dim)

    def gather(self, x: Tensor) -> Tensor:
        """An all-gather, from [B, L, ...] to [B, S, ...] in the sequence's order.

        The rows need not be tokens. Any even number will do, if its halves belong to the rank's two chunks.
        """
        if self.size == 1:
            return x
        early, late = self.stack(x).unflatten(2, (2, -1)).movedim(0, 1).unbind(2)  # each [B, P, chunk, ...]
        return torch.cat([early, late.flip(1)], 1).flatten(1, 2)

    def sum(self, x: Tensor) -> Tensor:
        """The sum of the ranks' x, without a gradient."""
        return x if self.size == 1 else self.stack(x.detach()).sum(0)

    def with_rows_before(self, x: Tensor, rows: int) -> Tensor:
        """From [B, L, ...] to [2B, rows + L / 2, ...]: each chunk as a sequence, after the rows that precede it.

        Before the start of the whole sequence there are zeros. A chunk may be shorter than `rows`.
        """
        chunks = x.unflatten(1, (2, -1))
        handed_on = min(rows, chunks.shape[2])
        if not handed_on:
            return chunks.flatten(0, 1)
        ends = self.gather(chunks[:, :, -handed_on:].flatten(1, 2))
        before = self.windows(ends, rows, with_chunk=False)
        return torch.cat([before, chunks.flatten(0, 1)], 1)

    def windows(self, whole: Tensor, rows: int, with_chunk: bool = True, fill: int = 0) -> Tensor:
        """`with_rows_before` for something that every rank has whole, [B, S, ...]; or only the rows before."""
        padded = F.pad(whole, (0, 0) * (whole.dim() - 2) + (rows, 0), value=fill)
        chunks = self.chunks(whole.shape[1] // self.size)
        parts = [padded[:, at.start : rows + (at.stop if with_chunk else at.start)] for at in chunks]
        return torch.stack(parts, 1).flatten(0, 1)
