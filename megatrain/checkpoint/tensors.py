"""Writes a rank's pieces of tensors into a safetensors file, and reads any rectangle back out of such files.

A piece is a rectangle of a whole tensor, and is stored as `NAME@ROW,COLUMN`. The checkpoint's index lists the pieces of
each tensor, so a reader on another layout can find those that overlap the rectangle that it wants. Each block of rows
of about a mebibyte has its own checksum, so a reader verifies all that it reads, and reads little more than it needs.
"""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatrain.checkpoint.folder import Checkpoint, rank_file, read_bytes
from megatrain.errors import UserError
from megatrain.files import safetensors_header
from megatrain.model.pieces import Piece, PieceReader

BLOCK_BYTES = 1 << 20
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}
Outline = tuple[str, tuple[int, ...], tuple[int, int, int, int]]  # name, whole shape, (row, column, rows, columns)


def outline(piece: Piece) -> Outline:
    """Returns where a piece lies in its whole tensor, without its values."""
    rows, columns = piece.data.shape
    return piece.name, piece.shape, (piece.row, piece.column, rows, columns)


def tabulate(outlines_by_rank: Sequence[Sequence[Outline]]) -> dict[str, Any]:
    """Returns the tables of the index, which say what each rank saved.

    A tensor's cut is the list of its pieces, each as (rank, row, column, rows, columns). A weight, its moments and its
    like in other layers are cut alike and share one entry, which keeps the index small.
    """
    shapes = {}
    cut_of = defaultdict(list)
    for rank, outlines in enumerate(outlines_by_rank):
        for name, shape, rectangle in outlines:
            shapes[name] = shape
            cut_of[name].append((rank, *rectangle))
    cut_numbers: dict[tuple[Any, ...], int] = {}
    tensors = {}
    for name, cut in cut_of.items():
        number = cut_numbers.setdefault(tuple(cut), len(cut_numbers))
        tensors[name] = {"shape": shapes[name], "cut": number}
    return {"block_bytes": BLOCK_BYTES, "tensors": tensors, "cuts": list(cut_numbers)}


def _rows_per_block(block_bytes: int, row_bytes: int) -> int:
    return max(1, block_bytes // row_bytes)


def _key(name: str, row: int, column: int) -> str:
    return f"{name}@{row},{column}"


def write_pieces(file: Path, pieces: Sequence[Piece]) -> tuple[int, int]:
    """Writes contiguous CPU pieces and syncs them to disk. Returns the length and the CRC-32 of the file's header."""
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    checksums = {}
    entries = []
    contents = []
    for piece in sorted(pieces, key=lambda piece: -piece.data.element_size()):  # the widest first keeps all aligned
        key = _key(piece.name, piece.row, piece.column)
        array = piece.data.view(torch.uint8).numpy()  # [rows, bytes in a row]
        block_rows = _rows_per_block(BLOCK_BYTES, array.shape[1])
        blocks = (array[row : row + block_rows] for row in range(0, len(array), block_rows))
        checksums[key] = " ".join(str(zlib.crc32(block.data)) for block in blocks)
        entries.append((key, dtype_names[piece.data.dtype], tuple(piece.data.shape), array.size))
        contents.append(array.data)
    header, _ = safetensors_header(entries, checksums)
    with file.open("wb") as stream:
        stream.writelines([header, *contents])
        stream.flush()
        os.fsync(stream.fileno())
    return len(header), zlib.crc32(header)


class TensorReader(PieceReader):
    """Reads a checkpoint's tensors. Weights have their names in the model, and all others start with `optimizer.`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder = checkpoint.path
        self._index = checkpoint.index
        self.shapes = {name: tuple(tensor["shape"]) for name, tensor in self._index["tensors"].items()}
        self._cuts = [np.array(cut) for cut in self._index["cuts"]]  # each [pieces, (rank, row, column, rows, columns)]
        self._headers: dict[int, dict[str, Any]] = {}  # by rank
        self._read_block = lru_cache(2)(read_bytes)  # small experts share a block

    def fill(self, piece: Piece) -> None:
        """Sets the piece's values from the saved pieces that overlap it. Raises DamagedCheckpoint if one is damaged."""
        self.check(piece)
        cut = self._cuts[self._index["tensors"][piece.name]["cut"]]
        saved_corners, saved_sizes = cut[:, 1:3], cut[:, 3:]
        corner = np.array([piece.row, piece.column])
        # The intersection with each saved piece, as (row, column) in the whole tensor.
        starts = np.maximum(saved_corners, corner)
        ends = np.minimum(saved_corners + saved_sizes, corner + np.array(piece.data.shape))
        overlaps = (starts < ends).all(1)
        found = (ends - starts)[overlaps].prod(1).sum()
        if found != piece.data.numel():
            raise UserError(f"{self.folder} holds {found} of the {piece.data.numel()} values needed of {piece.name}")
        for rank, row, column, top, left, bottom, right in np.hstack([cut[:, :3], starts, ends])[overlaps].tolist():
            target = piece.data[:, left - piece.column : right - piece.column]
            target_row = top - piece.row
            for block in self._read_rows(rank, _key(piece.name, row, column), top - row, bottom - row):
                target[target_row : target_row + len(block)] = block[:, left - column : right - column]
                target_row += len(block)

    def _read_rows(self, rank: int, key: str, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Yields rows `start` to `stop` of a saved piece, one verified block at a time."""
        file = self.folder / rank_file(rank)
        header_bytes, header_checksum = self._index["headers"][rank]
        if rank not in self._headers:  # a safetensors header is its length in 8 bytes, and then JSON
            self._headers[rank] = json.loads(read_bytes(file, 0, header_bytes, header_checksum)[8:])
        entry = self._headers[rank][key]
        checksums = self._headers[rank]["__metadata__"][key].split()
        dtype = DTYPES[entry["dtype"]]
        rows, columns = entry["shape"]
        row_bytes = columns * dtype.itemsize
        offset = header_bytes + entry["data_offsets"][0]
        block_rows = _rows_per_block(self._index["block_bytes"], row_bytes)
        for first in range(start - start % block_rows, stop, block_rows):
            size = min(block_rows, rows - first) * row_bytes
            data = self._read_block(file, offset + first * row_bytes, size, int(checksums[first // block_rows]))
            block = torch.frombuffer(bytearray(data), dtype=dtype).view(-1, columns)
            yield block[max(start - first, 0) : stop - first]
