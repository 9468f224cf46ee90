"""One tokenizer interface over sentencepiece models and tokenizer.json files."""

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

from megatrain.data.json_model import JsonModel
from megatrain.data.pieces import SPACE, Pieces
from megatrain.errors import UserError
from megatrain.files import read_json, write_atomically

FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
MAX_FILE_BYTES = 256 << 20
CHUNK_CHARS = 1 << 17
PROBE = "Two  spaces,\ta tab\n\n    and 12345.6 in 日本語 with 🙂; naïve x_y = f(a[0])\n"


class Tokenizer:
    """`model` is the file's content, and `settings` that of the tokenizer_config.json beside it."""

    def __init__(self, model: bytes, settings: dict[str, Any] | None = None) -> None:
        settings = settings or {}
        self._model = model
        is_json = model.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        self._backend = backend = JsonModel(model) if is_json else Pieces(model)
        self._file = FILES[0] if is_json else FILES[1]
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        eos: Any = named.get("eos_token") or backend.default_eos
        bos = backend.default_bos or (named.get("bos_token") if named.get("add_bos_token") else None)
        if eos not in backend.names or (bos and bos not in backend.names):
            raise UserError("it needs a tokenizer_config.json beside it whose eos_token is one of its tokens")
        self.vocab_size = len(backend.names)
        self.eos_id: int = backend.names.index(eos)
        # Where the two are one token, the separator already stands before each document.
        self.bos_id: int | None = backend.names.index(bos) if bos and bos != eos else None
        self._settings = {"eos_token": eos, "add_bos_token": self.bos_id is not None}
        if self.bos_id is not None:
            self._settings["bos_token"] = bos
        meanings = [self._spellings(), self.eos_id, self.bos_id]
        # What each id means, so that it survives a change of file format.
        self.fingerprint = hashlib.sha256(json.dumps(meanings).encode()).hexdigest()
        # The rules too, so that equal checksums encode alike.
        self.checksum = hashlib.sha256(model + self.fingerprint.encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._model, self._settings)

    def encode(self, text: str) -> list[int]:
        """Adds no special token; text that spells one stays text."""
        return np.concatenate(list(self._encode_chunks(text))).tolist()

    def encode_document(self, text: str) -> np.ndarray:
        """The tokens as training sees them: `bos_id` if there is one, the text, and `eos_id`."""
        before = [] if self.bos_id is None else [[self.bos_id]]
        return np.concatenate([*before, *self._encode_chunks(text), [self.eos_id]], dtype=np.int32)

    def _encode_chunks(self, text: str) -> Iterator[np.ndarray]:
        """Both libraries need about 100 bytes a character, so a long text is cut where that changes no token."""
        encode, start = self._backend.encode, 0
        for target in range(CHUNK_CHARS, len(text) - 1024, CHUNK_CHARS):
            gap = re.search(r"(?<=\w)\W", text[target : target + 512])
            cut = target + (gap.start() if gap else 0)
            whole, left = encode(text[cut - 256 : cut + 256]), encode(text[cut - 256 : cut])
            # A tokenizer that puts a space before every text supplies the one that is skipped.
            for resume in (cut, cut + 1):
                if np.array_equal(whole, np.concatenate([left, encode(text[resume : cut + 256])])):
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
        """Leaves out special tokens, and ids that only the model's larger vocabulary has."""
        special = self._backend.special
        return self._backend.decode([i for i in map(int, ids) if 0 <= i < self.vocab_size and i not in special])

    def spell(self, ids: Iterable[int]) -> str:
        """Like `decode`, with the special tokens written out."""
        names, runs = self._backend.names, groupby(map(int, ids), self._backend.special.__contains__)
        return "".join("".join(names[i] for i in run) if special else self.decode(run) for special, run in runs)

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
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
        _write(Path(folder), self._file, self._model, self._settings)

    def save_huggingface(self, folder: str | Path) -> None:
        """Writes what transformers' AutoTokenizer loads."""
        converted: Any = self._backend.to_tokenizers()
        settings: dict[str, Any] = dict(self._settings)
        if self.bos_id is not None:
            bos = settings["bos_token"]
            converted.post_processor = tokenizers.processors.TemplateProcessing(
                single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, self.bos_id)]
            )
        if converted.encode(PROBE, add_special_tokens=False).ids != self.encode(PROBE):
            raise UserError("this sentencepiece model has rules that tokenizer.json cannot express")
        settings |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        _write(Path(folder), FILES[0], converted.to_str().encode(), settings)


def _write(folder: Path, name: str, model: bytes, settings: dict[str, Any]) -> None:
    """The model comes last, since it is what marks a folder as holding a tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / SETTINGS[1], [json.dumps(settings, indent=2).encode()])
    write_atomically(folder / name, [model])
    for preferred in FILES[: FILES.index(name)]:
        (folder / preferred).unlink(missing_ok=True)


def tokenizer_file(folder: Path) -> Path | None:
    return next((folder / name for name in FILES if (folder / name).is_file()), None)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*FILES, *SETTINGS]))
    except Exception as error:  # the client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"no tokenizer is named {name}, on disk or on the Hugging Face hub: {reason}") from None


def load_tokenizer(path_or_name: str | Path) -> Tokenizer:
    """Reads a file, a run, prepared or Hugging Face folder, or a model on the hub."""
    path, name = Path(path_or_name).expanduser(), str(path_or_name)
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or path.suffix in (".json", ".model"):
            raise UserError(f"the tokenizer {name} does not exist")
        path = _download(name)
    if not (file := tokenizer_file(path) if path.is_dir() else path):
        raise UserError(f"{name} holds no tokenizer: none of {', '.join(FILES)} is in it")
    settings: dict[str, Any] = {}
    for beside in (file.parent / other for other in SETTINGS):
        if file.name in FILES and beside.is_file():
            settings |= read_json(beside)
    try:
        if not 0 < file.stat().st_size <= MAX_FILE_BYTES:
            raise ValueError("it is empty, or larger than 256 MiB")
        return Tokenizer(file.read_bytes(), settings)
    except Exception as error:  # tokenizers raises plain exceptions
        raise UserError(f"cannot use {file} as a sentencepiece model or a tokenizer.json: {error}") from None
