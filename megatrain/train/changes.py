"""Decides which differences from a run's config a resume or a branch may have.

Each key is of one of three kinds. A fixed key, such as the model's shape, would make it another run, and is refused. A
free key, such as the layout, does not change what is learnt, and goes through. Any other key, such as the learning
rate, needs `run.allow_changes=true` or a branch.
"""

import json
from pathlib import Path
from typing import Any, cast

from megatrain.checkpoint.folder import Checkpoint
from megatrain.config import Config
from megatrain.config.loading import flatten
from megatrain.data import Corpus
from megatrain.errors import UserError
from megatrain.recovery.run_folder import EarlierRun
from megatrain.schema.fields import Section
from megatrain.schema.layer_keys import keys_added_to

# Both lists hold prefixes of dotted keys, and FIXED counts first. Layers may add fixed keys of their own.
FIXED = (
    "model.",
    "run.seed",
    "train.init_from",
    "train.resume_from",
    "train.freeze_trunk",
    "optimizer.name",
    "data.seq_len",
    "data.vocab_size",
    "data.mask_documents",
)
FREE = (
    "run.",
    "data.",  # the data is judged by its contents, in `review_data`
    "parallel.",
    "checkpoint.",
    "recovery.",
    "precision.backend",
    "precision.hardware_scales",
    "train.steps",
    "train.tokens",
    "train.log_every",
    "train.micro_batch_size",
    "train.recompute",
    "train.compile",
    "train.cuda_graphs",
    "train.profile",
    "train.validate_every",
    "train.validation_sequences",
)
JUMP = 2  # the factor by which the learning rate must change to count as a jump

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each dotted key that differs."""


def fixed_prefixes() -> tuple[str, ...]:
    """Returns FIXED, and the keys that the registered layers declare as fixed."""
    of_layers = [
        f"{section}.{name}"
        for section, field in Config.model_fields.items()
        for keys in keys_added_to(cast(type[Section], field.annotation))
        for name in keys.fixed
    ]
    return *FIXED, *of_layers


def is_free(key: str) -> bool:
    """Whether a resume may change this dotted key without permission."""
    return key.startswith(FREE) and not key.startswith(fixed_prefixes())


def between(was: Config, now: Config) -> Changes:
    """Returns the keys that differ between two configs. A vocabulary that is not settled yet is no difference."""
    now = now.with_keys("model", vocab_size=now.model.vocab_size or was.model.vocab_size)
    before, after = flatten(was.model_dump()), flatten(now.model_dump())
    changes = {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}
    changes.pop("run.allow_changes", None)
    return changes


def review_resume(earlier: EarlierRun, config: Config) -> Changes:
    """Returns the keys in which `config` differs from the earlier run. Raises UserError if it may not resume it."""
    run_dir, checkpoint = config.run.dir, earlier.checkpoint
    changes = between(earlier.config, config)
    another = f"{run_dir} holds another run; set run.dir to a new folder"
    branch = f"set run.dir to a new folder, with train.resume_from={run_dir} to go on from this run"
    if "train.resume_from" in changes and config.train.resume_from:
        raise UserError(f"a branch needs a folder of its own, and {run_dir} holds a run; set run.dir to a new folder")
    # Without a checkpoint there is no record of the data's contents, so its keys have to do.
    fixed = fixed_prefixes() if checkpoint else (*fixed_prefixes(), "data.")
    _refuse_any(_starting_with(fixed, changes), f"{another}, or undo")
    if checkpoint and checkpoint.step > config.train.steps:
        raise UserError(
            f"{run_dir} is at step {checkpoint.step}, past train.steps={config.train.steps}; "
            f"set run.dir to a new folder, or train.steps to {checkpoint.step} or more"
        )
    need_permission = {key: change for key, change in changes.items() if not key.startswith(FREE)}
    if checkpoint and checkpoint.step == config.train.steps:
        _refuse_any(need_permission, f"{run_dir} holds a finished run; {branch}; or undo")
    if not config.run.allow_changes:
        _refuse_any(need_permission, f"{another}, or add run.allow_changes=true to resume it with these changes")
        if checkpoint and (jump := rate_jump(checkpoint, config)):
            raise UserError(
                f"with train.steps={config.train.steps} in place of {earlier.config.train.steps}, {jump}. "
                f"Add run.allow_changes=true if you mean that, or {branch} under another schedule"
            )
    return changes


def review_branch(source: Checkpoint, config: Config) -> Changes:
    """Returns the keys in which a branch differs from its source. Raises UserError if it may not branch there.

    A branch puts nothing at risk, so it may change all that a resume may, and needs no permission.
    """
    changes = between(source.config, config)
    for key in ("run.dir", "train.resume_from"):
        changes.pop(key, None)
    if "train.init_from" in changes and config.train.init_from:
        raise UserError(
            f"train.init_from={config.train.init_from} and train.resume_from={config.train.resume_from} are two places "
            "to start from; leave one out, or set it to null"
        )
    _refuse_any(
        _starting_with((*fixed_prefixes(), "data.validation_tokens"), changes),
        f"a branch of {source.path} keeps these; start from its weights with train.init_from, or undo",
    )
    if source.step >= config.train.steps:
        raise UserError(
            f"{source.path} is at step {source.step}, which leaves nothing of train.steps={config.train.steps}; "
            "raise train.steps, or branch from an earlier checkpoint"
        )
    return changes


def rate_jump(checkpoint: Checkpoint, config: Config) -> str | None:
    """Describes how the new config moves the learning rate of the next step, if it moves it by more than JUMP."""
    step = checkpoint.step + 1
    was = checkpoint.config.optimizer.lr_at(step, checkpoint.config.train.steps)
    now = config.optimizer.lr_at(step, config.train.steps)
    if step <= config.train.steps and max(was, now) > JUMP * min(was, now):
        return f"the learning rate jumps from {was:.3g} to {now:.3g} at step {step}"
    return None


def review_loss_terms(checkpoint: Checkpoint, config: Config, terms: list[str], is_branching: bool) -> None:
    """Raises UserError if a start without permission loses a callback's loss term, or a resume gains one."""
    before = checkpoint.state.get("loss_terms", [])
    lost, gained = set(before) - set(terms), set(terms) - set(before)
    if (lost or (gained and not is_branching)) and not config.run.allow_changes:
        raise UserError(
            f"{checkpoint.path} was trained with the callbacks' loss terms {before}, and this start has {terms}. Give "
            "it the same callbacks, or add run.allow_changes=true"
        )


def review_data(checkpoint: Checkpoint, corpus: Corpus, trained: Path) -> None:
    """Raises UserError unless the corpus holds the samples that the checkpoint has read.

    `trained` is the run or the checkpoint that the error names.
    """
    _refuse_any(
        corpus.differences(checkpoint.state, checkpoint.config.train),
        f"{trained} was trained on other data; give it the same, or to go on with this data set run.dir to a new "
        f"folder, with train.resume_from={trained} and data.path",
    )


def describe(changes: Changes) -> str:
    """Returns an indented line for each change, to be appended to a message."""
    return "".join(f"\n  {key}: was {old}, now {new}" for key, (old, new) in changes.items())


def as_override(key: str, value: Any) -> str:
    """Returns `key=value`, as the user would type it."""
    text = value if isinstance(value, str) else json.dumps(value, separators=(", ", ": ")).replace('"', "")
    return f"{key}={text}"


def _starting_with(prefixes: tuple[str, ...], changes: Changes) -> Changes:
    return {key: change for key, change in changes.items() if key.startswith(prefixes)}


def _refuse_any(changes: Changes, message: str) -> None:
    if changes:
        raise UserError(f"{message}:{describe(changes)}")
