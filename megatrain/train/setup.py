"""Sets a run up as far as it can before torch is imported: resolves and checks the config, and opens the data.

Each rank does this by itself, before the ranks meet. The cheap checks come first, so that a mistake is refused at once
and not after hours of tokenizing.
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.checkpoint.folder import Checkpoint, run_folder_of
from megatrain.config import Config, with_overrides
from megatrain.config.layout import check_layout
from megatrain.data import Corpus, Tokenizer, load_tokenizer, open_corpus
from megatrain.data.loader.reading_schedule import ReadingSchedule
from megatrain.errors import UserError
from megatrain.parallel.world import host_memory
from megatrain.plan import check_memory
from megatrain.recovery.past_reading import reading_of
from megatrain.recovery.run_folder import check_folder
from megatrain.train import changes, init_from
from megatrain.train.resolve import Resolved, read_command, resolve
from megatrain.train.wandb_log import check_wandb


@dataclass(frozen=True)
class Setup:
    """A command that is ready to run: its config, with `model.vocab_size` settled, and its data."""

    resolved: Resolved
    corpus: Corpus

    @property
    def config(self) -> Config:
        """The config of this start."""
        return self.resolved.config

    @property
    def run_dir(self) -> Path:
        """The folder that `run.dir` names."""
        return self.resolved.run_dir


def set_up(arguments: Sequence[str], ranks: int, say: Callable[[str], None]) -> Setup:
    """Sets up `[CONFIG] [section.key=value ...]` for a job of so many ranks. It tokenizes the data if need be."""
    resolved = resolve(read_command(arguments), say, ranks)
    config = resolved.config
    check_wandb(config)
    check_folder(resolved.run_dir)
    resolved.review()
    check_layout(config, ranks)
    may_have_gpu = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    if config.model.vocab_size and not may_have_gpu:
        check_memory(config, ranks, host_memory(), gpu=False)  # now, and not after hours of preparing data
    corpus = open_data(resolved, say)
    resolved = replace(resolved, config=with_vocabulary(config, corpus.tokenizer.vocab_size))
    resolved.review()  # again, now that the vocabulary can differ too
    return Setup(resolved, corpus)


def open_data(
    resolved: Resolved, say: Callable[[str], None], tokenizer: Tokenizer | None = None, verify: bool = True
) -> Corpus:
    """Opens the run's corpus, set to go on after what the run, or its source, has read.

    `tokenizer` is used if the run has neither a checkpoint nor a source to take one from. Without `verify`, large
    shards are read unverified, which suits a look at a few samples.
    """
    config, checkpoint, source = resolved.config, resolved.checkpoint, resolved.source
    latest = checkpoint or (source.checkpoint if source else None)
    trained_on = latest.state.get("data", {}).get("data.path contents", ()) if latest else ()
    source_run = run_folder_of(source.path) if source and source.checkpoint else None
    if checkpoint is None:
        if source:
            tokenizer = init_from.tokenizer_of(source, config)
        corpus = open_corpus(config, tokenizer, trained_on, source_run, verify)
        corpus.continue_from(_reading_after(source, config, say) if source else ReadingSchedule(), step=1, sample=0)
        return corpus
    tokenizer = _saved_tokenizer(config, checkpoint)
    corpus = open_corpus(config.with_keys("data", tokenizer=None), tokenizer, trained_on, source_run, verify)
    if not resolved.is_branching:
        changes.review_data(checkpoint, corpus, resolved.run_dir)
    elif not any(key.startswith("data.") for key in changes.between(checkpoint.config, config)):
        changes.review_data(checkpoint, corpus, checkpoint.path)
    elif corpus.differences(checkpoint.state, checkpoint.config.train):
        say("the branch has other data: sources that it shares go on where they were, and it is validated on its own")
    corpus.continue_from(reading_of(checkpoint), checkpoint.step + 1, checkpoint.state["next_sample"])
    return corpus


def with_vocabulary(config: Config, tokens: int) -> Config:
    """Returns the config with `model.vocab_size` set, or checked, for a tokenizer of this many tokens."""
    if config.model.vocab_size is None:
        return with_overrides(config, f"model.vocab_size={tokens}")
    if config.model.vocab < tokens:
        raise UserError(
            f"model.vocab_size={config.model.vocab} is less than the tokenizer's; try model.vocab_size={tokens}"
        )
    return config


def _saved_tokenizer(config: Config, checkpoint: Checkpoint) -> Tokenizer:
    """Returns the checkpoint's own tokenizer. `data.tokenizer` is looked at again only if the key has changed."""
    saved = load_tokenizer(checkpoint.path)
    named = config.data.tokenizer
    if named and named != checkpoint.config.data.tokenizer and load_tokenizer(named).fingerprint != saved.fingerprint:
        raise UserError(f"data.tokenizer={named} is not the tokenizer of {checkpoint.path}; leave the key out")
    return saved


def _reading_after(source: init_from.SourceModel, config: Config, say: Callable[[str], None]) -> ReadingSchedule:
    """Returns a schedule that begins with the samples which the model in `train.init_from` has not read."""
    checkpoint = source.checkpoint
    if checkpoint is None or "data" not in checkpoint.state:
        return ReadingSchedule()
    if (checkpoint.config.run.seed, checkpoint.config.data.seq_len) != (config.run.seed, config.data.seq_len):
        say(f"with another run.seed or data.seq_len the data is shuffled anew, whatever {source.path} has read of it")
        return ReadingSchedule()
    return reading_of(checkpoint).for_new_run(checkpoint.state["next_sample"])
