"""FP8 and FP4 without the hardware. These give the results of `quant` in fewer and cheaper passes over the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.operands import FP8, ROWS, TILE, QuantizedTensor
from megatrain.quant import mxfp4
from megatrain.quant.blocks import join, quantize, split
from megatrain.quant.formats import EXPONENT_BITS, SMALLEST_SCALE, scale_for


def _scale(sizes: Tensor, power_of_two: bool) -> Tensor:
    """[..., blocks down, 1, blocks across, 1] from absolute values split into blocks."""
    for dim in (-3, -1):
        sizes = sizes if sizes.shape[dim] == 1 else sizes.amax(dim, keepdim=True)
    return scale_for(sizes, "e4m3", power_of_two)


def round_to_fp8(x: Tensor, block: tuple[int, int], power_of_two: bool) -> QuantizedTensor:
    """The FP32 values that x's codes stand for, without making the codes."""
    return QuantizedTensor(*(_round_op if torch.compiler.is_compiling() else _round)(x, *block, power_of_two))


def round_to_fp4(x: Tensor) -> QuantizedTensor:
    """The values of `pack_mxfp4`, with the scales of the FP8 blocks that hold them exactly."""
    return QuantizedTensor(*(_round_to_fp4_op if torch.compiler.is_compiling() else _round_to_fp4)(x))


def to_codes(tiles: QuantizedTensor) -> QuantizedTensor:
    """Rounded values as one byte each."""
    if tiles.scale is None or tiles.data.dtype == FP8:
        return tiles
    return QuantizedTensor(
        (_encode_op if torch.compiler.is_compiling() else _encode)(tiles.data, tiles.scale), tiles.scale
    )


def encode_rows(x: Tensor, power_of_two: bool) -> QuantizedTensor:
    """The codes and scales of FP32 x's row tiles."""
    return to_codes(QuantizedTensor(x, _scale(split(x, ROWS).abs(), power_of_two)[..., 0, :, 0]))


def values_of(tiles: QuantizedTensor) -> Tensor:
    if tiles.scale is not None and tiles.data.dtype == torch.int8:
        return mxfp4.unpack_mxfp4(tiles.data, tiles.scale)
    if tiles.scale is None or tiles.data.dtype != FP8:
        return tiles.data
    return (_decode_op if torch.compiler.is_compiling() else _decode)(tiles.data, tiles.scale)


def _round(x: Tensor, rows: int, columns: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
    if not power_of_two:
        exact = quantize(x.contiguous(), "e4m3", (rows, columns), power_of_two)
        return exact.dequantize(), exact.scale
    blocks = split(x.float().contiguous(), (rows, columns))
    sizes = blocks.abs()
    scale = _scale(sizes, power_of_two)
    rounded = _keep_bits(blocks, sizes, 3, (scale * 2.0**-6).clamp_min_(SMALLEST_SCALE))
    return join(rounded, x.shape), scale[..., 0, :, 0]


def _round_to_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = split(x.float().contiguous(), mxfp4.BLOCK)
    sizes = blocks.abs()
    scale, fp8_scale = mxfp4.scales_for(sizes.amax(-1)[..., 0, :])
    return join(_keep_bits(blocks, sizes, 1, scale[..., None, :, None]), x.shape), fp8_scale


def _keep_bits(x: Tensor, sizes: Tensor, bits: int, smallest_normal: Tensor) -> Tensor:
    """Rounds to so many bits of mantissa, by adding a number that leaves FP32 room for no more. Overwrites |x|."""
    sizes.view(torch.int32).bitwise_and_(EXPONENT_BITS)
    sizes.clamp_min_(smallest_normal)
    large = 1.5 * 2.0 ** (23 - bits)
    return torch.add(x, sizes, alpha=large).sub_(sizes, alpha=large)


def _blocks_under(x: Tensor, scale: Tensor) -> Tensor:
    (m, k), (down, across) = x.shape[-2:], scale.shape[-2:]
    return split(x, (1 if down == m else TILE, 1 if across == k else TILE))


def _encode(x: Tensor, scale: Tensor) -> Tensor:
    return join(_blocks_under(x, scale) / scale[..., None, :, None], x.shape).to(FP8)


def _decode(codes: Tensor, scale: Tensor) -> Tensor:
    # Moved into an FP16, a code reads as its value / 256. A NaN code always comes with a NaN scale.
    bits = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    blocks = _blocks_under(bits.view(torch.float16).float(), scale)
    return join(blocks.mul_(scale[..., None, :, None] * 256), codes.shape)


def _opaque(function: Callable[..., Any]) -> Any:
    """Keeps the compiler out: it may simplify the rounding away, and its CPU back end gets partial blocks wrong."""
    op = torch.library.custom_op(f"megatrain::emulation{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


_round_op, _round_to_fp4_op = _opaque(_round), _opaque(_round_to_fp4)
_encode_op, _decode_op = _opaque(_encode), _opaque(_decode)
