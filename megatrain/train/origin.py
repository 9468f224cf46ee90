"""`train.init_from`: starting from the weights of a run, a checkpoint or a Hugging Face folder."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from megatrain.config import Config, ModelConfig
from megatrain.config.loading import flatten, validate
from megatrain.errors import UserError

if TYPE_CHECKING:
    from megatrain.train.trainer import Trainer

# What a new run may set differently from the weights that it starts from.
ADJUSTABLE = (
    "num_nextn_predict_layers",
    "max_position_embeddings",
    "rope_parameters",
    "initializer_range",
    "mtp_style",
    "index_topk",
)


def adopt_shape(config: Config, source: ModelConfig, given: Collection[str], say: Callable[[str], None]) -> Config:
    """The config with the source's model. `given` has the dotted keys that the user set."""
    ours, model = config.model.model_dump(), source.model_dump()
    for key in (*ADJUSTABLE, *(() if source.index_topk else ("index_n_heads", "index_head_dim"))):
        if key == "rope_parameters":
            model[key] |= {name: value for name, value in ours[key].items() if f"model.{key}.{name}" in given}
        elif f"model.{key}" in given or (key.startswith("index_") and config.model.index_topk):
            model[key] = ours[key]
    for key, value in flatten(ours).items():
        if f"model.{key}" in given and value != (used := flatten(model)[key]):
            say(f"model.{key} is {used}, as in train.init_from, and not {value}")
    return validate(Config, config.model_dump() | {"model": model}).suited_to_model()


def load_weights(trainer: "Trainer", path: Path, say: Callable[[str], None]) -> None:
    """MTP modules that the source lacks are initialised. Each rank reads only its share."""
    from megatrain.checkpoint.folder import find_checkpoint, open_checkpoint
    from megatrain.hf.reader import HfReader
    from megatrain.model.pieces import initialise

    found, model = find_checkpoint(path), trainer.config.model
    source = open_checkpoint(found).tensors if found else HfReader(path)
    blocks = {int(name.split(".")[1]) for name in source.shapes if name.startswith("layers.")}
    if max(blocks) >= model.n_blocks:
        say(f"leaving out the MTP modules of {path} beyond depth {model.num_nextn_predict_layers}")
    if any(".eh_proj." in name for name in source.shapes) != (model.mtp_style == "chain"):
        blocks = set()  # modules of the other style are of no use
    new = [block for block in range(model.num_hidden_layers, model.n_blocks) if block not in blocks]
    for block in new:
        say(f"{path} has no MTP module for depth {model.depth_of(block)} ({model.mtp_style}); it is newly initialised")
    no_indexers = not any(".indexer." in name for name in source.shapes)
    if model.index_topk and no_indexers:
        say(f"{path} has dense attention; the indexers are newly initialised, for train.indexer_stage=warmup to train")
    new_blocks = tuple(f"layers.{block}." for block in new)
    for piece in trainer.pieces(moments=False):
        if piece.name.startswith(new_blocks) or (no_indexers and ".indexer." in piece.name):
            initialise(piece, model, trainer.config.run.seed)
        else:
            source.fill(piece)
    trainer.engine.weights_changed()


def describe_source(path: Path) -> tuple[ModelConfig, Path]:
    """The source's model, and the folder that may hold its tokenizer."""
    from megatrain.checkpoint.folder import find_checkpoint, open_checkpoint
    from megatrain.hf import is_hf_folder, read_model_config

    if found := find_checkpoint(path):
        return open_checkpoint(found).config.model, found
    if is_hf_folder(path):
        return read_model_config(path), path
    wrong = "is not a run with a checkpoint, a checkpoint or a Hugging Face folder"
    raise UserError(f"train.init_from={path} {wrong if path.exists() else 'does not exist'}")
