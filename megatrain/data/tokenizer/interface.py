"""Defines `Tokenizer`, the one interface over sentencepiece models and tokenizer.json files.

A back end turns plain text into ids and back. This class adds what is the same for both: it chooses the special tokens,
frames documents and prompts with them, identifies the tokenizer by hashes, and saves and exports it.
"""

import copy
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from megatrain import hub
from megatrain.data.tokenizer.files import (
    JSON_FILE,
    SENTENCEPIECE_FILE,
    is_json,
    read_tokenizer,
    tokenizer_file,
    write_tokenizer,
)
from megatrain.data.tokenizer.json_backend import JsonBackend
from megatrain.data.tokenizer.sentencepiece_backend import SPACE, SentencePieceBackend
from megatrain.data.tokenizer.settings import GENERATION, SETTINGS_FILE, portable_settings
from megatrain.errors import UserError
from megatrain.files import expand_home

CHUNK_CHARS = 1 << 20
# An exported sentencepiece model must give this text the same ids as the original.
PROBE = "Two  spaces,\ta tab\n\n    and 12345.6 in 日本語 with 🙂; naïve x_y = f(a[0])\n"


class Tokenizer:
    """Encodes text as training and generation see it. Get one from `load_tokenizer`.

    `model` is the content of a tokenizer.json or a sentencepiece model, and `settings` is its tokenizer_config.json.
    The settings travel with the tokenizer, through prepared data and checkpoints into an export.

    | Attribute | Holds |
    |---|---|
    | `eos_id` | The separator, which ends every document |
    | `bos_id` | The token that begins every document, or None |
    | `pad_id` | The padding token, or else the separator |
    | `fingerprint` | A hash of what each id means, in whatever file format. Data and models are matched by it |
    | `checksum` | A hash of the model's rules too, so tokenizers with equal checksums encode alike |
    """

    def __init__(self, model: bytes, settings: dict[str, Any] | None = None) -> None:
        self._model = model
        self._backend = backend = JsonBackend(model) if is_json(model) else SentencePieceBackend(model)
        # Where two ids have one name, the lower counts.
        ids = {name: i for i, name in reversed(list(enumerate(backend.names)))}
        settings = portable_settings(settings or {})
        eos = settings.get("eos_token") or self._stop_token(settings) or backend.default_eos
        bos = backend.default_bos or (settings.get("bos_token") if settings.get("add_bos_token") else None)
        if eos not in ids or (bos and bos not in ids):
            raise UserError(f"it needs a {SETTINGS_FILE} beside it whose eos_token is one of its tokens")
        self.vocab_size = len(backend.names)
        self.eos_id: int = ids[eos]
        # Where the two are one token, the separator already stands before each document.
        self.bos_id: int | None = ids[bos] if bos and bos != eos else None
        self._prompt_start = [ids[bos]] if bos else []
        self._settings: dict[str, Any] = portable_settings(settings, ids)
        self._settings |= {"eos_token": eos, "add_bos_token": bool(bos)}
        if bos:
            self._settings["bos_token"] = bos
        pads = (self._settings.get("pad_token"), backend.default_pad, eos)
        self.pad_id: int = next(ids[name] for name in pads if name in ids)
        meanings = [self._spellings(), self.eos_id, self.bos_id]
        self.fingerprint = hashlib.sha256(json.dumps(meanings).encode()).hexdigest()
        self.checksum = hashlib.sha256(model + self.fingerprint.encode()).hexdigest()

    def _stop_token(self, settings: dict[str, Any]) -> str | None:
        """The first special token at which the source's model stops generating."""
        stops = _as_list(settings.get(GENERATION, {}).get("eos_token_id"))
        return next((self._backend.names[i] for i in stops if i in self._backend.special), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._model, self._settings)

    @property
    def chat_template(self) -> Any:
        """A Jinja template, a list of named ones, or None."""
        return self._settings.get("chat_template")

    @property
    def special_tokens(self) -> dict[str, str]:
        """The tokens that have a role, by names such as `eos_token`. A chat template has them as variables."""
        named = {key: name for key, name in self._settings.items() if key.endswith("_token") and isinstance(name, str)}
        return named | {"pad_token": self._backend.names[self.pad_id]}

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which an export stops generating: the separator, and those of the generation config."""
        return _as_list(self.generation_config(self.vocab_size)["eos_token_id"])

    def with_chat_template(self, template: Any, end_of_turn: int | None = None) -> "Tokenizer":
        """A copy that saves and exports this template, and stops generating at `end_of_turn` too."""
        changed = copy.copy(self)
        # An export must find the template's markers in a text.
        changed._settings = self._settings | {"chat_template": template, "split_special_tokens": False}
        if end_of_turn is not None and end_of_turn not in self.stop_ids:
            stops = {"eos_token_id": [*self.stop_ids, end_of_turn]}
            changed._settings[GENERATION] = self._settings.get(GENERATION, {}) | stops
        return changed

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        """A copy for the `tokenizers` library, which finds special tokens in a text as an export does."""
        converted = self._backend.to_tokenizers()
        if isinstance(self._backend, SentencePieceBackend):
            self._check_conversion(converted, self._backend)
        return converted

    def encode(self, text: str) -> list[int]:
        """The ids of plain text. It adds no special token, and text that spells one stays text."""
        return np.concatenate(list(self._encode_chunks(text))).tolist()

    def encode_document(self, text: str) -> np.ndarray:
        """A document's ids as training sees them, as int32: `bos_id` if there is one, the text, and `eos_id`."""
        before = [] if self.bos_id is None else [[self.bos_id]]
        return np.concatenate([*before, *self._encode_chunks(text), [self.eos_id]], dtype=np.int32)

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a document that starts with this text, as an export's tokenizer gives them too."""
        return [*self._prompt_start, *self.encode(text)]

    def _encode_chunks(self, text: str) -> Iterator[np.ndarray]:
        """Yields the ids of the text in parts, since both libraries need about 100 bytes of memory a character.

        It is cut only where the library gives the surrounding text the same ids with the cut as without it.
        """
        encode = self._backend.encode
        reach = max(256, CHUNK_CHARS // 64)  # The characters on each side of a cut that are compared.
        start = 0
        for target in range(CHUNK_CHARS, len(text) - 1024, CHUNK_CHARS):
            word_end = re.search(r"(?<=\w)\W", text[target : target + 512])
            cut = target + (word_end.start() if word_end else 0)
            whole, left = encode(text[cut - reach : cut + reach]), encode(text[cut - reach : cut])
            # A tokenizer that puts a space before every text supplies the one that is skipped.
            for resume in (cut, cut + 1):
                if np.array_equal(whole, np.concatenate([left, encode(text[resume : cut + reach])])):
                    yield encode(text[start:cut])
                    start = resume
                    break
        yield encode(text[start:])

    def count_unknown(self, ids: np.ndarray) -> int:
        """How many of the ids stand for text that the tokenizer cannot spell."""
        unknown = self._backend.unknown_id
        return 0 if unknown in (None, self.eos_id) else int(np.count_nonzero(ids == unknown))

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether each id spells the same in both. Their separators may differ, and one may have more added tokens."""
        shorter, longer = sorted((self, other), key=lambda tokenizer: tokenizer.vocab_size)
        extra = set(range(shorter.vocab_size, longer.vocab_size))
        return extra <= longer._backend.added and shorter._spellings() == longer._spellings()[: shorter.vocab_size]

    def _spellings(self) -> list[str]:
        return [name.replace(SPACE, " ") for name in self._backend.names]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, without special tokens and without ids that only the model's larger vocabulary has."""
        special = self._backend.special
        return self._backend.decode([i for i in map(int, ids) if 0 <= i < self.vocab_size and i not in special])

    def spell(self, ids: Iterable[int]) -> str:
        """Like `decode`, with the special tokens written out."""
        names = self._backend.names
        runs = groupby(map(int, ids), self._backend.special.__contains__)
        return "".join("".join(names[i] for i in run) if special else self.decode(run) for special, run in runs)

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        """The bytes of text behind each id, and a last entry of 0 for ids beyond the vocabulary."""
        backend = self._backend
        if backend.byte_level:
            # One character stands for each byte, except in added tokens, which are plain text.
            lengths = [len(name if max(name, default="") < "\u0144" else name.encode()) for name in backend.names]
        else:
            lengths = [len(re.sub(f"{SPACE}|^<0x[0-9A-F]{{2}}>$", " ", name).encode()) for name in backend.names]
        return np.array([0 if i in backend.special else n for i, n in enumerate([*lengths, 0])])

    def count_bytes(self, ids: Any) -> int:
        """UTF-8 bytes of text behind an array of ids, even one that cuts a character. Special tokens have none."""
        return int(self._byte_lengths[np.minimum(np.asarray(ids, np.int64), self.vocab_size)].sum())

    def save(self, folder: str | Path) -> None:
        """Writes the model and its settings, as two files. It replaces only a tokenizer that was saved like this."""
        write_tokenizer(
            Path(folder), JSON_FILE if is_json(self._model) else SENTENCEPIECE_FILE, self._model, self._settings
        )

    def save_huggingface(self, folder: str | Path, trained_length: int = 0) -> list[str]:
        """Writes what transformers' AutoTokenizer loads: a tokenizer that gives a text the ids of `encode_prompt`.

        `trained_length` is the model's `data.seq_len`. Returns a note if some tokens could not be carried over.
        """
        converted: Any = self._backend.to_tokenizers()
        notes = (
            self._check_conversion(converted, self._backend) if isinstance(self._backend, SentencePieceBackend) else []
        )
        # An encoder's template also closes the text, and a model would take that for the end of the document.
        if converted.encode("").ids != self._prompt_start:
            converted.post_processor = self._prompt_template()
        settings = {
            # sentencepiece never finds a special token in a text, but a chat template needs its markers found.
            "split_special_tokens": isinstance(self._backend, SentencePieceBackend)
            and "chat_template" not in self._settings,
            "clean_up_tokenization_spaces": False,
            **{key: value for key, value in self._settings.items() if key != GENERATION},
            "pad_token": converted.id_to_token(self.pad_id),
            "add_eos_token": False,
            "tokenizer_class": "PreTrainedTokenizerFast",
        }
        # transformers truncates at this length, which is that of the model that the tokenizer came with.
        if isinstance(limit := settings.get("model_max_length"), int):
            settings["model_max_length"] = max(limit, trained_length)
        write_tokenizer(Path(folder), JSON_FILE, converted.to_str().encode(), settings)
        return notes

    def _prompt_template(self) -> Any:
        """A post-processor that puts a prompt's first token before a text, if there is one, and nothing after it."""
        start = [{"id": "start", "ids": [i], "tokens": [self._backend.names[i]]} for i in self._prompt_start]
        marker = ["start"] * len(start)
        return tokenizers.processors.TemplateProcessing(
            single=[*marker, "$A"], pair=[*marker, "$A", *marker, "$B"], special_tokens=start
        )

    def _check_conversion(self, converted: tokenizers.Tokenizer, pieces: SentencePieceBackend) -> list[str]:
        """Refuses a conversion that changes ordinary text's ids. Returns a note if it splits user-defined symbols."""

        def differs(text: str) -> bool:
            return converted.encode(text, add_special_tokens=False).ids != self.encode(text)

        if differs(PROBE):
            raise UserError(f"this sentencepiece model has rules that {JSON_FILE} cannot express")
        # sentencepiece hides a symbol from its normaliser, and tokenizers cannot.
        lost = [symbol for symbol in pieces.user_symbols if differs(f"a {symbol}b")]
        if not lost:
            return []
        return [f"the exported tokenizer splits {len(lost):,} user-defined symbols, such as {lost[0]!r}"]

    def generation_config(self, model_vocab: int) -> dict[str, Any]:
        """The generation_config.json for a model that was trained with this tokenizer and has `model_vocab` logits.

        It is the source's, but also stops at the separator, can pad, and never picks an id for which the tokenizer has
        no token.
        """
        config = {key: value for key, value in self._settings.get(GENERATION, {}).items() if value is not None}
        stops = _as_list(config.get("eos_token_id"))
        if self.eos_id not in stops:
            config["eos_token_id"] = [self.eos_id, *stops] if stops else self.eos_id
        config["bos_token_id"] = self._prompt_start[0] if self._prompt_start else config.get("bos_token_id")
        if config.get("pad_token_id") not in range(self.vocab_size):
            config["pad_token_id"] = self.pad_id
        suppressed = [i for i in config.pop("suppress_tokens", ()) if i < self.vocab_size]
        if suppressed := [*suppressed, *range(self.vocab_size, model_vocab)]:
            config["suppress_tokens"] = suppressed
        return config


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def load_tokenizer(path_or_name: str | Path) -> Tokenizer:
    """Loads the tokenizer of a file, of a run's, prepared or Hugging Face folder, or of a model on the hub."""
    path = expand_home(path_or_name)
    if name := hub.hub_name(path_or_name, owner_optional=True):
        path = hub.download(name, (*hub.CONFIG_FILES, *hub.TOKENIZER_FILES))
    elif not path.exists():
        raise UserError(f"the tokenizer {path_or_name} does not exist")
    if path.is_dir() and not tokenizer_file(path):
        raise UserError(
            f"{path_or_name} holds no tokenizer, such as a {JSON_FILE}, {SENTENCEPIECE_FILE} or tiktoken.model"
        )
    try:
        return Tokenizer(*read_tokenizer(path))
    except Exception as error:  # tokenizers raises plain exceptions
        raise UserError(f"cannot use {path_or_name} as a tokenizer: {error}") from None
