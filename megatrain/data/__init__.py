"""Text to tokens, and tokens to samples. Nothing here imports torch."""

from collections.abc import Iterator, Sequence

import numpy as np

from megatrain.data.inputs.duplicates import leave_out_copies
from megatrain.data.inputs.find import find_inputs
from megatrain.data.inputs.readers import read_texts
from megatrain.data.loader.corpus import Corpus
from megatrain.data.loader.open_corpus import open_corpus
from megatrain.data.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Corpus", "Tokenizer", "load_tokenizer", "open_corpus", "tokenize_documents"]


def tokenize_documents(
    inputs: Sequence[str],
    tokenizer: Tokenizer,
    text_field: str = "text",
    split_on: str | None = None,
    quoting: str | None = None,
) -> Iterator[np.ndarray]:
    """Each document of any `prepare` inputs as training would see it, separator included. Nothing is written.

    It serves to score text, so test and validation splits are read too.
    """
    found = leave_out_copies(find_inputs(inputs, text_field, split_on, quoting, with_held_out=True))
    return map(tokenizer.encode_document, read_texts(found.parts))
