"""Quantised tokens on their way between ranks: as the fields of a message, and from there into the experts.

Expert parallelism sends tokens, and later the gradients of the experts' outputs, in the format that the experts' GEMMs
multiply. Nothing is lost by that, because the experts would have quantised them in just the same way.
"""

from typing import Any

from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import QuantizedTensor
from megatrain.recipes import Format


def fields_of(kernels: TorchKernels, x: Tensor, format: Format, rows: QuantizedTensor | None = None) -> list[Tensor]:
    """x [T, d] as the fields of a message: its row tiles' codes and scales, or itself in an unquantised format.

    `rows` are those row tiles, if they have been made already.
    """
    if rows is None:
        rows = kernels.cast(x.detach().to(kernels.dtype), format).rows
    assert rows is not None
    rows = kernels.keep(rows)
    return [rows.data.detach()] if rows.scale is None else [rows.data, rows.scale]


class Handover:
    """Takes the place of the experts' input x when the tokens arrive quantised, so that no BF16 copy is written.

    An edge of autograd's graph carries a tensor forward, and a gradient of the same shape and dtype back. Here the two
    differ, so the rows go through this object instead. The dispatcher and the experts take turns to fill it:

    | Pass     | The dispatcher puts                | The experts put          |
    | forward  | the tokens, quantised              | their outputs            |
    | backward | the outputs' gradients, quantised  | the tokens' gradients    |

    Autograd still runs the steps in order: the routing weights lead into the experts' node, and an empty tensor, which
    the experts return in place of their outputs, leads out of it.
    """

    def __init__(self) -> None:
        self._rows: QuantizedTensor | Tensor | None = None

    def put(self, rows: QuantizedTensor | Tensor) -> None:
        """Leaves rows for the other side."""
        assert self._rows is None, "the last rows have not been taken"
        self._rows = rows

    def take(self) -> Any:
        """The rows that the other side left. They are not kept here, so they are freed after their last use."""
        rows, self._rows = self._rows, None
        assert rows is not None, "no rows have been put"
        return rows
