"""Holds samples on their way to a `Batch`, whether they are plain text or packed conversations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    """Up to `seq_len + 1` tokens, without padding."""

    tokens: np.ndarray
    documents: np.ndarray | None = None
    """For conversations: the number of the one that each token belongs to."""
    is_target: np.ndarray | None = None
    """For conversations: whether each token is the assistant's."""


class Samples(NamedTuple):
    """B samples of one width, as the arguments of `Batch.from_samples` that have these names."""

    tokens: np.ndarray
    lengths: np.ndarray
    documents: np.ndarray | None
    is_target: np.ndarray | None


def stack_samples(rows: Sequence[Sample], width: int, with_masks: bool, separator: int | None) -> Samples:
    """Pads the rows on the right and stacks them.

    `with_masks` is for data of which some is conversations. Plain rows then get masks too: every token is a target, and
    a row is one document, or is divided after each `separator`.
    """
    tokens = np.empty((len(rows), width), np.int64)
    for padded, row in zip(tokens, rows, strict=True):
        # Padding repeats the sample. A run of one token would all be sent to the same few experts.
        padded[:] = row.tokens if len(row.tokens) == width else np.resize(row.tokens, width)
    lengths = np.array([len(row.tokens) for row in rows], np.int64)
    if not with_masks:
        return Samples(tokens, lengths, None, None)
    documents, is_target = np.empty_like(tokens), np.zeros(tokens.shape, bool)
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        ends = row.tokens == (-1 if separator is None else separator)
        documents[number, :length] = ends.cumsum() - ends if row.documents is None else row.documents
        documents[number, length:] = documents[number, :length].max(initial=0) + 1
        is_target[number, :length] = True if row.is_target is None else row.is_target
    return Samples(tokens, lengths, documents, is_target)
