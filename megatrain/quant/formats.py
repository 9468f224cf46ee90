"""The narrow number formats: their ranges, their codes, and the scale that fits a block into each."""

import struct

import torch
from torch import Tensor

LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0, "int8": 127.0}
SMALLEST_SCALE = 2.0**-126  # the smallest normal FP32
EXPONENT_BITS = 0x7F800000  # of an FP32

_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# Added to the bits of amax, this divides by the largest value and carries any remainder into the exponent.
ROUND_UP = {
    name: 0x3F800000 + 0x7FFFFF - struct.unpack("i", struct.pack("f", largest))[0] for name, largest in LARGEST.items()
}


def scale_for(amax: Tensor, format: str, power_of_two: bool) -> Tensor:
    """Each block's scale: its amax over the format's largest value, rounded up if `power_of_two`.

    It is always positive. It is NaN for a block with a NaN or an infinity, so that neither is clamped away.
    """
    amax = amax.clamp_min(LARGEST[format] * SMALLEST_SCALE)
    if power_of_two:
        scale = ((amax.view(torch.int32) + ROUND_UP[format]) & EXPONENT_BITS).view(torch.float32)
    else:
        scale = amax / torch.full_like(amax, LARGEST[format])  # CUDA divides inexactly by a Python number
    return torch.where(amax < torch.inf, scale, torch.nan)


def encode(x: Tensor, format: str) -> Tensor:
    """The nearest code to each FP32 value, ties to even, saturating."""
    x = x.clamp(-LARGEST[format], LARGEST[format])
    if format in _FP8:
        return x.to(_FP8[format])
    x = x.nan_to_num()  # these two have no code for NaN; the block's scale carries it
    if format == "int8":
        return x.round().to(torch.int8)
    size = x.abs()  # the codes step by 0.5 up to 2, by 1 up to 4, and then by 2
    index = (size * 2).round_().clamp_max_(size.round().add_(2)).clamp_max_(size.mul_(0.5).round_().add_(4))
    return (index.int() | (x.view(torch.int32) >> 28) & 8).to(torch.uint8)


def decode(codes: Tensor, format: str) -> Tensor:
    """The FP32 value of each code. On a CPU, a table is six times quicker than torch's conversion from FP8."""
    if format == "e2m1":  # the table is computed, since a CUDA graph cannot copy one from the host
        index = torch.arange(8, dtype=torch.float32, device=codes.device)
        sizes = (index / 2).maximum(index - 2).maximum(2 * index - 8)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
        table = torch.cat([sizes, -sizes])
    elif format in _FP8 and codes.is_cpu:
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
    else:
        return codes.float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)
