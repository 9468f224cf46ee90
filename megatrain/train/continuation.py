"""Builds the config of a resume or a branch: the run's saved values, under the keys that the user gave.

The saved config takes the place of the preset, so a key that the user does not give keeps the run's value. The
exceptions are the keys that hold for one start only, and a layout that does not suit the ranks of this start.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.identity import read_identity
from megatrain.config import Config, ModelConfig
from megatrain.config.layout import layout_problem
from megatrain.config.loading import ConfigRequest, Tree, flatten, merge, validate
from megatrain.errors import UserError
from megatrain.schema.run import RunConfig
from megatrain.train import changes

Say = Callable[[str], None]
# These belong to one start, and are not kept for the next.
PER_START = ("run.dir", "run.allow_changes", "run.time_limit_minutes", "train.profile")
# A run keeps its layout while that suits the ranks. If it does not, the CUTS go first, and then all of the LAYOUT.
CUTS = tuple(f"parallel.{key}" for key in ("tp", "cp", "ep", "pp", "schedule", "split", "shard_size"))
LAYOUT = ("parallel.", "train.micro_batch_size")
# transformers' other names for some of our keys.
SPELLINGS = {
    "model.num_mtp_layers": "model.num_nextn_predict_layers",
    "model.rope_theta": "model.rope_parameters.rope_theta",
    "model.rope_scaling.type": "model.rope_parameters.rope_type",
}


def given_keys(request: ConfigRequest) -> set[str]:
    """Returns the dotted keys that the user set, in files or as overrides, under our names for them."""
    return {SPELLINGS.get(key, key.replace(".rope_scaling.", ".rope_parameters.")) for key in flatten(request.given)}


def without_what_the_run_saved(request: ConfigRequest, run_dir: Path) -> ConfigRequest:
    """If CONFIG is the run's folder or one of its checkpoints, drops the keys that the user did not mean to give.

    Naming a run's folder asks for that run, and not for the layout or the time limit of its last start. The rest of
    its config counts, as the user may have edited it. A checkpoint's config may be older than the run's, so none of
    that counts.
    """
    own = flatten(request.own)
    if not (request.names_folder and request.file and Path(own["run.dir"]).resolve() == run_dir.resolve()):
        return request
    if folder.is_checkpoint(request.file.parent):
        return replace(request, own={"run": {"dir": own["run.dir"]}})
    return replace(request, own=_nested(_without((*LAYOUT, "run.time_limit_minutes", "train.profile"), own)))


def continued_config(
    request: ConfigRequest, run: RunConfig, saved: Config, saved_in: Path | None, ranks: int | None, say: Say
) -> tuple[Config, str | None]:
    """Returns the `saved` config under the keys that the user gave, and the preset that the result is built on.

    `run` is the request's own `run` section, and `saved_in` the folder of the run that is continued, if it is known.
    """
    identity = read_identity(saved_in) if saved_in else None
    saved_preset = identity.preset if identity else None
    kept = {key: value for key, value in flatten(saved.model_dump(mode="json")).items() if key not in PER_START}
    # Naming only a preset or a file may well mean a new experiment, whose default folder happens to be taken.
    means_this_run = run.allow_changes or bool({"run.dir", "train.resume_from"} & given_keys(request))
    names_another_preset = request.preset and saved_preset and request.preset != saved_preset
    if not means_this_run or names_another_preset:
        # The command must then repeat all that matters, or the review will find that it differs.
        kept = {key: value for key, value in kept.items() if changes.is_free(key) and not key.startswith("data.")}
    elif saved.train.init_from or (request.preset and not saved_preset):
        # The shape is then the source's, which `init_from.adopt` restores, or the preset's, which must match.
        kept = _without(("model.",), kept)
    return _with_suitable_layout(request, kept, saved.model, ranks, say), request.preset or saved_preset


def protect_checkpoints(config: Config, request: ConfigRequest, saved: Config, run_dir: Path, say: Say) -> Config:
    """Lets only the command line lower `checkpoint.keep`, as a file may be older than the override that raised it."""
    keep, was = config.checkpoint.keep, saved.checkpoint.keep
    would_delete = keep < was and bool(folder.list_checkpoints(run_dir))  # now, or as newer ones are saved
    if would_delete and "checkpoint.keep" not in flatten(request.overrides):
        say(f"checkpoint.keep stays {was}; to delete checkpoints, give checkpoint.keep={keep} on the command line")
        return config.with_keys("checkpoint", keep=was)
    return config


def _with_suitable_layout(
    request: ConfigRequest, kept: Tree, model: ModelConfig, ranks: int | None, say: Say
) -> Config:
    """Returns the config with as much of the saved layout as suits the ranks.

    The layout must suit the run's `model`, which under `train.init_from` the config does not have yet.
    """
    for dropped in ((), CUTS, LAYOUT):
        with suppress(UserError):
            config = _combine(request, _without(dropped, kept))
            if ranks is None or not layout_problem(config.model_copy(update={"model": model}), ranks):
                if dropped:
                    say("the run's last layout does not suit this start, which takes the command's own")
                return config
    try:
        return _combine(request, kept)  # its layout, if that is what is wrong, is refused later
    except UserError as error:
        raise UserError(f"{error}{_how_to_drop_kept_keys(str(error), request, kept)}") from None


def _combine(request: ConfigRequest, kept: Tree) -> Config:
    """Returns the config from the request's defaults, the dotted `kept` keys over them, and the given keys on top."""
    saved = _nested(kept)
    # A complete saved model leaves no room for a preset's keys, nor for their other spellings.
    defaults = {name: keys for name, keys in request.defaults.items() if name != "model" or name not in saved}
    return validate(Config, merge(defaults, saved, request.given))


def _how_to_drop_kept_keys(message: str, request: ConfigRequest, kept: Tree) -> str:
    """Returns a hint if an error's message names keys whose values come from the run, and not from the user."""
    words = set(re.findall(r"\w+", message))
    blamed = [key for key in kept.keys() - flatten(request.given).keys() if key.rpartition(".")[2] in words]
    defaults = flatten(Config().model_dump(mode="json"))
    undo = [changes.as_override(key, defaults.get(key)) for key in sorted(blamed) if kept[key] != defaults.get(key)]
    return f". Keys that you do not give keep the run's values; to drop them, give {' '.join(undo)}" if undo else ""


def _without(prefixes: tuple[str, ...], dotted: Tree) -> Tree:
    return {key: value for key, value in dotted.items() if not key.startswith(prefixes)}


def _nested(dotted: Tree) -> Tree:
    """The inverse of `flatten`."""
    tree: Tree = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        section = tree
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return tree
