"""Turns raw text into tokens on disk, and tokens on disk into the samples of each training step.

The packages are listed in the order in which data flows through them. Nothing here imports torch.

| Package | Job | Start at |
|---|---|---|
| `inputs` | Finds the files and datasets behind what a user types, and reads their documents | `find.py` |
| `tokenizer` | Loads, runs and saves any tokenizer, behind one class | `interface.py` |
| `prepare` | Tokenizes the inputs into a prepared folder, resumably and on many cores | `folder.py` |
| `shards` | Defines the files of tokens: Megatron's .bin and .idx, flat files, the manifest | `megatron.py` |
| `loader` | Opens a run's sources, holds out validation, and mixes and shuffles samples | `open_corpus.py` |

`file_formats.py` has what several of them need to know about files. These words are used throughout:

- A *document* is one text. Once tokenized, it ends in the *separator*, which is the tokenizer's end-of-text token.
- A *shard* is one file of tokens, and a *source* is the shards behind one entry of `data.path`.
- A *sample* is `seq_len + 1` consecutive tokens of one source, or as many of its whole conversations as fit into those.
- The *corpus* is all of a run's sources, mixed.
- A *stamp* is a file's size and dates, and a *fingerprint* is a short hash that identifies a source by its tokens.
- `earlier_rules` asks for files to be chosen and read as release 0.2 did, so that a run which it began keeps its data.
"""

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
    """Yields the ids of each document of the inputs as training would see it, separator included.

    It takes the inputs and options of `megatrain prepare`, and writes nothing. It serves to score text, so test and
    validation splits are read too.
    """
    found = leave_out_copies(find_inputs(inputs, text_field, split_on, quoting, with_held_out=True))
    return map(tokenizer.encode_document, read_texts(found.parts))
