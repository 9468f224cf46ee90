"""Presents the mean of several saved models as one more, which `export` then writes a few rows at a time.

A few rows of one tensor are held at a time, however large the models are.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from megatrain.config.loading import flatten
from megatrain.errors import UserError
from megatrain.files import digest
from megatrain.infer.export import origin_of
from megatrain.infer.saved import SavedModel
from megatrain.model.pieces import Piece, PieceReader
from megatrain.spec.model import model_spec

HARMLESS_KEYS = ("initializer_range", "max_position_embeddings")  # no weight's meaning depends on them


class MeanReader(PieceReader):
    """Reads the mean of the models' tensors. It is summed in FP64, so the mean of equal values is that value."""

    def __init__(self, models: Sequence[SavedModel]) -> None:
        self.readers = [model.tensors for model in models]
        self.folder, self.shapes = self.readers[0].folder, self.readers[0].shapes
        self.parameters = model_spec(models[0].model).parameters

    def fill(self, piece: Piece) -> None:
        total = torch.zeros_like(piece.data, dtype=torch.float64)
        for count, reader in enumerate(self.readers):
            reader.fill(piece)
            if not piece.data.isfinite().all():
                raise UserError(f"{piece.name} in {reader.folder} holds NaN or infinite values; leave that model out")
            if self.parameters[piece.name].holds_ids and not torch.equal(total, piece.data.double() * count):
                raise UserError(f"{piece.name} is a table of ids, and differs in {self.folder} and {reader.folder}")
            total += piece.data
        piece.data.copy_(total.div_(len(self.readers)))


def mean_of(models: Sequence[SavedModel]) -> tuple[SavedModel, str]:
    """Returns the mean, with the last model's settings and tokenizer, and its `origin` for `export`."""
    last, paths = models[-1], [model.path.resolve() for model in models]
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise UserError(
            f"{repeated[0]} is given twice, and would count twice. A run folder means its newest checkpoint"
        )
    wanted, tokenizer = flatten(last.model.model_dump(mode="json")), last.tokenizer().fingerprint
    for model in models[:-1]:
        found = flatten(model.model.model_dump(mode="json"))
        keys = [key for key in wanted | found if found.get(key) != wanted.get(key) and key not in HARMLESS_KEYS]
        if keys:
            lines = "".join(f"\n  model.{key}: {found.get(key)} and {wanted.get(key)}" for key in keys)
            raise UserError(f"{model.path} and {last.path} are different models, and have no mean:{lines}")
        if model.tokenizer().fingerprint != tokenizer:
            raise UserError(f"{model.path} and {last.path} have different tokenizers, so their embeddings have no mean")
    origin = digest("mean", sorted((origin_of(model), str(path)) for model, path in zip(models, paths, strict=True)))
    return replace(last, tensors=MeanReader(models)), origin
