"""Loads the weights that `train.init_from` names into a trainer, and initialises the parts that they lack.

The source is a checkpoint or a Hugging Face folder, on any layout, and each rank reads only its share. It may lack MTP
modules, and parts that a layer's spec declares as an `addition`. Any other missing tensor is an error.
"""

from collections.abc import Callable, Collection
from pathlib import Path

from megatrain.checkpoint.folder import find_checkpoint, open_checkpoint
from megatrain.checkpoint.tensors import TensorReader
from megatrain.config import ModelConfig
from megatrain.hf.reader import HfReader
from megatrain.model.initialisation import initialise
from megatrain.spec.model import model_spec
from megatrain.train.trainer import Trainer


def load_weights(trainer: Trainer, path: Path, say: Callable[[str], None]) -> None:
    """Sets this rank's master weights from the model at `path`, and tells the user of each part that is new."""
    model = trainer.config.model
    checkpoint = find_checkpoint(path)
    source = TensorReader(open_checkpoint(checkpoint)) if checkpoint else HfReader(path)
    new = (*_missing_mtp_modules(model, source.shapes, path, say), *_missing_additions(model, source.shapes, path, say))
    for piece in trainer.pieces(moments=False):
        if piece.name.startswith(new):
            initialise(piece, model, trainer.config.run.seed)
        else:
            source.fill(piece)
    trainer.engine.weights_changed()


def _missing_mtp_modules(
    model: ModelConfig, names: Collection[str], path: Path, say: Callable[[str], None]
) -> list[str]:
    """Returns the name prefixes of the MTP modules that a source with these tensors cannot supply."""
    blocks = {int(name.split(".")[1]) for name in names if name.startswith("layers.")}
    if max(blocks) >= model.n_blocks:
        say(f"leaving out the MTP modules of {path} beyond depth {model.num_nextn_predict_layers}")
    has_chain = any(".enorm." in name for name in names)
    if has_chain != (model.mtp_style == "chain"):
        blocks = set()  # modules of the other style are of no use
    missing = [block for block in range(model.num_hidden_layers, model.n_blocks) if block not in blocks]
    for block in missing:
        say(f"{path} has no MTP module for depth {model.depth_of(block)} ({model.mtp_style}); it is newly initialised")
    return [f"layers.{block}." for block in missing]


def _missing_additions(model: ModelConfig, names: Collection[str], path: Path, say: Callable[[str], None]) -> list[str]:
    """Returns the name prefixes of the layers' additions that a source with these tensors has in none of its blocks."""
    blocks_by_addition: dict[tuple[str, str], list[int]] = {}
    for layer in model_spec(model).layers:
        if layer.addition:
            module = f".{layer.path}.{layer.addition.path}."
            blocks_by_addition.setdefault((module, layer.addition.note), []).append(layer.block)
    prefixes = []
    for (module, note), blocks in blocks_by_addition.items():
        if not any(module in name for name in names):
            say(note.format(source=path))
            prefixes += [f"layers.{block}{module}" for block in blocks]
    return prefixes
