"""`megatrain.save`: writes a model that is in memory as a Hugging Face folder, through the code of `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.errors import UserError, did_you_mean
from megatrain.export_formats import EXPORT_FORMATS
from megatrain.files import expand_home
from megatrain.infer.export import export
from megatrain.infer.loading import LoadedModel
from megatrain.infer.saved import SavedModel
from megatrain.model import Model
from megatrain.model.pieces import Piece, PieceReader, whole_pieces


class ModelReader(PieceReader):
    """Reads the present weights of a model that is not sharded."""

    def __init__(self, model: Model, folder: Path) -> None:
        self.folder, self.pieces = folder, {piece.name: piece for piece in whole_pieces(model)}
        self.shapes = {name: piece.shape for name, piece in self.pieces.items()}

    def fill(self, piece: Piece) -> None:
        self.check(piece)
        rows, columns = piece.data.shape
        piece.data.copy_(self.pieces[piece.name].data[piece.row :, piece.column :][:rows, :columns])


@dataclass(frozen=True)
class ModelInMemory(SavedModel):
    """Its `path` is only where the tokenizer lies."""

    data_settings: dict[str, Any]

    @property
    def trained_on(self) -> dict[str, Any]:
        return self.data_settings


def save(model: Model, path: str | Path, format: str = "fp32", tokenizer: str | Path | None = None) -> Path:
    """Writes a model from `megatrain.load`, with its present weights, as a folder that every command takes as MODEL.

    `path` is a new or empty folder, or one to which this same model was saved. `format` is as in `megatrain export`.
    The tokenizer is copied from where the model was loaded, or from the folder `tokenizer`.
    """
    if not isinstance(model, LoadedModel) or model.source is None:
        raise UserError(f"megatrain.save takes a model from megatrain.load, and not a {type(model).__name__}")
    if format not in EXPORT_FORMATS:
        raise UserError(f"format cannot be {format}. {did_you_mean(format, EXPORT_FORMATS)}")
    folder = expand_home(tokenizer or model.source.folder)
    if not folder.is_dir():
        raise UserError(f"{folder} is not there; give tokenizer= a folder with the model's tokenizer, such as its run")
    reader = ModelReader(model, folder)
    if strange := sorted(reader.shapes.keys() ^ model.spec.parameters.keys()):
        raise UserError(f"the model has gained or lost tensors, such as {strange[0]}, so its config no longer fits it")
    out = expand_home(path)
    in_memory = ModelInMemory(folder, model.config, model.settings, reader, None, model.source.trained_on)
    for note in export(in_memory, out, format, origin=model.source.origin).notes:
        print(note)
    return out
