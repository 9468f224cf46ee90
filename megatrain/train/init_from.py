"""The model that a run starts from: the weights that `train.init_from` names, or the point where it branches."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatrain.checkpoint.folder import CHECKPOINTS, Checkpoint, find_checkpoint, list_checkpoints, open_checkpoint
from megatrain.checkpoint.identity import run_id
from megatrain.config import Config, ModelConfig
from megatrain.config.loading import flatten, validate
from megatrain.data import Tokenizer, load_tokenizer
from megatrain.data.tokenizer import tokenizer_file
from megatrain.errors import UserError
from megatrain.files import expand_home, read_json
from megatrain.hf import is_hf_folder, local_model, read_model_config
from megatrain.hf.config import CONFIG, read_family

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


@dataclass(frozen=True)
class SourceModel:
    path: Path  # a checkpoint or a Hugging Face folder
    model: ModelConfig
    context: int  # the length of the sequences that it was trained on, as far as that is known
    lacks_router_bias: bool
    checkpoint: Checkpoint | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SourceModel":
        config = checkpoint.config
        unbiased = config.model.scoring_func == "softmax" and not any(config.train.bias_update_speed.values())
        return cls(checkpoint.path, config.model, config.data.seq_len, unbiased, checkpoint)

    def record(self) -> dict[str, Any]:
        saved = {"step": self.checkpoint.step, "run_id": run_id(self.checkpoint)} if self.checkpoint else {}
        return {"path": str(self.path.absolute())} | saved


def open_source(name: str, weights: bool = True) -> SourceModel:
    """Opens `train.init_from`. Without `weights`, only the config of a model on the hub is fetched."""
    path = local_model(name, weights)
    if found := find_checkpoint(path):
        return SourceModel.of(open_checkpoint(found))
    if not is_hf_folder(path):
        wrong = "is not a run with a checkpoint, a checkpoint or a Hugging Face folder"
        raise UserError(f"train.init_from={name} {wrong if path.exists() else 'does not exist'}")
    model, trained_on = read_model_config(path), read_json(path / CONFIG).get("trained_on")
    context = trained_on.get("seq_len") if isinstance(trained_on, dict) else None
    return SourceModel(path, model, context or model.max_position_embeddings, not read_family(path).has_router_bias)


def open_branch_point(name: str, run_dir: Path) -> SourceModel:
    """Opens `train.resume_from`, for a branch in `run_dir`."""
    path = expand_home(name)
    if not (found := find_checkpoint(path)):
        if is_hf_folder(path):
            raise UserError(f"train.resume_from={name} has weights alone; start from them with train.init_from={name}")
        wrong = "is not a checkpoint, or a run that has one" if path.exists() else "does not exist"
        beside = list_checkpoints(path.parent.parent) if path.parent.name == CHECKPOINTS else []
        held = f"; that run has {', '.join(checkpoint.name for checkpoint in beside[-20:])}" if beside else ""
        raise UserError(f"train.resume_from={name} {wrong}{held}")
    if run_dir.resolve().is_relative_to(found.resolve()):
        raise UserError(f"run.dir={run_dir} lies inside the checkpoint {found}; choose a folder outside it")
    return SourceModel.of(open_checkpoint(found))


def tokenizer_of(source: SourceModel, config: Config) -> Tokenizer | None:
    """The tokenizer that the weights were trained with. None if they have none, and the user names it instead."""
    try:
        if not tokenizer_file(source.path):
            raise UserError("it holds none")
        return load_tokenizer(source.path)
    except UserError as error:
        if config.data.tokenizer:
            return None
        raise UserError(
            f"the weights in {source.path} mean nothing without their tokenizer, and {error}; "
            "name the one that they were trained with in data.tokenizer"
        ) from None


def adopt(config: Config, source: SourceModel, given: Collection[str], say: Callable[[str], None]) -> Config:
    """The config with all that it takes from the source. `given` has the dotted keys that the user set."""
    if source.checkpoint and "run.seed" not in given:  # it gives the order in which the unread samples follow
        config = config.with_keys("run", seed=source.checkpoint.config.run.seed)
    if source.lacks_router_bias and "train.bias_update_speed" not in given:
        if any(config.train.bias_update_speed.values()):
            say("train.bias_update_speed is 0, as the source's routers have no bias")
        config = config.with_keys("train", bias_update_speed={1: 0.0})
    ours, model = config.model.model_dump(), source.model.model_dump()
    for key in (*ADJUSTABLE, *(() if source.model.index_topk else ("index_n_heads", "index_head_dim"))):
        if key == "rope_parameters":
            model[key] |= {name: value for name, value in ours[key].items() if f"model.{key}.{name}" in given}
        elif f"model.{key}" in given or (key.startswith("index_") and config.model.index_topk):
            model[key] = ours[key]
    gains_yarn = model["rope_parameters"]["rope_type"] == "yarn" != source.model.rope_parameters.rope_type
    if gains_yarn and "model.rope_parameters.original_max_position_embeddings" not in given:
        model["rope_parameters"]["original_max_position_embeddings"] = source.context
        say(f"model.rope_parameters.original_max_position_embeddings is {source.context}, the source's context")
    for key, value in flatten(ours).items():
        if f"model.{key}" in given and value != (used := flatten(model)[key]):
            say(f"model.{key} is {used}, as in train.init_from, and not {value}")
    return validate(Config, config.model_dump() | {"model": model}).suited_to_model()


def load_weights(trainer: "Trainer", path: Path, say: Callable[[str], None]) -> None:
    """MTP modules that the source lacks are initialised. Each rank reads only its share."""
    from megatrain.hf.reader import HfReader
    from megatrain.model.initialisation import initialise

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
