"""Divides a source into a training and a validation stream.

Validation gets whole documents from all over the source, so that it resembles the training data and shares no document
with it. Like the order of samples, this choice is part of the format: a change would move text between the two for a
resumed run.
"""

from dataclasses import dataclass, field

import numpy as np

from megatrain.data.loader.packing import Conversations, PackedConversations
from megatrain.data.loader.token_source import TokenSource
from megatrain.data.loader.token_stream import DocumentFinder, Span, TokenStream
from megatrain.errors import UserError

MAX_VALIDATION_TOKENS = 1 << 24
Stream = TokenStream | PackedConversations


@dataclass(frozen=True)
class SourceSplit:
    """The two streams of a source, which together hold each of its tokens once."""

    train: Stream
    validation: Stream
    held_out: list[Span] | list[int]
    """The spans of the source that make up `validation`, or the numbers of its conversations."""
    whole_documents: bool
    """False if validation is just the source's end, as it had no document to spare."""
    notes: list[str] = field(default_factory=list)


def _choose_documents(documents: DocumentFinder, target: int, sample: int) -> list[Span]:
    """Spans of whole documents that have about `target` tokens in all, if the source can spare them."""
    total = documents.tokens
    most = min(total - sample, max(total // 3 + total // 50, 2 * target))
    half_target = max(target // 2, sample)
    candidates = documents.spread(target // 64 + 1)
    held: list[Span] = []
    size = 0
    # A very long document would be most of the validation, so only the second pass takes one, if the first falls short.
    for longest, enough in ((half_target, target), (most, half_target)):
        for start, stop in candidates:
            apart = all(stop <= other_start or other_stop <= start for other_start, other_stop in held)
            if size < enough and apart and stop - start <= min(longest, most - size):
                held.append((start, stop))
                size += stop - start
    return sorted(held)


def _split_conversations(source: TokenSource, seq_len: int, tokens: int) -> SourceSplit:
    conversations = Conversations(source, seq_len)
    held = conversations.held_out(tokens)
    train, validation = PackedConversations(conversations, ~held), PackedConversations(conversations, held)
    if not validation.samples:
        raise UserError(f"{source.name} has too few conversations to hold one out for validation; give it more")
    full = train.tokens / (train.samples * conversations.capacity)
    notes = [f"its conversations are packed into {train.samples:,} samples, which are {full:.1%} full"]
    return SourceSplit(train, validation, np.flatnonzero(held).tolist(), True, notes + conversations.notes)


def split_source(source: TokenSource, seq_len: int, validation_tokens: int | None) -> SourceSplit:
    """Holds out about `validation_tokens`, by default 2% of the source, and leaves each stream at least one sample.

    If every document is too large a share of the source, its end is held out instead.
    """
    documents = DocumentFinder(source.shards)
    total = documents.tokens
    sample = seq_len + 1
    target = max(sample, validation_tokens or min(total // 50, MAX_VALIDATION_TOKENS))
    if source.chat:
        return _split_conversations(source, seq_len, target)
    if total < target + sample:
        raise UserError(
            f"{source.name} has {total:,} tokens and needs {target + sample:,}: {sample:,} for one sequence of "
            f"data.seq_len={seq_len} and {target:,} for validation (data.validation_tokens). Give it more text"
        )
    held = _choose_documents(documents, target, sample)
    whole_documents = sum(stop - start for start, stop in held) >= sample
    if not whole_documents:
        held = [(total - target, total)]
    edges = [0, *(edge for span in held for edge in span), total]
    rest = list(zip(edges[::2], edges[1::2], strict=True))
    return SourceSplit(TokenStream(source.shards, rest), TokenStream(source.shards, held), held, whole_documents)
