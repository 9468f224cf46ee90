"""Hugging Face's tokenizer.json, set up so that it adds nothing to a text and takes nothing from it."""

import hashlib
import json
import re
import string
from typing import Any

import numpy as np
import tokenizers

from megatrain.data.words import WordCache

USUAL_EOS = ("<｜end▁of▁sentence｜>", "<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# After a letter, and before ASCII white space or punctuation other than an apostrophe.
WORD_END = re.compile(r"(?<=[A-Za-zА-я])(?=[\t-\r -&(-/:-@\[-`{-~])")


def _splits_at_words(tokenizer: tokenizers.Tokenizer, tree: dict[str, Any]) -> bool:
    """Whether its own first step cuts at each WORD_END, and alike on either side whatever stands on the other."""
    steps = (tree["normalizer"] or {"normalizers": []}).get("normalizers", [tree["normalizer"]])
    if not tree["pre_tokenizer"] or any(step["type"] != "NFC" for step in steps):
        return False
    # Its rules are regular expressions, so they are tried on a jumble of every class of character.
    kinds = [*string.punctuation, *"      \n\n\r\t\f\v\xa0aaeesstTTTéЯя日19🙂\u0301", "'s", "'LL", "word", "123"]
    jumble = "".join(kinds[byte % len(kinds)] for byte in hashlib.shake_128().digest(20_000))
    split = tokenizer.pre_tokenizer.pre_tokenize_str
    return [p for p, _ in split(jumble)] == [p for word in WORD_END.split(jumble) for p, _ in split(word)]


class JsonModel:
    """Encodes and decodes with a tokenizer.json."""

    def __init__(self, model: bytes) -> None:
        self._whole = whole = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
        whole.no_padding()
        whole.no_truncation()
        by_id = {i: name for name, i in whole.get_vocab().items()}
        self.names = [by_id.get(i, "") for i in range(max(by_id) + 1)]
        self.special = {i for i, token in whole.get_added_tokens_decoder().items() if token.special}
        marked = whole.encode("a")
        self.default_bos = marked.tokens[0] if marked.special_tokens_mask[:1] == [1] else None
        self.default_eos = next((name for name in USUAL_EOS if whole.token_to_id(name) is not None), None)
        tree = json.loads(whole.to_str())
        self.byte_level = "ByteLevel" in str(tree["pre_tokenizer"])
        self.added = set(whole.get_added_tokens_decoder())
        unknown = tree["model"].get("unk_token")
        self.unknown_id: int | None = whole.token_to_id(unknown) if unknown else tree["model"].get("unk_id")
        if tree["model"].get("dropout"):
            tree["model"]["dropout"] = None
        if tree["model"]["type"] == "Unigram":
            # Such a model finds its special pieces in plain text, unless they end in a noncharacter.
            for token in tree["added_tokens"]:
                if token["special"] and token["id"] < len(tree["model"]["vocab"]):
                    tree["model"]["vocab"][token["id"]][0] = token["content"] = token["content"] + "\U0010ffff"
        self._encoder: Any = tokenizers.Tokenizer.from_str(json.dumps(tree))
        self._encoder.encode_special_tokens = True
        self._words = WordCache(self._encode) if self.byte_level and _splits_at_words(whole, tree) else None
        # These are found before the text is split, and may span words.
        added = [re.escape(token["content"]) for token in tree["added_tokens"] if not token["special"]]
        self._added = re.compile("|".join(added)) if added else None

    def _encode(self, text: str) -> list[int]:
        return self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode(self, text: str) -> np.ndarray:
        if self._words is None or (self._added and self._added.search(text)):
            return np.array(self._encode(text), np.int32)
        return self._words.encode(WORD_END.split(text))

    def decode(self, ids: list[int]) -> str:
        return str(self._whole.decode(ids))

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._whole.to_str())
