"""Pieces of tensors in safetensors files, and reading any rectangle back out of them.

Each run of rows of about a mebibyte has its own checksum, so a reader verifies what it reads and reads little more.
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

from megatrain.checkpoint.folder import rank_file, read_bytes
from megatrain.errors import UserError
from megatrain.files import safetensors_header
from megatrain.model.pieces import Piece, PieceReader

BLOCK_BYTES = 1 << 20
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}
Outline = tuple[str, tuple[int, ...], tuple[int, int, int, int]]  # name, whole shape, (row, column, rows, columns)


def outline(piece: Piece) -> Outline:
    return piece.name, piece.shape, (piece.row, piece.column, len(piece.data), piece.data.shape[1])


def tabulate(ranks: Sequence[Sequence[Outline]]) -> dict[str, Any]:
    """The index's tables. A weight, its moments and its like in other layers are cut alike, and share one entry."""
    shapes, parts = {}, defaultdict(list)
    for rank, outlines in enumerate(ranks):
        for name, shape, rectangle in outlines:
            shapes[name] = shape
            parts[name].append((rank, *rectangle))
    cuts: dict[tuple[Any, ...], int] = {}
    tensors = {name: {"shape": shapes[name], "cut": cuts.setdefault(tuple(parts[name]), len(cuts))} for name in parts}
    return {"block_bytes": BLOCK_BYTES, "tensors": tensors, "cuts": list(cuts)}


def _block_rows(block_bytes: int, row_bytes: int) -> int:
    return max(1, block_bytes // row_bytes)


def write_pieces(file: Path, pieces: Sequence[Piece]) -> tuple[int, int]:
    """Writes contiguous CPU pieces and syncs them to disk. Gives the header's length and checksum."""
    names, checksums, entries, arrays = {dtype: name for name, dtype in DTYPES.items()}, {}, [], []
    for piece in sorted(pieces, key=lambda piece: -piece.data.element_size()):
        key, array = f"{piece.name}@{piece.row},{piece.column}", piece.data.view(torch.uint8).numpy()
        rows = _block_rows(BLOCK_BYTES, array.shape[1])
        checksums[key] = " ".join(str(zlib.crc32(array[row : row + rows].data)) for row in range(0, len(array), rows))
        entries.append((key, names[piece.data.dtype], tuple(piece.data.shape), array.size))
        arrays.append(array.data)
    head = safetensors_header(entries, checksums)[0]
    with file.open("wb") as stream:
        stream.writelines([head, *arrays])
        stream.flush()
        os.fsync(stream.fileno())
    return len(head), zlib.crc32(head)


class TensorReader(PieceReader):
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder, self._index = folder, index
        self.shapes = {name: tuple(tensor["shape"]) for name, tensor in index["tensors"].items()}
        self._cuts = [np.array(cut) for cut in index["cuts"]]
        self._headers: dict[int, dict[str, Any]] = {}
        self._read_block = lru_cache(2)(read_bytes)  # small experts share a block

    def fill(self, piece: Piece) -> None:
        """Reads just the blocks that the piece needs, and raises DamagedCheckpoint if one has changed."""
        self.check(piece)
        cut, corner = self._cuts[self._index["tensors"][piece.name]["cut"]], np.array([piece.row, piece.column])
        starts = np.maximum(cut[:, 1:3], corner)
        ends = np.minimum(cut[:, 1:3] + cut[:, 3:], corner + np.array(piece.data.shape))
        meets = (starts < ends).all(1)
        if (found := (ends - starts)[meets].prod(1).sum()) != piece.data.numel():
            raise UserError(f"{self.folder} holds {found} of the {piece.data.numel()} values needed of {piece.name}")
        for rank, row, column, top, left, bottom, right in np.hstack([cut[:, :3], starts, ends])[meets].tolist():
            at, out = top - piece.row, piece.data[:, left - piece.column : right - piece.column]
            for block in self._rows(rank, f"{piece.name}@{row},{column}", top - row, bottom - row):
                out[at : at + len(block)] = block[:, left - column : right - column]
                at += len(block)

    def _rows(self, rank: int, key: str, start: int, stop: int) -> Iterator[torch.Tensor]:
        """These rows of a saved piece, a block at a time."""
        file, (header_bytes, header_checksum) = self.folder / rank_file(rank), self._index["headers"][rank]
        if rank not in self._headers:
            self._headers[rank] = json.loads(read_bytes(file, 0, header_bytes, header_checksum)[8:])
        entry, checksums = self._headers[rank][key], self._headers[rank]["__metadata__"][key].split()
        dtype, (rows, columns) = DTYPES[entry["dtype"]], entry["shape"]
        width, offset = columns * dtype.itemsize, header_bytes + entry["data_offsets"][0]
        size = _block_rows(self._index["block_bytes"], width)
        for row in range(start - start % size, stop, size):
            span = offset + row * width, min(size, rows - row) * width
            data = self._read_block(file, *span, int(checksums[row // size]))
            yield torch.frombuffer(bytearray(data), dtype=dtype).view(-1, columns)[max(start - row, 0) : stop - row]
