"""Block scaling: one FP32 scale for each block of a tensor's last two dimensions.

`quantize` is the public function for any format and block. Exports use it, and the kernels give the same results.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.errors import UserError, did_you_mean
from megatrain.quant.formats import LARGEST, decode, encode, scale_for
from megatrain.spec.sizes import ELEMENTS_AT_ONCE


def split(x: Tensor, block: tuple[int, int]) -> Tensor:
    """[..., M, K] as [..., blocks down, rows, blocks across, columns], with partial blocks padded by zeros."""
    *batch, m, k = x.shape
    rows, columns = max(1, min(block[0], m)), max(1, min(block[1], k))
    if m % rows or k % columns:
        x = F.pad(x, (0, -k % columns, 0, -m % rows))
    return x.reshape(*batch, -(-m // rows), rows, -(-k // columns), columns)


def join(blocks: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of `split`."""
    x = blocks.flatten(-4, -3).flatten(-2)
    return x if x.shape == shape else x[..., : shape[-2], : shape[-1]].contiguous()


@dataclass(frozen=True)
class Quantized:
    """The result of `quantize`, where value = code * the scale of its block.

    E2M1 codes are 0 to 15, one in each byte. The other formats use torch's dtypes.
    """

    codes: Tensor
    scale: Tensor
    format: str
    block: tuple[int, int]

    def dequantize(self) -> Tensor:
        """The FP32 values, in the shape of the original tensor."""
        codes, scale = torch.atleast_2d(self.codes, self.scale)
        out = scale.new_empty(codes.shape)
        block_rows = _block_rows_at_once(codes, self.block)
        rows = block_rows * self.block[0]
        bands = zip(out.split(rows, -2), codes.split(rows, -2), scale.split(block_rows, -2), strict=True)
        for band_out, band_codes, band_scale in bands:
            blocks = split(decode(band_codes, self.format), self.block)
            band_out.copy_(join(blocks.mul_(band_scale[..., None, :, None]), band_codes.shape))
        return out.view(self.codes.shape)


def _block_rows_at_once(x: Tensor, block: tuple[int, int]) -> int:
    """How many rows of blocks to work on together: all, or on a CPU so few that every pass stays in the cache."""
    rows = ELEMENTS_AT_ONCE * x.shape[-2] // max(1, x.numel()) if x.is_cpu else x.shape[-2] + block[0]
    return max(1, rows // block[0])


def quantize(
    x: Tensor, format: str = "e4m3", block: tuple[int, int] = (1, 128), power_of_two: bool | None = None
) -> Quantized:
    """Quantises to `e4m3`, `e5m2`, `e2m1` or `int8`, with one scale for each `block` of (rows, columns).

    A scale is the block's amax over the format's largest value. It is rounded up to a power of two for the floating
    formats and left unrounded for `int8`, unless `power_of_two` says otherwise. Edge blocks may be partial, and a
    vector counts as one row.
    """
    format = str(format).lower()
    if format not in LARGEST:
        raise UserError(f"unknown format {format!r}. {did_you_mean(format, LARGEST)}")
    if not (isinstance(block, tuple | list) and len(block) == 2 and all(isinstance(n, int) and n > 0 for n in block)):
        raise UserError(f"block must be two positive integers (rows, columns), such as (1, 128), not {block!r}")
    x = torch.as_tensor(x).detach()
    if x.is_complex():
        raise UserError("complex values cannot be quantised; pass torch.view_as_real(x)")
    if power_of_two is None:
        power_of_two = format != "int8"
    matrix, block = torch.atleast_2d(x), (block[0], block[1])
    codes, scales = [], []
    for band in matrix.split(_block_rows_at_once(matrix, block) * block[0], -2):
        blocks = split(band.float(), block)
        scales.append(scale_for(blocks.abs().amax((-3, -1)), format, power_of_two))
        codes.append(encode(join(blocks / scales[-1][..., None, :, None], band.shape), format))
    scale = torch.cat(scales, -2)
    joined = torch.cat([part.view(torch.uint8) for part in codes], -2).view(codes[0].dtype)  # autocast refuses FP8
    return Quantized(joined.reshape(x.shape), scale if x.ndim > 1 else scale[0], format, block)
