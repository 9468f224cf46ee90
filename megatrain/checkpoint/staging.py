"""The host memory into which a checkpoint is copied, so that training can go on while it is written."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from megatrain.model.pieces import Piece


def host_buffers(pieces: Sequence[Piece]) -> list[Piece]:
    """An empty twin of each piece in host memory, pinned if the piece is on a GPU."""
    return [
        replace(piece, data=torch.empty(piece.data.shape, dtype=piece.data.dtype, pin_memory=piece.data.is_cuda))
        for piece in pieces
    ]
