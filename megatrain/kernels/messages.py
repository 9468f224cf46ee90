"""The layout of a message between ranks: a matrix of bytes, in which each row holds all that is sent of one token.

A row is a few *fields* side by side, such as a token's codes, its scales, its routing weights and its experts' ids.
Each field starts on a multiple of 16 bytes, so that kernels read it where it lies, with their widest loads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.spec.sizes import field_bytes


class RowMessage(NamedTuple):
    """The same memory as an all-to-all sees it, and as kernels do."""

    data: Tensor
    """[rows, bytes]. The padding between fields is never written or read."""
    fields: tuple[Tensor, ...]
    """Views of it, each [rows, its width] in its own dtype."""


def empty_message(like: Sequence[Tensor], rows: int) -> RowMessage:
    """An unwritten message whose fields have the widths and dtypes of these matrices, but with int32 for int64."""
    dtypes = [torch.int32 if x.dtype == torch.int64 else x.dtype for x in like]
    sizes = [x.shape[1] * dtype.itemsize for x, dtype in zip(like, dtypes, strict=True)]
    data = like[0].new_empty((rows, sum(map(field_bytes, sizes))), dtype=torch.uint8)
    fields, start = [], 0
    for size, dtype in zip(sizes, dtypes, strict=True):
        fields.append(data[:, start : start + size].view(dtype))
        start += field_bytes(size)
    return RowMessage(data, tuple(fields))
