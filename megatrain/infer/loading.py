"""From a run folder, a checkpoint or a Hugging Face folder to a model."""

from pathlib import Path

import torch

from megatrain.infer.saved import open_model
from megatrain.kernels.torch_private import allocate
from megatrain.model import Model
from megatrain.model.pieces import whole_pieces
from megatrain.precision import Precision


def load(path: str | Path, device: str | torch.device | None = None) -> Model:
    """The model of a run folder, checkpoint or Hugging Face folder, in eval mode and in its own precision.

    It is on the CPU unless `device` says otherwise. Its weights are FP32, and can be trained.
    """
    saved, device = open_model(path), torch.device(device or "cpu")
    precision = Precision(saved.precision, device)
    with torch.device("meta"):
        model = Model(saved.model, precision)
    allocate(model, device)
    for piece in whole_pieces(model):
        saved.tensors.fill(piece)
    return model.eval()
