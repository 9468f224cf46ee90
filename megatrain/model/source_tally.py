"""Adds up the next token's loss by the source of each sequence, for validation and for `eval`."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from megatrain.model.batch import IGNORE, Batch


class SourceTally:
    """One rank's sums for each source. `count_bytes` gives the size of the text behind an array of ids."""

    def __init__(self, names: Sequence[str], count_bytes: Callable[[np.ndarray], int]) -> None:
        self._names, self._count_bytes = names, count_bytes
        self.sums = torch.zeros(len(names), 3, dtype=torch.float64)
        """On the host: nats, targets and bytes."""

    def add(self, sources: Sequence[int], batch: Batch, losses: Tensor) -> None:
        """Adds a batch's first sequences, one for each of `sources`, with this rank's part of the loss of each."""
        for source, loss, targets in zip(sources, losses.tolist(), batch.targets[0].cpu().numpy(), strict=False):
            ids = targets[targets != IGNORE]
            self.sums[source] += self.sums.new_tensor([loss, len(ids), self._count_bytes(ids)])

    def means(self, totals: Tensor, ranks_with_same_samples: int) -> dict[str, dict[str, float | None]]:
        """The loss and the bits per byte by source, from all ranks' `sums`. None where there is nothing to divide by.

        Ranks that have the same samples each have a part of the loss, but have each counted all targets and bytes.
        """
        once = totals / totals.new_tensor([1, ranks_with_same_samples, ranks_with_same_samples])
        sums = dict(zip(self._names, once.tolist(), strict=True))
        return {
            "loss_by_source": {name: nats / count if count else None for name, (nats, count, _) in sums.items()},
            "bits_per_byte_by_source": {
                name: nats / math.log(2) / size if size else None for name, (nats, _, size) in sums.items()
            },
        }
