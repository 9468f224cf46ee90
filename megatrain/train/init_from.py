"""Opens the model that a run starts from: the weights that `train.init_from` names, or the point where it branches.

Under `train.init_from` the source decides the model's shape and the tokenizer, and `adopt` writes that into the run's
config. Only configs are read here, without torch; `initial_weights` loads the tensors.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from megatrain.spec.layer import LAYER_KINDS

# The model keys that a new run may set differently from its source, besides RoPE's and those that a layer allows.
ADJUSTABLE = ("num_nextn_predict_layers", "max_position_embeddings", "initializer_range", "mtp_style")


@dataclass(frozen=True)
class SourceModel:
    """What a new run needs to know of the model that it starts from."""

    path: Path
    """A checkpoint or a Hugging Face folder."""
    model: ModelConfig
    context: int
    """The length of the sequences that it was trained on, as far as that is known."""
    lacks_router_bias: bool
    """Whether its routers were trained without a balancing bias, as DeepSeek-V2's were."""
    checkpoint: Checkpoint | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SourceModel":
        """Describes one of our checkpoints as a source."""
        config = checkpoint.config
        unbiased = config.model.scoring_func == "softmax" and not any(config.train.bias_update_speed.values())
        return cls(checkpoint.path, config.model, config.data.seq_len, unbiased, checkpoint)

    def record(self) -> dict[str, Any]:
        """Returns what `run.json` and the journal say of the source."""
        record: dict[str, Any] = {"path": str(self.path.absolute())}
        if self.checkpoint:
            record |= {"step": self.checkpoint.step, "run_id": run_id(self.checkpoint)}
        return record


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


def open_branch_point(name: str, run_dir: Path) -> Checkpoint:
    """Opens the checkpoint that `train.resume_from` names, for a branch in `run_dir`."""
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
    return open_checkpoint(found)


def tokenizer_of(source: SourceModel, config: Config) -> Tokenizer | None:
    """Returns the tokenizer that the weights were trained with, or None if they have none and the user names it."""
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
    """Returns the config with all that it takes from the source. `given` has the dotted keys that the user set."""
    if source.checkpoint and "run.seed" not in given:  # it gives the order in which the unread samples follow
        config = config.with_keys("run", seed=source.checkpoint.config.run.seed)
    if source.lacks_router_bias and "train.bias_update_speed" not in given:
        if any(config.train.bias_update_speed.values()):
            say("train.bias_update_speed is 0, as the source's routers have no bias")
        config = config.with_keys("train", bias_update_speed={1: 0.0})
    if "data.seq_len" not in given and config.data.seq_len < source.context:
        say(f"data.seq_len is {config.data.seq_len}; set it to use more of the source's context of {source.context}")
    model = _adopt_model(config.model, source, given, say)
    return validate(Config, config.model_dump() | {"model": model}).suited_to_model()


def _adopt_model(
    asked: ModelConfig, source: SourceModel, given: Collection[str], say: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the source's model keys, but for those that the run may set itself. Others that were given are named."""
    asked_keys = asked.model_dump()
    model = source.model.model_dump()
    model |= {key: asked_keys[key] for key in ADJUSTABLE if f"model.{key}" in given}
    for kind in LAYER_KINDS:
        model |= kind.keys_kept_from_run(asked, source.model, given)

    rope = model["rope_parameters"]
    for key, value in asked_keys["rope_parameters"].items():
        if f"model.rope_parameters.{key}" in given:
            rope[key] = value
    gains_scaling = rope["rope_type"] not in ("default", source.model.rope_parameters.rope_type)
    if gains_scaling and "model.rope_parameters.original_max_position_embeddings" not in given:
        rope["original_max_position_embeddings"] = source.context
        say(f"model.rope_parameters.original_max_position_embeddings is {source.context}, the source's context")

    used = flatten(model)
    for key, value in flatten(asked_keys).items():
        if f"model.{key}" in given and value != used[key]:
            say(f"model.{key} is {used[key]}, as in train.init_from, and not {value}")
    return model
