"""How a published tensor lies in a safetensors file: one entry for its values, and if it is quantised, one for scales.

A matrix [R, C] in FP8 is E4M3 codes [R, C] and FP32 scales [R / 128, C / 128]. In MXFP4 it is bytes [R, C / 2], with
two E2M1 codes in each, and E8M0 scales [R, C / 32]. All these divisions round up.
"""

import math
from typing import NamedTuple

import torch

from megatrain.export_formats import SCALE_SUFFIX
from megatrain.recipes import BF16, FP8_BLOCKS, FP32, INT64, MXFP4, Format
from megatrain.spec.family import PublishedTensor

DTYPE_OF = {MXFP4: "I8", FP8_BLOCKS: "F8_E4M3", BF16: "BF16", FP32: "F32", INT64: "I64"}
"""The safetensors dtype that holds the values of each format, from the narrowest format to the widest."""
E8M0 = "F8_E8M0"
TORCH_DTYPES = {
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    E8M0: torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
}
_SCALE_DTYPES = {"fp32": "F32", "e8m0": E8M0}


class FileEntry(NamedTuple):
    """One array of a safetensors file, as the file's header lists it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def item_size(self) -> int:
        return TORCH_DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_size


def file_entries(tensor: PublishedTensor, format: Format, scale_suffix: str = SCALE_SUFFIX) -> list[FileEntry]:
    """The entry of the tensor's values in this format, followed by that of its scales if the format has any."""
    if format.block is None or format.scale is None:
        return [FileEntry(tensor.name, DTYPE_OF[format], tensor.stored_shape)]
    rows, columns = tensor.shape
    codes = rows, math.ceil(columns * format.bits / 8)
    scales = math.ceil(rows / format.block[0]), math.ceil(columns / format.block[1])
    return [
        FileEntry(tensor.name, DTYPE_OF[format], codes),
        FileEntry(tensor.name + scale_suffix, _SCALE_DTYPES[format.scale], scales),
    ]
