"""From a command line to the config of one start. `train`, `plan` and `batch` all resolve it here, without torch.

A new run takes its preset, the user's files and the overrides. A resume takes the run's saved config instead of the
preset, and a branch takes that of its source, so that only the keys which the user gave can change.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import Checkpoint
from megatrain.checkpoint.identity import read_identity
from megatrain.config import Config, ModelConfig
from megatrain.config.layout import layout_problem
from megatrain.config.loading import ConfigRequest, Tree, flatten, merge, names_config, read_request, validate
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.hf import read_model_config
from megatrain.schema.run import RunConfig
from megatrain.train import changes, init_from, ownership
from megatrain.train.changes import Earlier

Say = Callable[[str], None]
# These belong to one start, and are not kept for the next.
PER_START = ("run.dir", "run.allow_changes", "run.time_limit_minutes", "train.profile")
# A run keeps its layout while that suits the ranks. If it does not, these go first, and then all of the layout.
CUTS = tuple(f"parallel.{key}" for key in ("tp", "ep", "pp", "schedule", "split", "shard_size"))
LAYOUT = ("parallel.", "train.micro_batch_size")
MOST_SAMPLES = 2**62


@dataclass(frozen=True)
class Resolved:
    config: Config
    request: ConfigRequest
    earlier: Earlier | None
    """The run that the folder holds already."""
    source: init_from.SourceModel | None
    """What `train.resume_from` or `train.init_from` names, unless the run has a checkpoint of its own by now."""
    preset: str | None
    """The preset that the run was built on, if that is known."""

    @property
    def run_dir(self) -> Path:
        return expand_home(self.config.run.dir)

    @property
    def is_branching(self) -> bool:
        return bool(self.source and self.config.train.resume_from)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that training goes on from: the run's newest, or the one that it branches from."""
        if self.source and self.is_branching:
            return self.source.checkpoint
        return self.earlier.checkpoint if self.earlier else None

    def describe_kept(self) -> str:
        """Names the values that come from the run which is continued, where this command alone would give others."""
        if self.earlier or self.is_branching:
            with suppress(UserError):  # the command alone need not be valid
                configs = validate(Config, self.request.tree), self.config
                alone, values = (flatten(config.model_dump(mode="json")) for config in configs)
                keys = [key for key in values if values[key] != alone.get(key) and not key.startswith("model.")]
                kept = " ".join(f"{key}={changes.spell(values[key])}" for key in keys)
                return kept and f"keeping the run's {kept}"
        return ""

    def review(self) -> changes.Changes:
        """The keys that differ from those of the run that is continued. Raises UserError if they may not."""
        if self.earlier:
            ownership.check_owner(self.request, self.run_dir, changes.between(self.earlier.config, self.config))
            return changes.review_resume(self.earlier, self.config)
        return changes.review_branch(self.checkpoint, self.config) if self.checkpoint else {}


def read_command(arguments: Sequence[str]) -> ConfigRequest:
    """CONFIG may also be a run folder, a checkpoint or a published config.json.

    A config that a run saved means that run, wherever its folder lies now.
    """
    saved_in = None
    if names_folder := names_config(arguments) and ((path := expand_home(arguments[0])) / folder.CONFIG).is_file():
        arguments = [str(path / folder.CONFIG), *arguments[1:]]
        saved_in = None if folder.is_checkpoint(path) else path
    request = read_request(arguments, lambda file: read_model_config(file).model_dump(mode="json"))
    if request.file and (run_dir := ownership.run_of(request.file) or saved_in):
        return replace(request, own=merge(request.own, {"run": {"dir": str(run_dir)}}), names_folder=names_folder)
    return request


def resolve(
    request: ConfigRequest, say: Say, ranks: int | None = None, weights: bool = True, anew: bool = False
) -> Resolved:
    """With `ranks`, a saved layout that does not suit them gives way.

    Without `weights`, only the config of a model on the hub is fetched. With `anew`, the folder is taken to be empty.
    """
    run = validate(Config, {"run": request.tree["run"]}).run
    run_dir = expand_home(run.dir)
    earlier = None if anew else changes.find_earlier(run_dir)
    branch_point = flatten(request.given).get("train.resume_from")
    source, preset = None, request.preset or (None if request.file else "tiny")
    if earlier:
        request = _without_what_the_run_saved(request, run_dir)
        config, preset = _continue(request, run, earlier.last_start, run_dir, ranks, say)
        config = _keep_checkpoints(config, request, earlier.last_start, run_dir, say)
        _explain_newest(request, earlier, say)
    elif isinstance(branch_point, str):
        source = init_from.open_branch_point(branch_point, run_dir)
        assert source.checkpoint is not None
        saved_in = folder.run_folder_of(source.path)
        config, preset = _continue(request, run, source.checkpoint.config, saved_in, ranks, say)
    else:
        config = validate(Config, request.tree)
    checkpoint = source.checkpoint if source else earlier.checkpoint if earlier else None
    if checkpoint and config.train.init_from and checkpoint.config.train.init_from:
        # The checkpoint has all that came from train.init_from, which may be gone by now.
        config = init_from.adopt(config, init_from.SourceModel.of(checkpoint), _given_keys(request), say)
    elif config.train.init_from and not checkpoint:
        source = init_from.open_source(config.train.init_from, weights)
        config = init_from.adopt(config, source, _given_keys(request), say)
        if not config.data.path and "data.path" not in _given_keys(request):
            say("the source gives no data: this run reads the embedded corpus, unless you set data.path")
    elif not (earlier or source):
        _explain_random_weights(request, say)
    if not (earlier or anew):
        _explain_unused_start(request, config, run_dir, say)
    if config.train.samples_before(config.train.steps + 1) > MOST_SAMPLES:
        raise UserError(f"train.steps={config.train.steps} would read more than 2^62 sequences; try fewer steps")
    return Resolved(config, request, earlier, source, preset)


def resolve_to_look_at(request: ConfigRequest, say: Say, weights: bool = True, allow_changes: bool = False) -> Resolved:
    """Resolves and reviews for `plan` and `batch`, which write nothing.

    If no folder was asked for, a default one that happens to hold another run does not stand in their way.
    """
    notes: list[str] = []
    asked_for_folder = "run.dir" in flatten(request.given)
    try:
        resolved = resolve(request, notes.append, weights=weights)
        config = resolved.config.with_keys("run", allow_changes=True) if allow_changes else resolved.config
        changed = replace(resolved, config=config).review()
        is_another = not asked_for_folder and resolved.earlier is not None and "data.path" in changed
    except UserError:
        if asked_for_folder:
            raise
        is_another = True
    if is_another:
        notes = []
        resolved = resolve(request, notes.append, weights=weights, anew=True)
        resolved.review()
        notes.append(f"{resolved.run_dir} holds another run, so add a run.dir to the command")
    for note in notes:
        say(note)
    return resolved


def _without_what_the_run_saved(request: ConfigRequest, run_dir: Path) -> ConfigRequest:
    """Naming a run's folder asks for that run, and not for the layout or the time limit of its last start.

    A checkpoint's config may be older than the run's, so none of it counts. The run's own may have been edited.
    """
    own = flatten(request.own)
    if not (request.names_folder and request.file and Path(own["run.dir"]).resolve() == run_dir.resolve()):
        return request
    if folder.is_checkpoint(request.file.parent):
        return replace(request, own={"run": {"dir": own["run.dir"]}})
    last_start = (*LAYOUT, "run.time_limit_minutes", "train.profile")
    return replace(request, own=_nested({key: value for key, value in own.items() if not key.startswith(last_start)}))


def _continue(
    request: ConfigRequest, run: RunConfig, saved: Config, saved_in: Path | None, ranks: int | None, say: Say
) -> tuple[Config, str | None]:
    """The saved config under the keys that the user gave, and the preset that the result is built on."""
    identity = read_identity(saved_in) if saved_in else None
    preset = identity.preset if identity else None
    given = _given_keys(request)
    # Naming only a preset or a file may well mean a new experiment, whose default folder happens to be taken.
    means_this_run = run.allow_changes or bool({"run.dir", "train.resume_from"} & given)
    kept = {key: value for key, value in flatten(saved.model_dump(mode="json")).items() if key not in PER_START}
    if not means_this_run or (request.preset and preset and request.preset != preset):
        kept = {key: value for key, value in kept.items() if changes.is_free(key) and not key.startswith("data.")}
    elif saved.train.init_from or (request.preset and not preset):
        # The shape is then the source's, which `init_from.adopt` restores, or the preset's, which must match.
        kept = {key: value for key, value in kept.items() if not key.startswith("model.")}
    return _with_layout(request, kept, saved.model, ranks, say), request.preset or preset


def _with_layout(request: ConfigRequest, kept: Tree, model: ModelConfig, ranks: int | None, say: Say) -> Config:
    """The layout must suit the run's `model`, which under `train.init_from` the config does not have yet."""

    def without(prefixes: tuple[str, ...]) -> Config:
        tree = _nested({key: value for key, value in kept.items() if not key.startswith(prefixes)})
        # A complete saved model leaves no room for a preset's keys, nor for their other spellings.
        defaults = {name: keys for name, keys in request.defaults.items() if name != "model" or name not in tree}
        return validate(Config, merge(defaults, tree, request.given))

    for dropped in ((), CUTS, LAYOUT):
        with suppress(UserError):
            config = without(dropped)
            if ranks is None or not layout_problem(config.model_copy(update={"model": model}), ranks):
                if dropped:
                    say("the run's last layout does not suit this start, which takes the command's own")
                return config
    try:
        return without(())
    except UserError as error:
        names = set(re.findall(r"\w+", str(error)))
        blamed = [key for key in kept.keys() - flatten(request.given).keys() if key.rpartition(".")[2] in names]
        defaults = flatten(Config().model_dump(mode="json"))
        undo = [f"{key}={changes.spell(defaults.get(key))}" for key in sorted(blamed) if kept[key] != defaults.get(key)]
        hint = f". Keys that you do not give keep the run's values; to drop them, give {' '.join(undo)}" if undo else ""
        raise UserError(f"{error}{hint}") from None


def _keep_checkpoints(config: Config, request: ConfigRequest, saved: Config, run_dir: Path, say: Say) -> Config:
    """A file may be older than an override of `checkpoint.keep`, so it cannot by itself have checkpoints deleted."""
    keep, was = config.checkpoint.keep, saved.checkpoint.keep
    would_delete = keep < was and bool(folder.list_checkpoints(run_dir))  # now, or as newer ones are saved
    if would_delete and "checkpoint.keep" not in flatten(request.overrides):
        say(f"checkpoint.keep stays {was}; to delete checkpoints, give checkpoint.keep={keep} on the command line")
        return config.with_keys("checkpoint", keep=was)
    return config


def _explain_newest(request: ConfigRequest, earlier: Earlier, say: Say) -> None:
    """Naming an older checkpoint's config is easily taken to go back to that checkpoint."""
    named = request.file.parent if request.file else None
    if named and earlier.checkpoint and folder.is_checkpoint(named) and not named.samefile(earlier.checkpoint.path):
        say(f"a run resumes its newest checkpoint; to go on from {named}, give it as train.resume_from")


def _explain_unused_start(request: ConfigRequest, config: Config, run_dir: Path, say: Say) -> None:
    """A start that ended before its first step may have failed over a key, so its config is not kept.

    It may as well have been killed, and then the user takes this start for a resume.
    """
    if not (folder.is_run_folder(run_dir) and (run_dir / folder.CONFIG).is_file()):
        return
    with suppress(UserError):
        changed = changes.between(folder.read_saved_config(run_dir / folder.CONFIG), config)
        given = {*_given_keys(request), *PER_START}
        if lost := [f"{key}={changes.spell(was)}" for key, (was, _) in changed.items() if key not in given]:
            say(
                f"warning: the last start in {run_dir} ended before its first step, so this is a new run and not a "
                f"resume. It does not keep {' '.join(lost)}"
            )


def _explain_random_weights(request: ConfigRequest, say: Say) -> None:
    """A config that lies beside weights is easily taken to bring them along."""
    if not request.file:
        return
    beside = request.file.parent
    if request.file.name == folder.CONFIG and folder.find_checkpoint(beside):
        say(f"this run starts from random weights; to go on from those in {beside}, add train.resume_from={beside}")
    elif request.file.suffix == ".json" and any(beside.glob("*.safetensors")):
        say(f"this run starts from random weights; to start from those in {beside}, add train.init_from={beside}")


def _given_keys(request: ConfigRequest) -> set[str]:
    """Dotted, and with transformers' other spellings turned into ours."""
    spellings = {
        "model.num_mtp_layers": "model.num_nextn_predict_layers",
        "model.rope_theta": "model.rope_parameters.rope_theta",
        "model.rope_scaling.type": "model.rope_parameters.rope_type",
    }
    return {spellings.get(key, key.replace(".rope_scaling.", ".rope_parameters.")) for key in flatten(request.given)}


def _nested(dotted: Tree) -> Tree:
    tree: Tree = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        section = tree
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return tree
