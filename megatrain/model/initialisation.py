"""Initial weights that do not depend on the layout.

Each value depends only on the seed, the tensor's name and the value's index in the whole tensor: a hash of these picks
one of 65,536 quantiles of the tensor's distribution. So a rank fills just the pieces that it holds, and since only
integers and a table are involved, every device and version of torch gives the same weights.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from megatrain.config import ModelConfig
from megatrain.model.pieces import Piece
from megatrain.spec.model import model_spec
from megatrain.spec.parameters import Constant, DistinctIds, Initialiser, MergedVocabulary, Normal, Quantiles

MergedIds = Callable[[], Sequence[int]]
"""Gives the merged id of each of the tokenizer's tokens. It is called only if the model has a use for them."""
HASHED_AT_ONCE_ON_CPU, HASHED_AT_ONCE_ON_GPU = 1 << 17, 1 << 24


def initialise(piece: Piece, config: ModelConfig, seed: int, merged_ids: MergedIds = tuple) -> None:
    """Fills a piece of one of the model's tensors as its spec says."""
    fill(piece, model_spec(config).parameters[piece.name].init, seed, merged_ids)


def fill(piece: Piece, init: Initialiser, seed: int, merged_ids: MergedIds = tuple) -> None:
    match init:
        case Constant(value):
            piece.data.fill_(value)
        case Normal(std):
            _draw(piece, _normal_quantiles() * std, seed)
        case Quantiles(inverse_cdf):
            _draw(piece, inverse_cdf(_probabilities()), seed)
        case DistinctIds(below):
            _draw_distinct(piece, below, seed)
        case MergedVocabulary():
            known = merged_ids()
            ids = [*known, *range(len(known), piece.shape[0])]  # an id that the tokenizer lacks stands for itself
            piece.data[:, 0] = torch.tensor(ids[piece.row : piece.row + len(piece.data)])


def _draw(piece: Piece, quantiles: Tensor, seed: int) -> None:
    data, whole_width = piece.data, piece.whole_columns
    key = _key(seed, piece.name)
    quantiles = quantiles.float().to(data.device)
    columns = piece.column + torch.arange(data.shape[1], device=data.device)
    step = max(1, (HASHED_AT_ONCE_ON_GPU if data.is_cuda else HASHED_AT_ONCE_ON_CPU) // data.shape[1])
    for start in range(0, len(data), step):
        rows = piece.row + torch.arange(start, min(start + step, len(data)), device=data.device)
        data[start : start + step] = quantiles[_hash16(rows[:, None] * whole_width + columns, key)]


def _draw_distinct(piece: Piece, below: int, seed: int) -> None:
    """Floyd's sampling, for all rows at once: each draw reaches one id further, and takes that id if it is a repeat."""
    data, count = piece.data, piece.whole_columns
    rows = piece.row + torch.arange(len(data), device=data.device)
    ids = rows.new_empty(len(data), count)
    for column, newest in enumerate(range(below - count, below)):
        draw = _hash16(rows * count + column, _key(seed, piece.name)) * (newest + 1) >> 16
        ids[:, column] = draw.masked_fill((ids[:, :column] == draw[:, None]).any(1), newest)
    data.copy_(ids[:, piece.column : piece.column + data.shape[1]])


def _key(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8], "little", signed=True)


def _probabilities() -> Tensor:
    """The middles of 2¹⁶ equal intervals from 0 to 1."""
    return (torch.arange(1 << 16, dtype=torch.float64, device="cpu") + 0.5) / (1 << 16)


@cache
def _normal_quantiles() -> Tensor:
    return torch.special.ndtri(_probabilities())


def _hash16(index: Tensor, key: int) -> Tensor:
    """The top 16 bits of SplitMix64, in torch's signed integers. It overwrites `index`."""
    x = index.mul_(0x9E3779B97F4A7C15 - 2**64).add_(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x.bitwise_xor_((x >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor - 2**64)
    return (x >> 48).bitwise_and_(0xFFFF)
