"""The operands of a GEMM: matrices that carry their number format and their block scales.

A GEMM can apply a scale only to a partial sum, so the values that share a scale must lie along the dimension that it
sums over. A matrix [M, K] therefore has two quantised forms. Its *row tiles* have a scale for each run of values in a
row (1 × 128 in the `fp8` recipe), and serve a sum over K. Its *column tiles* (128 × 1) serve a sum over M.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.recipes import Format
from megatrain.spec.sizes import TILE

FP8 = torch.float8_e4m3fn

_TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e8m0": "uint8"}


def torch_dtype(number_type: str) -> torch.dtype:
    """The dtype for a `Format`'s `element` or `scale`. E8M0 is held as bytes, which every operation takes."""
    return getattr(torch, _TORCH_NAMES[number_type])


def tiles_in(size: int) -> int:
    """How many tiles of 128 cover `size` values. The last may be partial."""
    return (size + TILE - 1) // TILE


def scales_in(size: int, format: Format) -> int:
    """How many scales a quantised format has for `size` values along the sum. The last block may be partial."""
    span = block_of(format)[1]
    return (size + span - 1) // span


def block_of(format: Format, by_columns: bool = False) -> tuple[int, int]:
    """The (rows, columns) under one scale of a quantised format, in row tiles or in column tiles."""
    assert format.block is not None
    rows, columns = format.block
    return (columns, rows) if by_columns else (rows, columns)


class QuantizedTensor(NamedTuple):
    """A matrix [M, K], or experts' weights [E, N, K], as a GEMM takes it. Its strides are the back end's choice."""

    data: Tensor
    """The codes, where value = code * scale; MXFP4 packs two into an int8. Without a scale, the values themselves."""
    scale: Tensor | None
    """One for each block: [M, K/128] for 1 × 128 row tiles, [M/128, K] for column tiles, [E, N/128, K/128] for
    weights in 128 × 128 blocks. FP32 numbers, or for MXFP8 the bytes of `quant/mxfp8.py`."""
    format: Format
    by_columns: bool = False
    """Whether these are column tiles, so that the format's block is transposed."""
    decoded: bool = False
    """Whether `data` already holds code * scale, in BF16 or FP32. That is what emulation multiplies."""
    matrices: tuple[Tensor, ...] = ()
    """For decoding: views of each expert's transposed weight [K, N], so that no GEMM has to make them again."""


class Operand(NamedTuple):
    """One matrix as row tiles and as column tiles. Whichever was not asked for is None."""

    rows: QuantizedTensor | None
    columns: QuantizedTensor | None
