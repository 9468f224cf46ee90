"""Turns a command line into the config of one start. `train`, `plan` and `batch` all resolve it here, without torch.

A new run takes its preset, the user's files and the overrides. A resume takes the run's saved config instead of the
preset, and a branch takes that of its source, so that only the keys which the user gave can change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.checkpoint import folder
from megatrain.checkpoint.folder import Checkpoint
from megatrain.checkpoint.identity import Identity, new_identity, settle_identity
from megatrain.config import Config
from megatrain.config.loading import ConfigRequest, flatten, merge, names_config, read_request, validate
from megatrain.config.plugins import import_plugins
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.hf import read_model_config
from megatrain.recovery import ownership
from megatrain.recovery.progress import Progress
from megatrain.recovery.run_folder import EarlierRun, find_earlier_run
from megatrain.train import changes, init_from, notices
from megatrain.train.continuation import continued_config, given_keys, protect_checkpoints, without_what_the_run_saved
from megatrain.train.plugins import named_plugins, refuse_unnamed_plugins

Say = Callable[[str], None]
MOST_SAMPLES = 2**62


@dataclass(frozen=True)
class Resolved:
    """What a command means: its config, and the run or the weights that it goes on from."""

    config: Config
    request: ConfigRequest
    earlier: EarlierRun | None
    """The run that the folder holds already."""
    source: init_from.SourceModel | None
    """What `train.resume_from` or `train.init_from` names, unless the run has a checkpoint of its own by now."""
    preset: str | None
    """The preset that the run was built on, if that is known."""

    @property
    def run_dir(self) -> Path:
        """The folder that `run.dir` names."""
        return expand_home(self.config.run.dir)

    @property
    def is_branching(self) -> bool:
        """Whether this start loads `train.resume_from`. Later starts of a branch are ordinary resumes."""
        return bool(self.source and self.config.train.resume_from)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that training goes on from: the run's newest, or the one that it branches from."""
        if self.source and self.is_branching:
            return self.source.checkpoint
        return self.earlier.checkpoint if self.earlier else None

    def describe_kept(self) -> str:
        """Names the values that come from the run which is continued, where this command alone would give others."""
        if not (self.earlier or self.is_branching):
            return ""
        try:
            alone = flatten(validate(Config, self.request.tree).model_dump(mode="json"))
        except UserError:  # the command alone need not be valid
            return ""
        kept = [
            changes.as_override(key, value)
            for key, value in flatten(self.config.model_dump(mode="json")).items()
            if value != alone.get(key) and not key.startswith("model.")
        ]
        return f"keeping the run's {' '.join(kept)}" if kept else ""

    def review(self) -> changes.Changes:
        """Returns the keys that differ from those of the run that is continued. Raises UserError if they may not."""
        if self.earlier:
            ownership.check_owner(self.request, self.run_dir, changes.between(self.earlier.config, self.config))
            return changes.review_resume(self.earlier, self.config)
        return changes.review_branch(self.checkpoint, self.config) if self.checkpoint else {}

    def identity(self) -> Identity:
        """Returns what `run.json` should say after this start. A new run gets a random id, so only rank 0 asks."""
        request, earlier = self.request, self.earlier
        identity = settle_identity(self.run_dir, earlier.checkpoint) if earlier else new_identity(self.run_dir)
        starters = identity.starters
        names_a_config = request.preset or (request.file and not ownership.run_that_saved(request.file))
        if names_a_config or not (earlier or self.is_branching):
            starters = tuple(dict.fromkeys([*starters, ownership.starter_of(request, self.run_dir)]))
        source = self.source.record() if self.source else identity.source
        return replace(identity, starters=starters, preset=self.preset, source=source)


def read_command(arguments: Sequence[str]) -> ConfigRequest:
    """Reads `[CONFIG] [section.key=value ...]`. CONFIG may also be a run folder, a checkpoint or a config.json.

    A config that a run saved means that run, wherever its folder lies now. The plugins that the user named are
    imported here, since they may add keys.
    """
    named = expand_home(arguments[0]) if names_config(arguments) else None
    names_folder = named is not None and (named / folder.CONFIG).is_file()
    named_run = None
    if named and names_folder:
        arguments = [str(named / folder.CONFIG), *arguments[1:]]
        named_run = None if folder.is_checkpoint(named) else named
    request = read_request(arguments, lambda file: read_model_config(file).model_dump(mode="json"))
    import_plugins(named_plugins(replace(request, names_folder=names_folder)))
    if request.file and (run_dir := ownership.run_that_saved(request.file) or named_run):
        return replace(request, own=merge(request.own, {"run": {"dir": str(run_dir)}}), names_folder=names_folder)
    return request


def resolve(
    request: ConfigRequest, say: Say, ranks: int | None = None, weights: bool = True, anew: bool = False
) -> Resolved:
    """Works out whether a command resumes a run, branches one or begins one, and with which config.

    With `ranks`, a saved layout that does not suit them gives way. Without `weights`, only the config of a model on the
    hub is fetched. With `anew`, the folder is taken to be empty.
    """
    run = validate(Config, {"run": request.tree["run"]}).run
    refuse_unnamed_plugins(run.plugins, request)
    run_dir = expand_home(run.dir)
    earlier = None if anew else find_earlier_run(run_dir)
    branch_point = flatten(request.given).get("train.resume_from")
    source = None
    checkpoint = None
    if earlier:
        checkpoint = earlier.checkpoint
        request = without_what_the_run_saved(request, run_dir)
        config, preset = continued_config(request, run, earlier.last_start, run_dir, ranks, say)
        config = protect_checkpoints(config, request, earlier.last_start, run_dir, say)
        notices.explain_newest(request, earlier, say)
    elif isinstance(branch_point, str):
        checkpoint = init_from.open_branch_point(branch_point, run_dir)
        source = init_from.SourceModel.of(checkpoint)
        saved_in = folder.run_folder_of(checkpoint.path)
        config, preset = continued_config(request, run, checkpoint.config, saved_in, ranks, say)
    else:
        config = validate(Config, request.tree)
        preset = request.preset or (None if request.file else "tiny")

    refuse_unnamed_plugins(config.run.plugins, request)
    given = given_keys(request)
    if config.train.init_from and checkpoint and checkpoint.config.train.init_from:
        # The checkpoint has all that came from train.init_from, which may be gone by now.
        config = init_from.adopt(config, init_from.SourceModel.of(checkpoint), given, say)
    elif config.train.init_from and not checkpoint:
        source = init_from.open_source(config.train.init_from, weights)
        config = init_from.adopt(config, source, given, say)
        if not config.data.path and "data.path" not in given:
            say("the source gives no data: this run reads the embedded corpus, unless you set data.path")
    elif not (earlier or source):
        notices.explain_random_weights(request, say)

    config = _with_steps_of_budget(config, checkpoint, request)
    if not (earlier or anew):
        notices.explain_unused_start(request, config, run_dir, say)
    if config.train.samples_before(config.train.steps + 1) > MOST_SAMPLES:
        raise UserError(f"train.steps={config.train.steps} would read more than 2^62 sequences; try fewer steps")
    return Resolved(config, request, earlier, source, preset)


def _with_steps_of_budget(config: Config, checkpoint: Checkpoint | None, request: ConfigRequest) -> Config:
    """Sets `train.steps` from `train.tokens`. What a checkpoint has trained on counts, in whatever batches it did."""
    train = config.train
    if train.tokens is None:
        return config
    done = Progress.of(checkpoint) if checkpoint else Progress()
    steps = train.step_that_reaches(-(-train.tokens // config.data.seq_len) - done.trained_samples, done.step)
    # A run's folder holds the steps that its budget took, which the user did not give.
    is_saved = request.names_folder and checkpoint and checkpoint.config.train.steps == train.steps
    if steps != train.steps and "train.steps" in flatten(request.given) and not is_saved:
        raise UserError(
            f"train.tokens={train.tokens} takes {steps} steps, but train.steps is {train.steps}; leave one of them out"
        )
    return config.with_keys("train", steps=steps)


def resolve_to_look_at(request: ConfigRequest, say: Say, weights: bool = True, allow_changes: bool = False) -> Resolved:
    """Resolves and reviews a command for `plan` and `batch`, which write nothing.

    If no folder was asked for, a default one that happens to hold another run does not stand in their way.
    """
    notes: list[str] = []  # held back, as the first attempt may be thrown away
    asked_for_folder = "run.dir" in flatten(request.given)
    try:
        resolved = resolve(request, notes.append, weights=weights)
        config = resolved.config.with_keys("run", allow_changes=True) if allow_changes else resolved.config
        changed = replace(resolved, config=config).review()
        holds_another_run = not asked_for_folder and resolved.earlier is not None and "data.path" in changed
    except UserError:
        if asked_for_folder:
            raise
        holds_another_run = True
    if holds_another_run:
        notes = []
        resolved = resolve(request, notes.append, weights=weights, anew=True)
        resolved.review()
        notes.append(f"{resolved.run_dir} holds another run, so add a run.dir to the command")
    for note in notes:
        say(note)
    return resolved
