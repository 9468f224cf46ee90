"""Hugging Face's tokenizer.json, set up so that it adds nothing to a text and takes nothing from it."""

import json
import re
import unicodedata
from typing import Any

import numpy as np
import tokenizers

from megatrain.data.tokenizer.split_rules import WORD_END, splits_at_words
from megatrain.data.tokenizer.word_cache import WordCache

USUAL_EOS = ("<｜end▁of▁sentence｜>", "<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def leading_token(tokenizer: tokenizers.Tokenizer) -> str | None:
    """The special token that the tokenizer's template puts before a text."""
    marked = tokenizer.encode("a")
    return marked.tokens[0] if marked.special_tokens_mask[:1] == [1] else None


class JsonBackend:
    """Encodes and decodes with a tokenizer.json."""

    def __init__(self, model: bytes) -> None:
        self._whole = whole = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
        self.default_pad: str | None = (whole.padding or {}).get("pad_token")
        whole.no_padding()
        whole.no_truncation()
        by_id = {i: name for name, i in whole.get_vocab().items()}
        self.names = [by_id.get(i, "") for i in range(max(by_id) + 1)]
        self.special = {i for i, token in whole.get_added_tokens_decoder().items() if token.special}
        self.default_bos = leading_token(whole)
        # RoBERTa has both an ordinary piece <|endoftext|> and its special </s>.
        usual = [name for name in USUAL_EOS if whole.token_to_id(name) is not None]
        self.default_eos = min(usual, key=lambda name: whole.token_to_id(name) not in self.special, default=None)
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
        self._words = WordCache(self._encode) if splits_at_words(tree) else None
        self._normalises = tree["normalizer"] is not None and tree["normalizer"].get("normalizers") != []
        # These are found before the text is split, and may span words.
        added = {token["content"] for token in tree["added_tokens"] if not token["special"]}
        added |= {unicodedata.normalize("NFC", content) for content in added}
        self._added = re.compile("|".join(map(re.escape, sorted(added)))) if added else None

    def _encode(self, text: str) -> list[int]:
        return self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode(self, text: str) -> np.ndarray:
        if (
            self._words is None
            or (self._added and self._added.search(text))
            or (self._normalises and not unicodedata.is_normalized("NFC", text))
        ):
            return np.array(self._encode(text), np.int32)
        return self._words.encode(WORD_END.split(text))

    def decode(self, ids: list[int]) -> str:
        return str(self._whole.decode(ids))

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._whole.to_str())
