"""Allocates the host memory into which a checkpoint is copied, so that training can go on while it is written."""

import math
import mmap
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from megatrain.model.pieces import Piece

ALIGNMENT = 64  # bytes


def host_buffers(pieces: Sequence[Piece]) -> list[Piece]:
    """Returns an empty twin of each piece, all in one block of host memory. It is pinned if they are on a GPU."""
    aligned_sizes = [math.ceil(piece.data.nbytes / ALIGNMENT) * ALIGNMENT for piece in pieces]
    *starts, size = accumulate(aligned_sizes, initial=0)
    block = _pinned(size) if size and pieces[0].data.is_cuda else torch.empty(size, dtype=torch.uint8)
    return [
        replace(piece, data=block[start : start + piece.data.nbytes].view(piece.data.dtype).view(piece.data.shape))
        for piece, start in zip(pieces, starts, strict=True)
    ]


def _pinned(size: int) -> Tensor:
    """Returns exactly this many pinned bytes. torch's own allocator would round them up to a power of two."""
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(array.ctypes.data, size, 1))  # 1: for every CUDA context
    weakref.finalize(array, runtime.cudaHostUnregister, array.ctypes.data).atexit = False  # type: ignore[misc]
    return torch.from_numpy(array)
