"""Trains a tokenizer on a fair sample of the inputs.

It scans up to `SCAN_BYTES` of input, cuts the texts into short excerpts, and keeps an evenly spread few of those.
Nothing is random, so the same inputs always give the same tokenizer.
"""

import heapq
from collections.abc import Iterator, Sequence

from megatrain.data.inputs.parts import InputPart
from megatrain.data.inputs.readers import BATCH_BYTES, read_part
from megatrain.data.tokenizer import Tokenizer
from megatrain.data.tokenizer.sentencepiece_backend import train_sentencepiece
from megatrain.errors import UserError

SCAN_BYTES = 512 << 20
EXCERPT_CHARS = 1024


def _scan(parts: Sequence[InputPart]) -> Iterator[str]:
    """Yields every text or, if the input is larger than `SCAN_BYTES`, an equal share of every stretch of it."""
    total = sum(part.size for part in parts)
    share = SCAN_BYTES / max(total, 1)
    # Each part earns its share of bytes to read. Batches are read whole, and later parts pay for any excess.
    credit = 0.0
    for part in (piece for whole in parts for piece in whole.cut(max(BATCH_BYTES, total // 256))):
        credit += part.size * share
        if credit <= 0 and share < 1:
            continue
        spent = characters = 0
        for batch in read_part(part):
            texts = [text for text in batch.load() if text]
            yield from texts
            characters += sum(map(len, texts))
            spent = batch.position or characters  # A streamed dataset has no position.
            if spent >= credit and share < 1:
                break
        credit -= spent


def sample_texts(parts: Sequence[InputPart], characters: int) -> list[str]:
    """Excerpts of at most this many characters in all, drawn evenly from the texts, whatever files they came in."""
    excerpts = (text[i : i + EXCERPT_CHARS] for text in _scan(parts) for i in range(0, len(text), EXCERPT_CHARS))
    kept: list[tuple[int, str]] = []
    size = 0
    for number, excerpt in enumerate(excerpts):
        # The highest priorities stay. As multiples of the golden ratio, they leave no long gap between excerpts.
        heapq.heappush(kept, (number * 0x9E3779B97F4A7C15 % 2**64, excerpt))
        size += len(excerpt)
        while size > characters:
            size -= len(heapq.heappop(kept)[1])
    return [excerpt for _, excerpt in sorted(kept)]


def train_tokenizer(parts: Sequence[InputPart], vocab_size: int) -> Tokenizer:
    """Trains a sentencepiece BPE tokenizer on 512 characters of the parts for each piece, and on at least 4M."""
    texts = sample_texts(parts, max(4 << 20, 512 * vocab_size))
    if not texts:
        others = " or the other inputs" if len(parts) > 1 else ""
        raise UserError(f"there is no text in {parts[0].path}{others}")
    return Tokenizer(train_sentencepiece(texts, vocab_size))
