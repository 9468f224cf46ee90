"""Runs a Hugging Face tokenizer.json, set up so that it adds nothing to a text and takes nothing from it.

Two copies of the tokenizer are kept. The original decodes and is exported. The encoder has no BPE dropout and never
finds a special token in plain text. Neither pads or truncates.
"""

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


def plain_text_encoder(tree: dict[str, Any]) -> Any:
    """Builds a tokenizer that is deterministic and gives no special token for any text. It edits `tree`."""
    if tree["model"].get("dropout"):
        tree["model"]["dropout"] = None
    if tree["model"]["type"] == "Unigram":
        # Such a model finds its special pieces in plain text, unless they end in a noncharacter.
        for token in tree["added_tokens"]:
            if token["special"] and token["id"] < len(tree["model"]["vocab"]):
                token["content"] += "\U0010ffff"
                tree["model"]["vocab"][token["id"]][0] = token["content"]
    encoder: Any = tokenizers.Tokenizer.from_str(json.dumps(tree))
    encoder.encode_special_tokens = True  # That is, encode them as the text that they spell.
    return encoder


class JsonBackend:
    """Encodes and decodes with the content of a tokenizer.json.

    Like `SentencePieceBackend`, it tells `Tokenizer` about its vocabulary through these attributes:

    | Attribute | Holds |
    |---|---|
    | `names` | Each id's token, as the model spells it |
    | `special`, `added` | The ids of special tokens, and of tokens added on top of the model's own |
    | `unknown_id` | The id for text that cannot be spelt, if there is one |
    | `default_bos`, `default_eos`, `default_pad` | The tokens that the model itself suggests for these roles |
    | `byte_level` | Whether each character of a name stands for one byte |
    """

    def __init__(self, model: bytes) -> None:
        self._original = original = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
        self.default_pad: str | None = (original.padding or {}).get("pad_token")
        original.no_padding()
        original.no_truncation()
        by_id = {i: name for name, i in original.get_vocab().items()}
        self.names = [by_id.get(i, "") for i in range(max(by_id) + 1)]
        self.added = set(original.get_added_tokens_decoder())
        self.special = {i for i, token in original.get_added_tokens_decoder().items() if token.special}
        self.default_bos = leading_token(original)
        # A special token is preferred: RoBERTa has both an ordinary piece <|endoftext|> and its special </s>.
        usual = [name for name in USUAL_EOS if original.token_to_id(name) is not None]
        self.default_eos = min(usual, key=lambda name: original.token_to_id(name) not in self.special, default=None)
        tree = json.loads(original.to_str())
        self.byte_level = "ByteLevel" in str(tree["pre_tokenizer"])
        unknown = tree["model"].get("unk_token")
        self.unknown_id: int | None = original.token_to_id(unknown) if unknown else tree["model"].get("unk_id")
        self._encoder = plain_text_encoder(tree)
        self._words = WordCache(self._encode) if splits_at_words(tree) else None
        self._normalises = tree["normalizer"] is not None and tree["normalizer"].get("normalizers") != []
        # Added tokens are found before the text is split, and may span words, so a text with one bypasses the cache.
        added = {token["content"] for token in tree["added_tokens"] if not token["special"]}
        added |= {unicodedata.normalize("NFC", content) for content in added}
        self._added_pattern = re.compile("|".join(map(re.escape, sorted(added)))) if added else None

    def _encode(self, text: str) -> list[int]:
        return self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode(self, text: str) -> np.ndarray:
        """The text's ids as int32, from the word cache wherever that gives the same result."""
        if (
            self._words is None
            or (self._added_pattern and self._added_pattern.search(text))
            or (self._normalises and not unicodedata.is_normalized("NFC", text))
        ):
            return np.array(self._encode(text), np.int32)
        return self._words.encode(WORD_END.split(text))

    def decode(self, ids: list[int]) -> str:
        """The text of the ids."""
        return str(self._original.decode(ids))

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        """A copy of the original tokenizer, for an export to modify."""
        return tokenizers.Tokenizer.from_str(self._original.to_str())
