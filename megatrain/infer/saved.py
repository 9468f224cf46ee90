"""Opens a run folder, a checkpoint, a Hugging Face folder or a hub name, without reading its weights.

Each becomes a `SavedModel`, so that evaluation, generation and export need not know which of them the user gave.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import Checkpoint, find_checkpoint, open_checkpoint
from megatrain.checkpoint.tensors import TensorReader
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
class SavedModel:
    """A model on disk. No weight has been read yet."""

    path: Path
    """The checkpoint, or the Hugging Face folder."""
    model: ModelConfig
    precision: PrecisionConfig
    """What to run it in: the recipe of the checkpoint's step, or that of the folder's narrowest tensors."""
    tensors: PieceReader
    """Reads any rectangle of its weights."""
    checkpoint: Checkpoint | None
    """None for a Hugging Face folder."""

    @property
    def run(self) -> Config | None:
        """The config of the run that trained it. None for a Hugging Face folder."""
        return self.checkpoint.config if self.checkpoint else None

    @property
    def trained_on(self) -> dict[str, Any]:
        """The `data.seq_len` and `data.mask_documents` of its training, each only if it is known.

        An export keeps them in its config.json, so that `eval` scores it as it scores the run.
        """
        keys = {"seq_len", "mask_documents"}
        if self.run:
            return self.run.data.model_dump(include=keys)
        stated = validate(DataConfig, read_json(self.path / CONFIG).get("trained_on", {}))
        return stated.model_dump(include=keys, exclude_unset=True)

    def tokenizer(self) -> Tokenizer:
        """Loads the tokenizer that lies with the weights. One with more tokens than the embedding is refused."""
        tokenizer = load_tokenizer(self.path)
        if tokenizer.vocab_size > self.model.vocab:
            raise UserError(
                f"the tokenizer in {self.path} has {tokenizer.vocab_size:,} tokens, but the model's vocab_size is "
                f"{self.model.vocab:,}; put the model's own tokenizer there"
            )
        return tokenizer


def open_model(path: str | Path, backend: str = "auto") -> SavedModel:
    """Opens whatever a command takes as its MODEL. A run folder gives its newest checkpoint, and a hub name is fetched.

    `backend` chooses the kernels on this machine. The back end that trained the model has no say here.
    """
    folder = local_model(path)
    if found := find_checkpoint(folder):
        checkpoint = open_checkpoint(found)
        precision = checkpoint.config.precision.at_step(checkpoint.step).replace(backend=backend)
        return SavedModel(found, checkpoint.config.model, precision, TensorReader(checkpoint), checkpoint)
    if is_hf_folder(folder):
        reader = HfReader(folder)
        return SavedModel(folder, reader.config, reader.precision.replace(backend=backend), reader, None)
    if (folder / "config.yaml").is_file():
        raise UserError(f"{folder} has no checkpoint yet; train it further, or lower checkpoint.every")
    if folder.is_file():
        problem = "is not a folder"
    elif folder.exists():
        problem = "holds no model"
    else:
        problem = "does not exist"
    raise UserError(f"{folder} {problem}; give a run folder, a checkpoint, a Hugging Face folder or a hub name")
