"""The operations that a rank of a cluster needs for its weights, each defined once in plain torch.

Quantised weights travel between ranks as codes and scales, and become a working copy again where they arrive. And
where experts get few tokens, the weight gradients of several micro-batches are added to the FP32 sum together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import Operand, QuantizedTensor


class WgradOperands(NamedTuple):
    """What one micro-batch gives the experts' wgrad: column tiles of the output's gradient and of the input."""

    grad: QuantizedTensor
    x: QuantizedTensor
    groups: Groups


@dataclass(frozen=True)
class WeightDefinitions(LinearDefinitions):
    """Working copies from gathered codes, and wgrad over several micro-batches."""

    def weight_from_codes(self, rows: QuantizedTensor, columns: QuantizedTensor | None, backward: bool) -> Operand:
        """The working copy that `cast_weight` gives, from the codes [E, N, K] and the scales that it stands for.

        `columns` is None if the format is square, so that `rows` serves dgrad too.
        """
        rows = rows._replace(data=self._values(rows), decoded=True)
        if columns is None:
            return Operand(rows, rows)
        return Operand(rows, columns._replace(data=self._values(columns), decoded=True) if backward else None)

    def merges_weight_gradients(self) -> bool:
        """Whether `merged_weight_gradient` is faster here than a `weight_gradient` for each part."""
        return False

    def merged_weight_gradient(self, out: Tensor, parts: Sequence[WgradOperands]) -> None:
        """Adds to FP32 `out` [E, N, K] the experts' wgrads of at most `MOST_MERGED_WGRADS` micro-batches."""
        for grad, x, groups in parts:
            self.weight_gradient(out, grad, x, groups, accumulate=True)
