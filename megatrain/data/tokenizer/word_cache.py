"""Most words recur, so where a tokenizer treats each on its own, it has to encode each only once."""

from array import array
from collections.abc import Callable

import numpy as np


class WordCache(dict[str, bytes]):
    """Remembers the tokens of short words, in bounded memory."""

    def __init__(self, encode_word: Callable[[str], list[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: str) -> bytes:
        tokens = array("i", self._encode_word(word)).tobytes()
        if len(self) >= 1 << 18:
            self.clear()
        if len(word) <= 64:
            self[word] = tokens
        return tokens

    def encode(self, words: list[str]) -> np.ndarray:
        return np.frombuffer(b"".join(map(self.__getitem__, words)), np.int32)
