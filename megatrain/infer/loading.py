"""`megatrain.load`: from a run folder, a checkpoint or a Hugging Face folder to a model that can be trained."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from megatrain.config import ModelConfig
from megatrain.errors import UserError
from megatrain.infer.saved import open_model
from megatrain.kernels.torch_private import allocate
from megatrain.model import Model
from megatrain.model.pieces import whole_pieces
from megatrain.precision import Precision
from megatrain.precision.choice import checked_backend
from megatrain.schema.precision import PrecisionConfig


class Source(NamedTuple):
    """What `megatrain.save` needs to know of where a model came from."""

    folder: Path
    """It has the tokenizer."""
    trained_on: dict[str, Any]
    """As in `SavedModel`."""
    origin: str
    """Each call of `load` draws its own, so that a model can replace only what it has saved itself."""


class LoadedModel(Model):
    """A model whose back end follows its weights through `to`, `cuda` and `cpu`. It starts on the meta device."""

    def __init__(self, config: ModelConfig, settings: PrecisionConfig, source: Source | None = None) -> None:
        with torch.device("meta") as meta:
            super().__init__(config, Precision(settings, meta))
        self.settings, self.source = settings, source

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every way of moving a module comes through here."""
        super()._apply(fn, recurse)
        if (device := self.head.weight.device) != self.precision.device:
            self.precision.move_to(device, checked_backend(self.settings, self.config, device))
        return self


def load(
    path: str | Path, device: str | torch.device | None = None, backend: Literal["auto", "torch", "triton"] = "auto"
) -> Model:
    """The model of a run folder, checkpoint or Hugging Face folder, in eval mode and in its own precision.

    It is on the CPU unless `device` says otherwise. Its weights are FP32, and can be trained. On a GPU, `auto` takes
    Triton's kernels if they pass their self-check, and TF32 is turned off.
    """
    if backend not in ("auto", "torch", "triton"):
        raise UserError(f"backend={backend!r} must be 'auto', 'torch' or 'triton'")
    saved = open_model(path, backend)
    model = LoadedModel(saved.model, saved.precision, Source(saved.path.absolute(), saved.trained_on, uuid.uuid4().hex))
    allocate(model, torch.device(device or "cpu"))
    for piece in whole_pieces(model):
        saved.tensors.fill(piece)
    return model.eval()
