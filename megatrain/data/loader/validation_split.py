"""One source of tokens: its shards, its split into training and validation, and the samples of each."""

from dataclasses import dataclass

from megatrain.data.loader.token_source import TokenSource
from megatrain.data.loader.token_stream import DocumentFinder, Span, TokenStream
from megatrain.errors import UserError

MAX_VALIDATION_TOKENS = 1 << 24


@dataclass(frozen=True)
class SourceSplit:
    train: TokenStream
    validation: TokenStream
    held_out: list[Span]
    whole_documents: bool


def split_source(source: TokenSource, seq_len: int, validation_tokens: int | None) -> SourceSplit:
    """Holds out whole documents from all over the source, or its end if every document is too large a share of it.

    Like the order of samples, this is part of the format.
    """
    documents, sample = DocumentFinder(source.shards), seq_len + 1
    total = documents.tokens
    target = max(sample, validation_tokens or min(total // 50, MAX_VALIDATION_TOKENS))
    if total < target + sample:
        raise UserError(
            f"{source.name} has {total:,} tokens and needs {target + sample:,}: {sample:,} for one sequence of "
            f"data.seq_len={seq_len} and {target:,} for validation (data.validation_tokens). Give it more text"
        )
    most = min(total - sample, max(total // 3 + total // 50, 2 * target))
    candidates = documents.spread(target // 64 + 1)
    held: list[Span] = []
    size = 0
    # A very long document is taken only if the others do not suffice, since it would be most of the validation.
    for longest, enough in ((max(target // 2, sample), target), (most, max(target // 2, sample))):
        for start, stop in candidates:
            apart = all(stop <= other or end <= start for other, end in held)
            if size < enough and apart and stop - start <= min(longest, most - size):
                held.append((start, stop))
                size += stop - start
    held = sorted(held) if size >= sample else [(total - target, total)]
    edges = [0, *(edge for span in held for edge in span), total]
    rest = list(zip(edges[::2], edges[1::2], strict=True))
    return SourceSplit(TokenStream(source.shards, rest), TokenStream(source.shards, held), held, size >= sample)
