"""A frozen matrix, packed so that an x86 CPU multiplies a few FP32 rows by it in the time that it takes to read it.

A matrix of BF16 or FP8 values is held in 16 bits, so half as much is read. torch has no GEMM from BF16 weights to an
FP32 result, but FBGEMM has one from FP16 weights, and with a power-of-two scale FP16 has room for such values. Any
other matrix stays FP32, in oneDNN's layout. Either way the rows, the sums and the result are FP32.
"""

import math

import torch
from torch import Tensor

from megatrain.kernels.torch_private import (
    fbgemm_linear,
    fbgemm_pack,
    fbgemm_unpack,
    has_fbgemm,
    onednn_blocks,
    onednn_linear,
)

LARGEST_EXPONENT = 15
"""Scaled values lie below 2 to this power. FP16 ends just below the next."""
SCALABLE_EXPONENTS = range(-64, 64)
"""Of a matrix's largest value. They keep the scale and its inverse well inside FP32."""
SUBNORMAL_ERROR = 2.0**-25
"""What FP16 may lose of its smallest values. That is at most 2⁻³⁹ of a matrix's largest."""
VALUES_AT_ONCE = 1 << 18


class Fp32Matrix:
    """A weight [N, K] in oneDNN's blocked layout."""

    def __init__(self, values: Tensor) -> None:
        self.rows, self.packed = len(values), onednn_blocks(values)

    def times(self, x: Tensor) -> Tensor:
        """x @ W.T."""
        return onednn_linear(x, self.packed)

    def to_dense(self) -> Tensor:
        return self.packed.to_dense()


class Fp16Matrix:
    """A weight [N, K], times `scale`, in FBGEMM's layout."""

    def __init__(self, values: Tensor, scale: float) -> None:
        self.rows, self.packed = len(values), fbgemm_pack(values * scale)
        self.inverse_scale = torch.tensor(1 / scale)

    def times(self, x: Tensor) -> Tensor:
        """x @ W.T."""
        return fbgemm_linear(x, self.packed).mul_(self.inverse_scale)

    def to_dense(self) -> Tensor:
        return fbgemm_unpack(self.packed).mul_(self.inverse_scale)


def pack_matrix(values: Tensor) -> Fp32Matrix | Fp16Matrix:
    """Packs a finite FP32 weight [N, K], in 16 bits if those hold its values."""
    least, most = map(float, values.aminmax())
    exponent = math.frexp(max(-least, most))[1]
    if has_fbgemm() and exponent in SCALABLE_EXPONENTS:
        scale = 2.0 ** (LARGEST_EXPONENT - exponent)
        parts = (part * scale for part in values.flatten().split(VALUES_AT_ONCE))
        if all(part.sub_(part.half().float()).abs_().max() <= SUBNORMAL_ERROR for part in parts):
            return Fp16Matrix(values, scale)
    return Fp32Matrix(values)
