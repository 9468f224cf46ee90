"""MXFP4 for experts' weights: E2M1 codes with a power-of-two scale for each 1 x 32 block, that FP8 holds exactly.

FP8 stores code * s / S, where s is the 1 x 32 block's scale and S that of the 128 x 128 block around it.
With S = largest s / 2^6 the largest code, 6, becomes 384, and the finest step, 0.5, stays on E4M3's grid as long as
s >= largest s / 2^14. Smaller scales are raised to that bound before rounding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.quant.blocks import join, split
from megatrain.quant.formats import SMALLEST_SCALE, decode, encode, scale_for

BLOCK = (1, 32)
HEADROOM = 6  # log2(largest s / S)
SPAN = 14  # log2(largest s / smallest s)


def scales_for(amax: Tensor) -> tuple[Tensor, Tensor]:
    """From each 1 x 32 block's amax [..., N, K/32]: its scale, and that of each 128 x 128 block in FP8."""
    scale = split(scale_for(amax, "e2m1", True), (128, 4))
    largest = scale.amax((-3, -1), keepdim=True)
    fp8_scale = (largest * 2.0**-HEADROOM).clamp_min(SMALLEST_SCALE)
    return join(torch.maximum(scale, largest * 2.0**-SPAN), amax.shape), fp8_scale[..., 0, :, 0]


def pack_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole experts' matrices [..., N, K] as training rounds them, in DeepSeek-V4's packing.

    Codes are int8 [..., N, K/2], the even column in the low nibble. Scales are E8M0 [..., N, K/32].
    """
    blocks = split(weight.detach().float(), BLOCK)
    scale = scales_for(blocks.abs().amax((-3, -1)))[0]
    codes = F.pad(encode(join(blocks / scale[..., None, :, None], weight.shape), "e2m1"), (0, weight.shape[-1] % 2))
    exponents = (scale.view(torch.int32) >> 23).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8), exponents.view(torch.float8_e8m0fnu)


def unpack_mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    """FP32 values [..., N, K]. An odd K comes back with one more column, of zeros."""
    byte = torch.arange(256, dtype=torch.uint8, device=packed.device)
    pairs = decode(torch.stack([byte & 15, byte >> 4], dim=1), "e2m1").view(torch.int64)[:, 0]  # two FP32 values
    values = pairs.index_select(0, packed.view(torch.uint8).flatten().int()).view(packed.shape).view(torch.float32)
    scale = scale.view(torch.float8_e8m0fnu).float()
    return join(split(values, BLOCK).mul_(scale[..., None, :, None]), values.shape)
