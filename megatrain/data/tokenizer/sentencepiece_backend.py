"""Trains and runs sentencepiece models, and converts them to a tokenizer.json for an export.

"Piece" is sentencepiece's word for a token. A model that is trained here is a lossless BPE: it normalises nothing, and
spells rare characters as bytes. No piece of it reaches across the start of a word, so it encodes through a `WordCache`.
"""

import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers

from megatrain.data.tokenizer.word_cache import WordCache
from megatrain.errors import UserError

SPACE = "\u2581"  # How sentencepiece writes a space inside a piece.
# 256 bytes, <unk>, </s>, the space and one more.
MIN_VOCAB_SIZE = 260
_schema: Any = sentencepiece_model_pb2
PieceType = _schema.ModelProto.SentencePiece


def check_vocab_size(size: int, key: str) -> None:
    """Refuses a size at which no tokenizer can be trained. `key` is the option or config key that gave it."""
    if not MIN_VOCAB_SIZE <= size <= 1 << 20:
        raise UserError(f"{key}={size}: a tokenizer trained here has {MIN_VOCAB_SIZE} to 1048576 pieces; try 4096")


def train_sentencepiece(texts: Sequence[str], vocab_size: int) -> bytes:
    """Trains a lossless BPE model and returns its file's bytes. It has fewer pieces if the text cannot fill them."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    # sentencepiece fails if characters alone fill the vocabulary, so the rarer ones are left to the byte pieces.
    # It also gives four characters a meaning of its own.
    min_count = counts.total() // 500_000
    common = [c for c, n in counts.most_common() if n > min_count and c not in f"{SPACE}\u2585\t\0"]
    alphabet = "".join(common[: (vocab_size - MIN_VOCAB_SIZE) // 2])
    common_run = re.compile(f"[ {re.escape(alphabet)}]+")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(part for text in (" ", *texts) for part in common_run.findall(text)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=1 << 16,
        bos_id=-1,
        eos_id=1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


class SentencePieceBackend:
    """Encodes and decodes with the content of a sentencepiece model. `JsonBackend` describes the attributes."""

    def __init__(self, model: bytes) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._proto = proto = _schema.ModelProto.FromString(model)
        self.names = [piece.piece for piece in proto.pieces]
        self.special = {
            i for i, piece in enumerate(proto.pieces) if piece.type in (PieceType.CONTROL, PieceType.UNKNOWN)
        }
        self.added: set[int] = set()
        self.unknown_id: int | None = self._processor.unk_id()
        self.byte_level = False
        self.default_bos = None
        self.default_eos = self.names[self._processor.eos_id()] if self._processor.eos_id() >= 0 else None
        self.default_pad = self.names[self._processor.pad_id()] if self._processor.pad_id() >= 0 else None
        self.user_symbols = [piece.piece for piece in proto.pieces if piece.type == PieceType.USER_DEFINED]
        rules = proto.normalizer_spec
        # Holds for the models trained here: no piece reaches across the start of a word.
        self._by_word = (
            proto.trainer_spec.model_type == _schema.TrainerSpec.BPE
            and proto.trainer_spec.byte_fallback
            and not (rules.precompiled_charsmap or rules.add_dummy_prefix or rules.remove_extra_whitespaces)
            and not any(SPACE in name.lstrip(SPACE) for name in self.names)
        )
        self._words = WordCache(self._encode_word)

    def _encode_word(self, word: str) -> list[int]:
        ids, *rest = map(self._processor.encode, word.split(SPACE))
        # sentencepiece writes a space as U+2581, so a real U+2581 has to go in as bytes.
        for part in rest:
            ids += [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE.encode()] + part
        return ids

    def encode(self, text: str) -> np.ndarray:
        """The text's ids as int32."""
        if not self._by_word:
            return np.array(self._processor.encode(text), np.int32)
        return self._words.encode(re.findall(" *[^ ]+| +", text))

    def decode(self, ids: list[int]) -> str:
        """The text of the ids."""
        return str(self._processor.decode(ids))

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        """The same tokenizer for the `tokenizers` library.

        Pieces are written with real spaces, which keeps a U+2581 in the text apart from them.
        """
        names = [name if i in self.special else name.replace(SPACE, " ") for i, name in enumerate(self.names)]
        is_bpe = self._proto.trainer_spec.model_type == _schema.TrainerSpec.BPE
        converted: Any = tokenizers.Tokenizer(self._bpe_model(names) if is_bpe else self._unigram_model(names))
        converted.normalizer = self._normalizer()
        if is_bpe and self.user_symbols:
            symbols = [symbol.replace(SPACE, " ") for symbol in self.user_symbols]
            converted.pre_tokenizer = _keep_whole(symbols, converted.model, names)
        strip = decoders.Strip(" ", left=int(self._proto.normalizer_spec.add_dummy_prefix))
        converted.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), strip])
        converted.add_special_tokens([names[i] for i in sorted(self.special)])
        return converted

    def _bpe_model(self, names: list[str]) -> Any:
        """sentencepiece keeps scores and no merges. Any two pieces that spell a third merge, by the third's score."""
        pieces = zip(names, self._proto.pieces, strict=True)
        scores = {name: piece.score for name, piece in pieces if piece.type == PieceType.NORMAL}
        splits = [(name[:i], name[i:]) for name in scores for i in range(1, len(name))]
        merges = [(left, right) for left, right in splits if left in scores and right in scores]
        merges.sort(key=lambda pair: -scores["".join(pair)])
        return models.BPE(
            {name: i for i, name in enumerate(names)},
            merges,
            unk_token=names[self._processor.unk_id()],
            fuse_unk=True,
            byte_fallback=self._proto.trainer_spec.byte_fallback,
        )

    def _unigram_model(self, names: list[str]) -> Any:
        # sentencepiece gives a user-defined symbol a bonus for its length, so that it beats any other division.
        scored = [
            (name, 0.1 * (len(piece.piece.encode()) - 1) if piece.type == PieceType.USER_DEFINED else piece.score)
            for name, piece in zip(names, self._proto.pieces, strict=True)
        ]
        return models.Unigram(scored, self._processor.unk_id(), self._proto.trainer_spec.byte_fallback)

    def _normalizer(self) -> Any:
        rules = self._proto.normalizer_spec
        steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
        if not self._by_word:
            steps.append(normalizers.Replace(SPACE, " "))
        if rules.remove_extra_whitespaces:
            steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
        if rules.add_dummy_prefix:
            steps.append(normalizers.Prepend(" "))
        return normalizers.Sequence(steps)


def _keep_whole(symbols: list[str], model: Any, names: list[str]) -> Any:
    """A pre-tokenizer that keeps user-defined symbols whole. It also sets up the BPE `model` for that.

    Added tokens would not do: the text after each would get the leading space that only a whole text gets.
    """
    # No merge leads to a symbol, so each stretch of text has to be looked up whole. A stretch that happens to spell
    # another piece without merges, such as </s> or <0x41>, is first cut where the merges would cut it.
    cuts = []
    for name in sorted(set(names) - set(symbols)):
        if len(name) > 1 and len(tokens := model.tokenize(name)) > 1:
            first = tokens[0].value if name.startswith(tokens[0].value) else name[0]
            cuts.append(rf"{_literal(first)}(?={_literal(name.removeprefix(first))}\z)")
    model.ignore_merges = True
    rules = ["|".join(map(_literal, sorted(symbols, key=len, reverse=True))), rf"\A(?:{'|'.join(cuts)})"]
    return pre_tokenizers.Sequence([pre_tokenizers.Split(tokenizers.Regex(rule), "isolated") for rule in rules])


def _literal(text: str) -> str:
    """Escapes the text for a regular expression of the `tokenizers` library."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):X}}}" for c in text)
