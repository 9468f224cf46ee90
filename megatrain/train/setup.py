"""Everything that can be settled, or refused, before torch is imported."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.checkpoint.folder import run_folder_of
from megatrain.config import Config, with_overrides
from megatrain.config.layout import check_layout
from megatrain.data import Corpus, Tokenizer, load_tokenizer, open_corpus
from megatrain.data.loader.reading_schedule import ReadingSchedule
from megatrain.errors import UserError
from megatrain.parallel.world import host_memory
from megatrain.plan import check_memory
from megatrain.train import changes, init_from
from megatrain.train.past_reading import reading_of
from megatrain.train.resolve import Resolved, read_command, resolve
from megatrain.train.wandb_log import check_wandb


@dataclass(frozen=True)
class Setup:
    resolved: Resolved  # with the vocabulary settled
    corpus: Corpus

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def run_dir(self) -> Path:
        return self.resolved.run_dir


def set_up(arguments: Sequence[str], ranks: int, say: Callable[[str], None]) -> Setup:
    """For `[CONFIG] [section.key=value ...]`."""
    resolved = resolve(read_command(arguments), say, ranks)
    config = resolved.config
    check_wandb(config)
    changes.check_folder(resolved.run_dir)
    resolved.review()
    check_layout(config, ranks)
    if config.model.vocab_size and not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        check_memory(config, ranks, host_memory(), gpu=False)  # now, and not after hours of preparing data
    corpus = open_data(resolved, say)
    resolved = replace(resolved, config=with_vocabulary(config, corpus.tokenizer.vocab_size))
    resolved.review()
    return Setup(resolved, corpus)


def open_data(
    resolved: Resolved, say: Callable[[str], None], tokenizer: Tokenizer | None = None, verify: bool = True
) -> Corpus:
    """The run's corpus, set to go on after what the run, or its source, has read.

    `tokenizer` is used if the run has neither a checkpoint nor a source to take one from. Without `verify`, large
    shards are read unverified, which suits a look at a few samples.
    """
    config, checkpoint, source = resolved.config, resolved.checkpoint, resolved.source
    latest = checkpoint or (source.checkpoint if source else None)
    trained_on = latest.state.get("data", {}).get("data.path contents", ()) if latest else ()
    source_run = run_folder_of(source.path) if source and source.checkpoint else None
    if checkpoint is None:
        corpus = open_corpus(
            config, init_from.tokenizer_of(source, config) if source else tokenizer, trained_on, source_run, verify
        )
        corpus.continue_from(_handed_on(source, config, say) if source else ReadingSchedule(), step=1, sample=0)
        return corpus
    corpus = open_corpus(
        *_with_own_tokenizer(config, checkpoint.config, checkpoint.path), trained_on, source_run, verify
    )
    if not resolved.is_branching:
        changes.review_data(checkpoint, corpus, resolved.run_dir)
    elif not any(key.startswith("data.") for key in changes.between(checkpoint.config, config)):
        changes.review_data(checkpoint, corpus, checkpoint.path)
    elif corpus.differences(checkpoint.state, checkpoint.config.train):
        say("the branch has other data: sources that it shares go on where they were, and it is validated on its own")
    corpus.continue_from(reading_of(checkpoint), checkpoint.step + 1, checkpoint.state["next_sample"])
    return corpus


def with_vocabulary(config: Config, tokens: int) -> Config:
    """Settles `model.vocab_size` for a tokenizer of this many tokens."""
    if config.model.vocab_size is None:
        return with_overrides(config, f"model.vocab_size={tokens}")
    if config.model.vocab < tokens:
        raise UserError(
            f"model.vocab_size={config.model.vocab} is less than the tokenizer's; try model.vocab_size={tokens}"
        )
    return config


def _with_own_tokenizer(config: Config, saved: Config, checkpoint: Path) -> tuple[Config, Tokenizer]:
    """A checkpoint holds its tokenizer, so `data.tokenizer` is only looked at again if it has changed."""
    own, named = load_tokenizer(checkpoint), config.data.tokenizer
    if named and named != saved.data.tokenizer and load_tokenizer(named).fingerprint != own.fingerprint:
        raise UserError(f"data.tokenizer={named} is not the tokenizer of {checkpoint}; leave the key out")
    return config.with_keys("data", tokenizer=None), own


def _handed_on(source: init_from.SourceModel, config: Config, say: Callable[[str], None]) -> ReadingSchedule:
    """Where the source of `train.init_from` had got to in each of its data's sources."""
    checkpoint = source.checkpoint
    if checkpoint is None or "data" not in checkpoint.state:
        return ReadingSchedule()
    if (checkpoint.config.run.seed, checkpoint.config.data.seq_len) != (config.run.seed, config.data.seq_len):
        say(f"with another run.seed or data.seq_len the data is shuffled anew, whatever {source.path} has read of it")
        return ReadingSchedule()
    return reading_of(checkpoint).for_new_run(checkpoint.state["next_sample"])
