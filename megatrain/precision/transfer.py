"""Quantised tokens on their way between ranks: as bytes for an all-to-all, and from there into the experts.

Expert parallelism sends tokens, and later the gradients of the experts' outputs, in the format that the experts' GEMMs
multiply. Nothing is lost by that, because the experts would have quantised them in just the same way.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import QuantizedTensor, torch_dtype
from megatrain.recipes import Format


def pack_rows(kernels: TorchKernels, x: Tensor, format: Format) -> Tensor:
    """Quantises x [T, d] into row tiles, and gives each row as bytes: its codes, then its scales."""
    rows = kernels.cast(x.detach().to(kernels.dtype), format).rows
    assert rows is not None
    rows = kernels.keep(rows)
    assert rows.scale is not None
    tokens, tiles = rows.scale.shape
    # A flat copy has a stride of 1 whatever the shape, which a view as bytes needs.
    scales = rows.scale.new_empty(tokens * tiles).copy_(rows.scale.flatten()).view(torch.uint8)
    return torch.cat([rows.data.view(torch.uint8), scales.view(tokens, tiles * rows.scale.itemsize)], dim=1)


def unpack_rows(packed: Tensor, width: int, format: Format) -> QuantizedTensor:
    """The row tiles [T, width] that `pack_rows` made these bytes of."""
    assert format.scale is not None
    code_bytes, scale_dtype = width * format.bits // 8, torch_dtype(format.scale)
    tiles = (packed.shape[1] - code_bytes) // scale_dtype.itemsize
    scale = packed[:, code_bytes:].flatten().clone().view(scale_dtype).view(len(packed), tiles)
    return QuantizedTensor(packed[:, :code_bytes].contiguous().view(torch_dtype(format.element)), scale, format)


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
