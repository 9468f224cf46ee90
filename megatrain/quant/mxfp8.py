"""MXFP8's scales: one E8M0 byte for each 32 values, which stands for 2^(byte - 127), or for NaN if it is 255.

The byte is that of amax / 448, rounded up to a power of two. The edge cases are those of torchao's `RCEIL`: a block
too small for byte 1 gets byte 0 and codes of zero, a block with an infinity gets 254, and one with a NaN gets 255.
"""

import torch
from torch import Tensor

from megatrain.quant.formats import ROUND_UP

INFINITE, NAN = 254, 255
"""The bytes of a block with an infinity, and of one with a NaN."""


def scale_bytes(amax: Tensor) -> Tensor:
    """Each block's byte, as uint8, from its FP32 amax."""
    exponent = ((amax.view(torch.int32) + ROUND_UP["e4m3"]) >> 23).clamp_min_(0)
    return exponent.masked_fill_(amax == torch.inf, INFINITE).masked_fill_(amax.isnan(), NAN).to(torch.uint8)


def scale_values(scale: Tensor) -> Tensor:
    """The FP32 number that each byte stands for."""
    return scale.view(torch.float8_e8m0fnu).float()


def multipliers(scale: Tensor) -> Tensor:
    """What turns a block's values into its codes: 1 / scale, but 1 for byte 0, so that those values round to zero."""
    return scale_values(scale).reciprocal_().masked_fill_(scale == 0, 1.0)
