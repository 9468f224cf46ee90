"""A batch of sequences, with all that follows from its token ids alone: targets, documents, positions and padding.

The loader builds it once for a step, so that no layer, stage or rank has to shift or mask ids again.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -1
"""The target of a position that counts toward no loss."""


@dataclass(frozen=True)
class Batch:
    """B sequences of S positions, for the trunk (depth 0) and each of D MTP depths.

    Every depth keeps all S positions, so that shapes never vary. The last k positions of depth k have no token k places
    on, and read one from the sequence's start instead. They are padding: no earlier position sees them.
    """

    ids: Tensor
    """[B, S]"""
    future_ids: Tensor
    """[D, B, S]: item k − 1 has the ids k places on, which MTP depth k reads."""
    targets: Tensor
    """[D + 1, B, S]: depth k at position i predicts token i + k + 1, or has IGNORE."""
    positions: Tensor
    """[B, S]: each token's place in its sequence, for the rotary embedding."""
    documents: Tensor | None
    """[B, S]: the number of each token's document, if attention and targets stay inside documents."""
    padding: Tensor
    """[D + 1, B, S]: True where a depth's position holds no real token. Those count toward no expert's load."""

    @classmethod
    def from_samples(
        cls,
        samples: Tensor,
        depths: int,
        eos_id: int | None = None,
        lengths: Tensor | None = None,
        documents: Tensor | None = None,
        is_target: Tensor | None = None,
    ) -> Self:
        """From samples [B, S + 1], whose last token is only a target.

        With `eos_id`, documents are kept apart, and a separator belongs to the document that it ends. `lengths` [B] has
        the real tokens of each sample, if some are filled up on the right.

        Packed conversations bring two more, both [B, S + 1]: `documents` numbers them, in place of any separators, and
        `is_target` says which tokens the loss counts, at whatever depth they are predicted.
        """
        sequences, length = samples.shape[0], samples.shape[1] - 1
        ids, positions = samples[:, :-1], torch.arange(length, device=samples.device)
        # [D + 1, 1, S]: the place in the sample of the newest token that a depth reads. It predicts the one after.
        newest = positions + torch.arange(depths + 1, device=samples.device)[:, None, None]
        real_tokens = samples.new_full((sequences, 1), length + 1) if lengths is None else lengths[:, None]
        counts = newest + 1 < real_tokens
        if documents is None and eos_id is not None:
            ends = samples == eos_id
            documents = ends.cumsum(1) - ends.long()
        if documents is not None:
            counts &= _ahead(documents, depths) == documents[:, :-1]
            documents = documents[:, :-1]
        if is_target is not None:
            counts &= _ahead(is_target, depths)
        future_ids = ids[:, newest[1:, 0] % length].transpose(0, 1).contiguous()
        targets = _ahead(samples, depths).masked_fill_(~counts, IGNORE)
        return cls(
            ids,
            future_ids,
            targets,
            positions.expand(sequences, -1),
            documents,
            newest >= real_tokens.clamp(max=length),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def split(self, size: int) -> list[Self]:
        """Micro-batches of `size` sequences, as views."""
        return [self._sequences(slice(start, start + size)) for start in range(0, len(self), size)]

    def _sequences(self, rows: slice) -> Self:
        documents = None if self.documents is None else self.documents[rows]
        future_ids, targets, padding = self.future_ids[:, rows], self.targets[:, rows], self.padding[:, rows]
        return type(self)(self.ids[rows], future_ids, targets, self.positions[rows], documents, padding)


def _ahead(samples: Tensor, depths: int) -> Tensor:
    """[D + 1, B, S]: item k has the values k + 1 places on, and 0 past the sample's end."""
    padded, length = F.pad(samples, (0, depths)), samples.shape[1] - 1
    return torch.stack([padded[:, depth + 1 : depth + 1 + length] for depth in range(depths + 1)])
