"""FP8 and FP4 without the hardware: rounds values to those that the narrow format holds, and keeps them in FP32.

The results equal those of `quant`, but take fewer and cheaper passes over the data, because no codes are made unless
a tensor is saved for backward or sent to another rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.operands import FP8, QuantizedTensor, block_of
from megatrain.quant import mxfp4, mxfp8
from megatrain.quant.blocks import join, quantize, split
from megatrain.quant.formats import EXPONENT_BITS, LARGEST, SMALLEST_SCALE, encode, scale_for
from megatrain.recipes import FP8_BLOCKS, Format


def round_to_fp8(x: Tensor, format: Format, by_columns: bool, power_of_two: bool) -> QuantizedTensor:
    """x rounded to an E4M3 `format`: the FP32 values that its codes would stand for, and their scales."""
    if format.scale == "e8m0":
        run = _round_microscaled_op if torch.compiler.is_compiling() else _round_microscaled
        values, scale = run(x, *block_of(format, by_columns))
    else:
        run = _round_op if torch.compiler.is_compiling() else _round
        values, scale = run(x, *block_of(format, by_columns), power_of_two)
    return QuantizedTensor(values, scale, format, by_columns, decoded=True)


def round_to_fp4(weight: Tensor) -> QuantizedTensor:
    """The values that `pack_mxfp4` gives, with the scales of the 128 × 128 FP8 blocks that hold them exactly."""
    run = _round_to_fp4_op if torch.compiler.is_compiling() else _round_to_fp4
    values, scale = run(weight)
    return QuantizedTensor(values, scale, FP8_BLOCKS, decoded=True)


def to_codes(x: QuantizedTensor) -> QuantizedTensor:
    """x with one byte for each value, if it is decoded FP8. Anything else is returned as it is."""
    if x.scale is None or not x.decoded:
        return x
    run = _encode_op if torch.compiler.is_compiling() else _encode
    return QuantizedTensor(run(x.data, x.scale, *block_of(x.format, x.by_columns)), x.scale, x.format, x.by_columns)


def encode_rows(x: Tensor, format: Format, power_of_two: bool) -> QuantizedTensor:
    """The codes and scales of FP32 x's row tiles."""
    amax = _amax(split(x, block_of(format)).abs())[..., 0, :, 0]
    scale = mxfp8.scale_bytes(amax) if format.scale == "e8m0" else scale_for(amax, "e4m3", power_of_two)
    return to_codes(QuantizedTensor(x, scale, format, decoded=True))


def values_of(x: QuantizedTensor) -> Tensor:
    """The values that x stands for: in FP32 if it holds codes, and otherwise its own data."""
    if x.scale is None or x.decoded:
        return x.data
    if x.format.element == "e2m1":
        return mxfp4.unpack_mxfp4(x.data, x.scale)
    run = _decode_op if torch.compiler.is_compiling() else _decode
    return run(x.data, x.scale, *block_of(x.format, x.by_columns))


def _amax(magnitudes: Tensor) -> Tensor:
    """Each block's amax [..., blocks down, 1, blocks across, 1], from absolute values that are `split`."""
    amax = magnitudes
    for dim in (-3, -1):
        if amax.shape[dim] != 1:
            amax = amax.amax(dim, keepdim=True)
    return amax


def _round(x: Tensor, rows: int, columns: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
    if not power_of_two:
        exact = quantize(x.contiguous(), "e4m3", (rows, columns), power_of_two)
        return exact.dequantize(), exact.scale
    # Dividing by a power of two changes no mantissa, so the values can be rounded where they are.
    blocks = split(x.float().contiguous(), (rows, columns))
    magnitudes = blocks.abs()
    scale = scale_for(_amax(magnitudes), "e4m3", power_of_two)
    smallest_normal = (scale * 2.0**-6).clamp_min_(SMALLEST_SCALE)
    return join(_round_mantissa(blocks, magnitudes, 3, smallest_normal), x.shape), scale[..., 0, :, 0]


def _round_microscaled(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    # The values are scaled before they are rounded, which is exact up to FP32's largest, and for infinities too.
    blocks = split(x.float().contiguous(), (rows, columns))
    scale = mxfp8.scale_bytes(_amax(blocks.abs()))
    scaled = (blocks * mxfp8.multipliers(scale)).clamp_(-LARGEST["e4m3"], LARGEST["e4m3"])
    codes = _round_mantissa(scaled, scaled.abs(), 3, 2.0**-6).copysign_(scaled)  # a zero keeps its sign
    return join(codes.mul_(mxfp8.scale_values(scale)), x.shape), scale[..., 0, :, 0]


def _round_to_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = split(x.float().contiguous(), mxfp4.BLOCK)
    magnitudes = blocks.abs()
    scale, fp8_scale = mxfp4.scales_for(magnitudes.amax(-1)[..., 0, :])
    return join(_round_mantissa(blocks, magnitudes, 1, scale[..., None, :, None]), x.shape), fp8_scale


def _round_mantissa(x: Tensor, magnitudes: Tensor, bits: int, smallest_normal: Tensor | float) -> Tensor:
    """Rounds x to so many bits of mantissa, by adding and subtracting a number that leaves FP32 room for no more.

    `magnitudes` is |x|, and is overwritten. Below `smallest_normal` the spacing stays fixed, as among subnormals.
    """
    magnitudes.view(torch.int32).bitwise_and_(EXPONENT_BITS)
    magnitudes.clamp_min_(smallest_normal)
    large = 1.5 * 2.0 ** (23 - bits)
    return torch.add(x, magnitudes, alpha=large).sub_(magnitudes, alpha=large)


def _encode(x: Tensor, scale: Tensor, rows: int, columns: int) -> Tensor:
    blocks, scale = split(x, (rows, columns)), scale[..., None, :, None]
    if scale.dtype == torch.uint8:
        return encode(join(blocks * mxfp8.multipliers(scale), x.shape), "e4m3")
    return join(blocks / scale, x.shape).to(FP8)


def _decode(codes: Tensor, scale: Tensor, rows: int, columns: int) -> Tensor:
    # Moved into an FP16, a code reads as its value / 256. A NaN code always comes with a NaN scale.
    bits = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    blocks = split(bits.view(torch.float16).float(), (rows, columns))
    scale = scale[..., None, :, None]
    if scale.dtype == torch.uint8:  # 256 times the largest of these would overflow
        return join(blocks.mul_(256).mul_(mxfp8.scale_values(scale)), codes.shape)
    return join(blocks.mul_(scale * 256), codes.shape)


def _opaque(function: Callable[..., Any]) -> Any:
    """Keeps the compiler out: it may simplify the rounding away, and its CPU back end gets partial blocks wrong."""
    op = torch.library.custom_op(f"megatrain::emulation{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


_round_op = _opaque(_round)
_round_microscaled_op = _opaque(_round_microscaled)
_round_to_fp4_op = _opaque(_round_to_fp4)
_encode_op = _opaque(_encode)
_decode_op = _opaque(_decode)
