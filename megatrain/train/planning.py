"""Finds the config that `plan` works on: the one that `train` would run, as far as that is known without the data.

The command is resolved as for `train`. The size of the vocabulary then comes from a tokenizer that is at hand, since
training a new one would take too long.
"""

from collections.abc import Sequence
from pathlib import Path

from megatrain.config import Config
from megatrain.data import load_tokenizer
from megatrain.data.tokenizer import tokenizer_file
from megatrain.data.tokenizer.sentencepiece_backend import check_vocab_size
from megatrain.files import expand_home
from megatrain.plan.training import prepared_vocabulary
from megatrain.train.resolve import Resolved, read_command, resolve_to_look_at
from megatrain.train.setup import with_vocabulary


def config_to_plan(arguments: Sequence[str]) -> tuple[Config, list[str]]:
    """Returns the config for `[CONFIG] [section.key=value ...]`, and the sentences that `train` would say about it."""
    notes: list[str] = []
    resolved = resolve_to_look_at(read_command(arguments), notes.append, weights=False)
    config = resolved.config
    if kept := resolved.describe_kept():
        notes.append(kept)
    if tokens := _tokenizer_size(resolved):
        config = with_vocabulary(config, tokens)
    elif config.model.vocab_size and config.model.vocab < config.data.vocab_size and not resolved.source:
        check_vocab_size(config.model.vocab, "model.vocab_size")
    return config, [note if note.endswith(".") else f"{note}." for note in notes]


def _tokenizer_size(resolved: Resolved) -> int | None:
    """Returns the number of tokens, or None if the tokenizer is yet to be trained, or is remote and not needed."""
    config = resolved.config
    start = resolved.checkpoint or resolved.source
    if start and tokenizer_file(start.path):
        return prepared_vocabulary(config) or config.model.vocab_size
    if named := config.data.tokenizer:
        path = expand_home(named)
        if path.exists():
            return load_tokenizer(tokenizer_file(path) or path).vocab_size
        return None if config.model.vocab_size else load_tokenizer(named).vocab_size
    return prepared_vocabulary(config) or _size_beside_shards(config)


def _size_beside_shards(config: Config) -> int | None:
    """Returns the size of a tokenizer that lies beside token files in Megatron's format."""
    for path in (expand_home(source.path) for source in config.data.sources):
        folder: Path = path if path.is_dir() else path.parent
        if (file := tokenizer_file(folder)) and any(folder.glob("*.idx")):
            return load_tokenizer(file).vocab_size
    return None
