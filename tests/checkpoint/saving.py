"""Checkpoints of plain tensors."""

import torch

from megatrain.checkpoint.folder import CONFIG, open_checkpoint, rank_file
from megatrain.checkpoint.tensors import TensorReader, outline, tabulate, write_pieces
from megatrain.checkpoint.writer import write_index
from megatrain.model.pieces import Piece

SAVED_CONFIG = "model: {vocab_size: 8}\n"


def describe(folder, config=SAVED_CONFIG):
    (folder / CONFIG).write_text(config)


def part(name, whole, rows=slice(0, None), columns=slice(0, None)):
    return Piece(name, tuple(whole.shape), rows.start, columns.start, whole[rows, columns].clone().contiguous())


def save(folder, ranks, config=SAVED_CONFIG):
    """`ranks` has each rank's pieces."""
    folder.mkdir(exist_ok=True)
    headers = [write_pieces(folder / rank_file(rank), pieces) for rank, pieces in enumerate(ranks)]
    describe(folder, config)
    write_index(
        folder, 1, {}, tabulate([[outline(piece) for piece in pieces] for pieces in ranks]) | {"headers": headers}
    )
    return folder


def read_all(folder):
    tensors = TensorReader(open_checkpoint(folder))
    return {name: tensors.read(name) for name in tensors.shapes}


def numbers(rows, columns):
    return torch.arange(rows * columns, dtype=torch.float32).view(rows, columns)
