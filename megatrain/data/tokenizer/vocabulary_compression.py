"""Vocabulary compression: ids whose texts differ only in case, accents or spacing are merged.

"Apple", " apple" and "äpple" then share one merged id. Each token is decoded by itself and normalised, and tokens with
equal results are merged.
"""

import re
import unicodedata

from megatrain.data.tokenizer.interface import Tokenizer


def merge_vocabulary(tokenizer: Tokenizer) -> list[int]:
    """The merged id of each token id. Merged ids count from 0 in the order of their first token.

    Special tokens, and bytes that are not whole characters, each keep an id of their own.
    """
    merged_by_key: dict[str | int, int] = {}
    merged_ids = []
    for token in range(tokenizer.vocab_size):
        text = tokenizer.decode([token])
        key = _normalise(text) if text and "\ufffd" not in text else token
        merged_ids.append(merged_by_key.setdefault(key, len(merged_by_key)))
    return merged_ids


def _normalise(text: str) -> str:
    """The text in lower case, without accents or outer spaces. Text that is all white space becomes one space."""
    decomposed = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
    unaccented = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")
    plain = re.sub(r"[ \t\r\n]+", " ", unaccented.lower())
    if plain == " ":
        return plain
    # A token of which nothing is left, such as a bare accent, stays itself.
    return plain.strip() or text
