"""Caches the ids of words. Most words recur, so a tokenizer that treats each by itself need encode it only once."""

from array import array
from collections.abc import Callable

import numpy as np

MAX_WORDS = 1 << 18
MAX_WORD_CHARS = 64


class WordCache(dict[str, bytes]):
    """Maps a word to its ids as int32 bytes, and encodes it on a miss. When it is full it starts afresh."""

    def __init__(self, encode_word: Callable[[str], list[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: str) -> bytes:
        tokens = array("i", self._encode_word(word)).tobytes()
        if len(self) >= MAX_WORDS:
            self.clear()
        if len(word) <= MAX_WORD_CHARS:
            self[word] = tokens
        return tokens

    def encode(self, words: list[str]) -> np.ndarray:
        """The ids of the words, end to end, as int32."""
        return np.frombuffer(b"".join(map(self.__getitem__, words)), np.int32)
