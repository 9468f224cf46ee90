"""Opens a run folder, a checkpoint, a Hugging Face folder or a hub name, without reading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import Checkpoint, find_checkpoint, open_checkpoint
from megatrain.config import Config, ModelConfig
from megatrain.config.loading import validate
from megatrain.data import Tokenizer, load_tokenizer
from megatrain.errors import UserError
from megatrain.files import read_json
from megatrain.hf.config import CONFIG, is_hf_folder, local_model
from megatrain.hf.reader import HfReader
from megatrain.model.pieces import PieceReader
from megatrain.schema.data import DataConfig
from megatrain.schema.precision import PrecisionConfig


@dataclass(frozen=True)
class Saved:
    """A model on disk. No weight has been read yet."""

    path: Path
    model: ModelConfig
    precision: PrecisionConfig
    tensors: PieceReader
    checkpoint: Checkpoint | None
    """None for a Hugging Face folder."""

    @property
    def run(self) -> Config | None:
        """How it was trained, unless it is a Hugging Face folder."""
        return self.checkpoint.config if self.checkpoint else None

    @property
    def trained_on(self) -> dict[str, Any]:
        """`seq_len` and `mask_documents`, if they are known. An export keeps them, so that it is scored alike."""
        data = self.run.data if self.run else validate(DataConfig, read_json(self.path / CONFIG).get("trained_on", {}))
        return data.model_dump(include={"seq_len", "mask_documents"}, exclude_unset=not self.run)

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.path)
        if tokenizer.vocab_size > self.model.vocab:
            raise UserError(
                f"the tokenizer in {self.path} has {tokenizer.vocab_size:,} tokens, but the model's vocab_size is "
                f"{self.model.vocab:,}; put the model's own tokenizer there"
            )
        return tokenizer


def open_model(path: str | Path, backend: str = "auto") -> Saved:
    """`backend` is for this machine. The one that trained the model has no say here."""
    folder = local_model(path)
    if found := find_checkpoint(folder):
        checkpoint = open_checkpoint(found)
        precision = checkpoint.config.precision.at_step(checkpoint.step).replace(backend=backend)
        return Saved(found, checkpoint.config.model, precision, checkpoint.tensors, checkpoint)
    if is_hf_folder(folder):
        reader = HfReader(folder)
        return Saved(folder, reader.config, reader.precision.replace(backend=backend), reader, None)
    if (folder / "config.yaml").is_file():
        raise UserError(f"{folder} has no checkpoint yet; train it further, or lower checkpoint.every")
    problem = "is not a folder" if folder.is_file() else "holds no model" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {problem}; give a run folder, a checkpoint, a Hugging Face folder or a hub name")
