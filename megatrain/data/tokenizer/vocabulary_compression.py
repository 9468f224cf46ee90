"""Engram's merged vocabulary: tokens that spell nearly the same text share an id."""

import re
import unicodedata

from megatrain.data.tokenizer.interface import Tokenizer


def merge_vocabulary(tokenizer: Tokenizer) -> list[int]:
    """For each id, the merged one. Special tokens and bytes that are not text stay apart."""
    merged: dict[str | int, int] = {}
    texts = (tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    keys = (token if not text or "\ufffd" in text else _normalise(text) for token, text in enumerate(texts))
    return [merged.setdefault(key, len(merged)) for key in keys]


def _normalise(text: str) -> str:
    letters = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
    plain = re.sub(r"[ \t\r\n]+", " ", "".join(c for c in letters if unicodedata.category(c) != "Mn").lower())
    return plain if plain == " " else plain.strip() or text
