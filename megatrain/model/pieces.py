"""A piece is a rectangle of one of the model's whole tensors, as some rank holds it.

Every tensor is a vector or a matrix, and a vector counts as a single column. Under any layout, a rank's part of a
tensor is then a few rectangles. Initialisation, checkpoints, import and export all work on these, and so need to know
nothing else about the layout.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from megatrain.errors import UserError


@dataclass(frozen=True)
class Piece:
    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    row: int
    column: int
    """Where the rectangle's top left corner lies in the whole."""
    data: Tensor
    """[rows, columns]. It is a view, so writing to it sets the owner's values."""

    @property
    def whole_columns(self) -> int:
        return math.prod(self.shape[1:])


class PieceReader(ABC):
    """Saved weights, from which any piece can be read: a checkpoint or a Hugging Face folder."""

    folder: Path
    shapes: dict[str, tuple[int, ...]]
    """Of each whole tensor that it has."""

    @abstractmethod
    def fill(self, piece: Piece) -> None:
        """Copies the saved values into the piece."""

    def check(self, piece: Piece) -> None:
        """Raises UserError unless the piece's tensor is saved here, in the same shape."""
        if piece.name not in self.shapes:
            raise UserError(f"{self.folder} has no tensor {piece.name}")
        if self.shapes[piece.name] != piece.shape:
            raise UserError(f"{piece.name} is {self.shapes[piece.name]} in {self.folder}, but {piece.shape} here")

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A whole tensor, or some of its rows, in FP32."""
        shape = self.shapes[name]
        rows = range(shape[0]) if rows is None else rows
        piece = Piece(name, shape, rows.start, 0, torch.empty(len(rows), math.prod(shape[1:])))
        self.fill(piece)
        return piece.data.view(len(rows), *shape[1:])


def whole_pieces(module: nn.Module) -> Iterator[Piece]:
    """One piece for each parameter and buffer of a module that is not sharded."""
    for name, tensor in module.state_dict().items():
        yield Piece(name, tuple(tensor.shape), 0, 0, tensor.view(len(tensor), -1))
