"""The config that `plan` works on: the one that `train` would run, as far as that is known without reading the data."""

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
    """The config, and what `train` would say about it."""
    notes: list[str] = []
    resolved = resolve_to_look_at(read_command(arguments), notes.append, weights=False)
    config, notes = resolved.config, [*notes, *filter(None, [resolved.describe_kept()])]
    if tokens := _tokenizer_size(resolved):
        config = with_vocabulary(config, tokens)
    elif config.model.vocab_size and config.model.vocab < config.data.vocab_size and not resolved.source:
        check_vocab_size(config.model.vocab, "model.vocab_size")
    return config, [note if note.endswith(".") else f"{note}." for note in notes]


def _tokenizer_size(resolved: Resolved) -> int | None:
    """None if the tokenizer is yet to be trained, or is not at hand and not needed."""
    config, start = resolved.config, resolved.checkpoint or resolved.source
    if start and tokenizer_file(start.path):
        return prepared_vocabulary(config) or config.model.vocab_size
    if named := config.data.tokenizer:
        path = expand_home(named)
        if path.exists():
            return load_tokenizer(tokenizer_file(path) or path).vocab_size
        return None if config.model.vocab_size else load_tokenizer(named).vocab_size
    return prepared_vocabulary(config) or _size_beside_shards(config)


def _size_beside_shards(config: Config) -> int | None:
    for path in (expand_home(source.path) for source in config.data.sources):
        folder: Path = path if path.is_dir() else path.parent
        if (file := tokenizer_file(folder)) and any(folder.glob("*.idx")):
            return load_tokenizer(file).vocab_size
    return None
