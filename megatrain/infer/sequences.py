"""Supplies the sequences that `eval` scores: a run's validation split, or the text and tokens given as `--data`.

A sequence is an array of up to `seq_len + 1` ids, of which all but the first are targets.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest

import numpy as np

from megatrain.checkpoint.folder import CONFIG, run_folder_of
from megatrain.config import Config
from megatrain.data import Tokenizer, open_corpus, tokenize_documents
from megatrain.data.inputs.duplicates import leave_out_copies
from megatrain.data.inputs.find import Inputs, check_quoting, check_split_on, find_inputs
from megatrain.data.loader.token_source import open_token_source
from megatrain.data.loader.token_stream import TokenStream
from megatrain.errors import UserError
from megatrain.infer.saved import SavedModel


def validation_sequences(saved: SavedModel, tokenizer: Tokenizer, seq_len: int) -> Iterator[np.ndarray]:
    """The run's validation split, in the order that training reads it. Without a run, the embedded corpus's."""
    config = saved.run or Config()
    folder = run_folder_of(saved.path) if saved.run else None
    if saved.run and seq_len != config.data.seq_len:  # it decides what is held out
        raise UserError(f"the validation split is cut for --seq-len {config.data.seq_len}; give --data to use another")
    state = saved.checkpoint.state if saved.checkpoint else {}
    with tempfile.TemporaryDirectory() as scratch:
        # The run may have moved, and only inside it is its text already prepared.
        inside = folder and (folder / CONFIG).is_file() and os.access(folder, os.W_OK)
        cache = str(folder) if inside else scratch
        config = config.with_keys("data", seq_len=seq_len, tokenizer=None).with_keys("run", dir=cache)
        try:
            corpus = open_corpus(config, tokenizer, state.get("data", {}).get("data.path contents", ()), folder)
        except UserError as error:
            raise UserError(f"cannot open the validation split: {error}\nGive --data to score other text") from None
        if "data" in state and (changed := corpus.differences(state, config.train)):
            lines = "".join(f"\n  {key}: was {was}, now {now}" for key, (was, now) in changed.items())
            raise UserError(
                f"{saved.path} was trained on other data than its data.path holds now, so its validation split is "
                f"gone; put that data back, or give --data to score other text:{lines}"
            )
        for index in range(corpus.validation_samples):
            yield corpus.validation([index])[0]


def check_inputs(inputs: Sequence[str], text_field: str, split_on: str | None, quoting: str | None) -> list[str]:
    """Refuses options that suit none of the inputs. Returns lines that say what is left out of each."""
    found = {
        name: open_token_source(name, with_held_out=True)
        or leave_out_copies(find_inputs([name], text_field, split_on, quoting, with_held_out=True))
        for name in inputs
    }
    parts = [part for source in found.values() if isinstance(source, Inputs) for part in source.parts]
    check_split_on(split_on, parts, "--split-on")
    check_quoting(quoting, parts, "--quoting")
    notes = {name: source.notes() if isinstance(source, Inputs) else source.notes for name, source in found.items()}
    return [f"{name}: {note}" for name in notes for note in notes[name]]


def given_sequences(
    inputs: Sequence[str],
    tokenizer: Tokenizer,
    seq_len: int,
    text_field: str,
    split_on: str | None,
    quoting: str | None = None,
) -> Iterator[np.ndarray]:
    """Cuts the inputs' documents, joined end to end as in training, into sequences. The last may be shorter.

    A separator comes first and neighbours overlap by one token, so that every token is a target once.
    """
    rest = np.array([tokenizer.eos_id])
    for name in inputs:
        prepared = _prepared_tokens(name, tokenizer)
        for piece in prepared or tokenize_documents([name], tokenizer, text_field, split_on, quoting):
            rest = np.concatenate([rest, piece])
            while len(rest) > seq_len:
                yield rest[: seq_len + 1]
                rest = rest[seq_len:]
    if len(rest) > 1:
        yield rest


def first_of_each(streams: Sequence[Iterator[np.ndarray]], limit: int) -> Iterator[np.ndarray]:
    """Up to `limit` sequences, taken from the streams in turn, so that a long one does not crowd out the others."""
    if limit < len(streams):
        raise UserError(f"--max-sequences {limit} would leave some --data unscored; try {len(streams)} or more")
    return islice((sequence for turn in zip_longest(*streams) for sequence in turn if sequence is not None), limit)


def _prepared_tokens(name: str, tokenizer: Tokenizer) -> Iterable[np.ndarray] | None:
    """All tokens behind a name, in chunks, or None if the name is one of raw text."""
    if (source := open_token_source(name, with_held_out=True)) is None:
        return None
    mismatch = UserError(f"{name} was prepared with another tokenizer; give its text, or prepare it with the model's")
    if source.tokenizer_hash not in (None, tokenizer.fingerprint):
        raise mismatch
    stream = TokenStream(source.shards, [(0, sum(shard.tokens for shard in source.shards))])
    step = 1 << 16

    def read(start: int) -> np.ndarray:
        piece = np.empty(min(step, stream.tokens - start), np.int64)
        stream.read(start, piece)
        if piece.min() < 0 or piece.max() >= tokenizer.vocab_size:
            raise mismatch
        return piece

    return map(read, range(0, stream.tokens, step))
