"""Rectangles of whole tensors: the one currency of initialisation, checkpoints, import and export.

Every tensor of the model is a vector or a matrix, and a vector counts as a single column.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.errors import UserError


@dataclass(frozen=True)
class Piece:
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    row: int
    column: int
    data: Tensor  # [rows, columns]; a view, so writing to it sets the owner's values


class PieceReader(ABC):
    """A checkpoint or a Hugging Face folder."""

    folder: Path
    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def fill(self, piece: Piece) -> None: ...

    def check(self, piece: Piece) -> None:
        if piece.name not in self.shapes:
            raise UserError(f"{self.folder} has no tensor {piece.name}")
        if self.shapes[piece.name] != piece.shape:
            raise UserError(f"{piece.name} is {self.shapes[piece.name]} in {self.folder}, but {piece.shape} here")

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A whole tensor, or some of its rows, in FP32."""
        shape = self.shapes[name]
        rows = range(shape[0]) if rows is None else rows
        self.fill(piece := Piece(name, shape, rows.start, 0, torch.empty(len(rows), math.prod(shape[1:]))))
        return piece.data.view(len(rows), *shape[1:])


def whole_pieces(module: nn.Module) -> Iterator[Piece]:
    """The parameters and buffers of a module that is not sharded."""
    for name, tensor in module.state_dict().items():
        yield Piece(name, tuple(tensor.shape), 0, 0, tensor.view(len(tensor), -1))


def initialise(piece: Piece, config: ModelConfig, seed: int, merged_ids: Sequence[int] = ()) -> None:
    """Each value depends only on the seed, the tensor's name and the value's index in the whole tensor.

    `merged_ids` is Engram's vocabulary. An id past its end stands for itself.
    """
    data, kind = piece.data, piece.name.rpartition(".")[2]
    if kind == "merged_ids":
        ids = [*merged_ids, *range(len(merged_ids), piece.shape[0])]
        data[:, 0] = torch.tensor(ids[piece.row : piece.row + len(data)])
        return
    if kind == "A_log":  # delta attention's rates, from 1 to 16
        quantiles = (1 + 15 * _uniform_quantiles()).log()
    elif kind == "dt_bias":  # and its time steps, which softplus gives as 0.001 to 0.1
        quantiles = (0.001 * 100 ** _uniform_quantiles()).expm1().log()
    elif len(piece.shape) == 1 or piece.name.endswith("engram.conv_weight"):
        data.fill_(float(kind == "weight"))
        return
    else:
        deviation = piece.shape[1] ** -0.5 if kind == "conv_weight" else config.initializer_range
        quantiles = _normal_quantiles() * deviation
    key = int.from_bytes(hashlib.sha256(f"{seed}/{piece.name}".encode()).digest()[:8], "little", signed=True)
    quantiles, width = quantiles.float().to(data.device), math.prod(piece.shape[1:])
    columns = piece.column + torch.arange(data.shape[1], device=data.device)
    step = max(1, (1 << (24 if data.is_cuda else 17)) // data.shape[1])
    for start in range(0, len(data), step):
        rows = piece.row + torch.arange(start, min(start + step, len(data)), device=data.device)
        data[start : start + step] = quantiles[_hash16(rows[:, None] * width + columns, key)]


def _uniform_quantiles() -> Tensor:
    return (torch.arange(1 << 16, dtype=torch.float64, device="cpu") + 0.5) / (1 << 16)


@cache
def _normal_quantiles() -> Tensor:
    return torch.special.ndtri(_uniform_quantiles())


def _hash16(index: Tensor, key: int) -> Tensor:
    """The top bits of SplitMix64. Integers and a table give the same weights on every device and torch version."""
    x = index.mul_(0x9E3779B97F4A7C15 - 2**64).add_(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x.bitwise_xor_((x >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor - 2**64)
    return (x >> 48).bitwise_and_(0xFFFF)
