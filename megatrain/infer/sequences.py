"""Supplies the samples that `eval` scores: a run's validation split, or the text and tokens given as `--data`.

A sample has up to `seq_len + 1` ids. In plain text all but the first are targets, and in conversations the assistant's.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, repeat, zip_longest
from typing import NamedTuple

import numpy as np

from megatrain.checkpoint.folder import CONFIG, run_folder_of
from megatrain.config import Config
from megatrain.data import Corpus, Tokenizer, open_corpus, tokenize_documents
from megatrain.data.inputs.duplicates import leave_out_copies
from megatrain.data.inputs.find import Inputs, check_quoting, check_split_on, find_inputs
from megatrain.data.loader.packing import Conversations, PackedConversations
from megatrain.data.loader.sample_order import permute
from megatrain.data.loader.samples import Sample
from megatrain.data.loader.token_source import TokenSource, open_token_source
from megatrain.data.loader.token_stream import TokenStream
from megatrain.errors import UserError
from megatrain.infer.saved import SavedModel


class EvalSample(NamedTuple):
    """A sample, with the number of its source. One that is not `in_total` counts only toward that source's scores."""

    sample: Sample
    source: int = 0
    in_total: bool = True


@dataclass(frozen=True)
class EvalData:
    """What is to be scored. `samples` can be read once."""

    samples: Iterable[EvalSample]
    seq_len: int
    sources: list[str]
    is_chat: bool = False
    """Whether any source has conversations."""
    notes: list[str] = field(default_factory=list)


@contextmanager
def open_trained_corpus(saved: SavedModel, seq_len: int) -> Iterator[Corpus]:
    """The corpus that a model was trained on. Without a run it is the embedded one, in sequences of `seq_len`."""
    config = saved.run or Config().with_keys("data", seq_len=seq_len)
    folder = run_folder_of(saved.path) if saved.run else None
    state = saved.checkpoint.state if saved.checkpoint else {}
    tokenizer = saved.tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        # The run may have moved, and only inside it is its text already prepared.
        inside = folder and (folder / CONFIG).is_file() and os.access(folder, os.W_OK)
        cache = str(folder) if inside else scratch
        config = config.with_keys("data", tokenizer=None).with_keys("run", dir=cache)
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
        yield corpus


def held_out_data(corpus: Corpus, tokenizer: Tokenizer, seq_len: int, limit: int | None) -> EvalData:
    """A corpus's validation split, in the order that training reads it, for a model with this tokenizer and length.

    Each model is given the same samples. One with another tokenizer gets their text, and one with a shorter context
    gets them in pieces.
    """
    is_foreign = tokenizer.fingerprint != corpus.tokenizer.fingerprint
    if corpus.has_conversations and not tokenizer.same_vocabulary(corpus.tokenizer):
        raise UserError(
            "that run's conversations were prepared with another tokenizer than the model's; "
            "prepare some with the model's, and give those as --data"
        )

    def samples() -> Iterator[EvalSample]:
        for chosen, in_total in zip(corpus.validation_plan(limit or sys.maxsize), (True, False), strict=True):
            for held in chosen:
                sample = corpus.validation_sample(held)
                if is_foreign and sample.documents is None:
                    sample = Sample(_retokenized(sample.tokens, corpus.tokenizer, tokenizer))
                for start in range(0, len(sample.tokens) - 1, seq_len):
                    piece = Sample._make(None if a is None else a[start : start + seq_len + 1] for a in sample)
                    yield EvalSample(piece, held.source, in_total)

    notes = ["the split is tokenized anew for this model, so only bits per byte compare with the run's"] * is_foreign
    return EvalData(samples(), seq_len, corpus.names, corpus.has_conversations, notes)


def _retokenized(ids: np.ndarray, old: Tokenizer, new: Tokenizer) -> np.ndarray:
    """The same stretch of documents in another tokenizer's ids. A character that its edges cut in two is left out."""
    texts = [old.decode(document) for document in np.split(ids, np.flatnonzero(ids == old.eos_id) + 1)]
    texts[0] = texts[0].lstrip("\ufffd")
    texts[-1] = texts[-1].rstrip("\ufffd")
    return np.concatenate([new.encode_document(text) for text in texts])[:-1]


def given_data(
    inputs: Sequence[str],
    tokenizer: Tokenizer,
    seq_len: int,
    limit: int | None,
    reading: tuple[str, str | None, str | None],
) -> EvalData:
    """Each of the inputs as a source. `reading` has the options --text-field, --split-on and --quoting.

    Up to `limit` samples are taken from the sources in turn, so that a long one does not crowd out the others.
    """
    names = list(dict.fromkeys(inputs))
    if limit and limit < len(names):
        raise UserError(f"--max-sequences {limit} would leave some --data unscored; try {len(names)} or more")
    notes = check_inputs(names, *reading)
    is_chat = False
    streams = []
    for number, name in enumerate(names):
        samples: Iterable[Sample]
        if (source := _prepared_source(name, tokenizer)) and source.chat:
            is_chat = True
            conversations = Conversations(source, seq_len)
            notes += [f"{name}: {note}" for note in conversations.notes]
            samples = _shuffled(PackedConversations(conversations))
        else:
            samples = map(Sample, given_sequences([name], tokenizer, seq_len, *reading))
        streams.append(map(EvalSample, samples, repeat(number)))
    in_turn = filter(None, chain.from_iterable(zip_longest(*streams)))
    return EvalData(islice(in_turn, limit), seq_len, names, is_chat, notes)


def _shuffled(packed: PackedConversations) -> Iterator[Sample]:
    """Packing puts the longest conversations first, and any first few samples should be a fair draw."""
    return (packed.read(permute(number, packed.samples, ())) for number in range(packed.samples))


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


def _another_tokenizer(name: str) -> UserError:
    return UserError(f"{name} was prepared with another tokenizer; give its text, or prepare it with the model's")


def _prepared_source(name: str, tokenizer: Tokenizer) -> TokenSource | None:
    """The tokens behind a name, or None if the name is one of raw text."""
    source = open_token_source(name, with_held_out=True)
    if source and source.tokenizer_hash not in (None, tokenizer.fingerprint):
        raise _another_tokenizer(name)
    return source


def _prepared_tokens(name: str, tokenizer: Tokenizer) -> Iterable[np.ndarray] | None:
    """All tokens behind a name, in chunks, or None if the name is one of raw text."""
    if (source := _prepared_source(name, tokenizer)) is None:
        return None
    stream = TokenStream(source.shards, [(0, sum(shard.tokens for shard in source.shards))])
    step = 1 << 16

    def read(start: int) -> np.ndarray:
        piece = np.empty(min(step, stream.tokens - start), np.int64)
        stream.read(start, piece)
        if piece.min() < 0 or piece.max() >= tokenizer.vocab_size:
            raise _another_tokenizer(name)
        return piece

    return map(read, range(0, stream.tokens, step))
