"""Checks that a source's tokens were made by the run's tokenizer.

A prepared folder records its tokenizer's fingerprint, which settles the question. Other programs' shards record
nothing, so some of their documents are read: the ids must be in the vocabulary, and the documents should end in the
separator.
"""

import numpy as np

from megatrain.data.loader.token_source import TokenSource
from megatrain.data.loader.token_stream import DocumentFinder, TokenStream
from megatrain.data.shards.flat import FlatShard
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import UserError


def check_ids(ids: np.ndarray, source: TokenSource, tokenizer: Tokenizer) -> None:
    """Refuses ids from this source that lie outside the vocabulary."""
    if len(wrong := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
        raise UserError(
            f"{source.name} holds the token {wrong[0]}, and the tokenizer has only {tokenizer.vocab_size:,}; "
            "set data.tokenizer to the one that made the data"
        )


def _sample_last_tokens(source: TokenSource, tokenizer: Tokenizer, is_flat: bool) -> list[int]:
    """The last token of each of up to 64 documents spread over the source. The ids before it are checked too."""
    documents = DocumentFinder(source.shards)
    stream = TokenStream(source.shards, [(0, documents.tokens)])
    spans = documents.spread(1)
    if not spans and is_flat and documents.tokens:
        spans = [(0, documents.tokens)]
    last_tokens = []
    for start, stop in spans:
        ids = np.empty(min(stop - start, 1 << 14), np.int64)
        stream.read(stop - len(ids), ids)
        check_ids(ids, source, tokenizer)
        last_tokens.append(int(ids[-1]))
    return last_tokens


def check_tokenizer(source: TokenSource, tokenizer: Tokenizer, origin: str, mask_documents: bool) -> list[str]:
    """Refuses a source that another tokenizer made, and returns a note if that is in doubt.

    `origin` says in an error where the tokenizer came from. This also tells the source's flat shards their separator.
    """
    if source.tokenizer_hash:
        if source.tokenizer_hash != tokenizer.fingerprint:
            raise UserError(
                f"{source.name} was prepared with another tokenizer ({source.tokenizer_hash[:12]}) than that of "
                f"{origin} ({tokenizer.fingerprint[:12]}); prepare it again with that one as --tokenizer"
            )
        return []
    flat = [shard for shard in source.shards if isinstance(shard, FlatShard)]
    for shard in flat:
        if tokenizer.vocab_size > 256**shard.dtype.itemsize:
            raise UserError(
                f"{shard.path} holds {shard.dtype.name} tokens, too narrow for the {tokenizer.vocab_size:,} of "
                f"{origin}; set data.tokenizer to the one that made the data"
            )
        shard.separator = tokenizer.eos_id
    endings = _sample_last_tokens(source, tokenizer, bool(flat))
    # A flat file may end in the middle of a document.
    if set(endings) <= {tokenizer.eos_id} or (flat and tokenizer.eos_id in endings):
        return []
    problem = f"the documents of {source.name} do not end in the tokenizer's separator, {tokenizer.eos_id}"
    # Plain documents may all end in a full stop or a newline, but not in one word.
    if len(endings) >= 8 and len(set(endings)) == 1 and any(map(str.isalnum, tokenizer.decode(endings[:1]))):
        raise UserError(f"{problem}, but in {endings[0]}; set data.tokenizer to the one that made the data")
    if mask_documents:
        advice = "check data.tokenizer" if flat else "write the shards with --append-eod"
        raise UserError(f"{problem}, by which data.mask_documents finds them; {advice}")
    return [f"{problem}; check that this tokenizer made them" if flat else problem]
