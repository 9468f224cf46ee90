"""Reads any tokenizer's files as one model and its settings, and writes those two.

A model file is taken as it is wherever that gives the ids that transformers would. Where a folder names a class with
rules of its own, or adds tokens, transformers builds the tokenizer and the result becomes the model. A folder's code is
never run.
"""

import json
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from megatrain.data.tokenizer.json_backend import leading_token
from megatrain.data.tokenizer.settings import (
    SETTINGS_FILE,
    named_tokens,
    read_settings,
    token_name,
    written_by_megatrain,
)
from megatrain.data.tokenizer.tiktoken_conversion import convert_tiktoken
from megatrain.errors import UserError
from megatrain.files import read_json, write_atomically
from megatrain.removal import remove_recorded

JSON_FILE, SENTENCEPIECE_FILE, TIKTOKEN_FILE = "tokenizer.json", "tokenizer.model", "tiktoken.model"
COMPLETE_FILES = (JSON_FILE, SENTENCEPIECE_FILE, "spiece.model", TIKTOKEN_FILE)
# These make a tokenizer only together with one of transformers' classes.
PARTIAL_FILES = ("sentencepiece.bpe.model", "merges.txt", "vocab.txt", "tekken.json")
MAX_FILE_BYTES = 256 << 20
# The classes that take a tokenizer.json as it is. Each of the others replaces its rules with its own.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def is_json(model: bytes) -> bool:
    """Whether the model is a tokenizer.json. The only other kind is a sentencepiece model."""
    return model.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def tokenizer_file(folder: Path) -> Path | None:
    """The main file of the folder's tokenizer, if it has one."""
    described = (folder / SETTINGS_FILE).is_file() or (folder / "config.json").is_file()
    names = COMPLETE_FILES + PARTIAL_FILES if described else COMPLETE_FILES
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_tokenizer(path: Path) -> tuple[bytes, dict[str, Any]]:
    """Returns the model's bytes and the settings, for a file or a folder that holds a tokenizer.

    A folder means what transformers makes of it. A file means its own rules, with the settings beside it.
    """
    file = tokenizer_file(path) if path.is_dir() else path
    assert file is not None
    if not 0 < file.stat().st_size <= MAX_FILE_BYTES:
        raise ValueError(f"{file.name} is empty, or larger than 256 MiB")
    model = file.read_bytes()
    settings = read_settings(file.parent) if file.name in COMPLETE_FILES + PARTIAL_FILES else {}
    if file.name == TIKTOKEN_FILE:
        return convert_tiktoken(file, settings), settings
    if path.is_dir() and not written_by_megatrain(settings):
        # With `auto_map`, the class is the folder's own code.
        named = settings.get("tokenizer_class")
        has_class = named not in _PLAIN_CLASSES if named else (path / "config.json").is_file()
        has_class = has_class and "auto_map" not in settings
        if has_class or file.name in PARTIAL_FILES or _adds_tokens(settings, model):
            return _read_with_transformers(file, settings, has_class)
    return model, settings


def _adds_tokens(settings: dict[str, Any], model: bytes) -> bool:
    """Whether the settings have special or added tokens that the model itself does not know as such."""
    wanted = named_tokens(settings) | set(map(token_name, settings.get("added_tokens_decoder", {}).values()))
    if is_json(model):
        return not wanted <= {token["content"] for token in json.loads(model).get("added_tokens", ())}
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    return any(pieces.id_to_piece(pieces.piece_to_id(name)) != name for name in wanted)


def _read_with_transformers(file: Path, settings: dict[str, Any], has_class: bool) -> tuple[bytes, dict[str, Any]]:
    """Lets transformers build the tokenizer of the file's folder, with that folder's class if `has_class`."""
    import transformers

    loader = transformers.AutoTokenizer if has_class else transformers.PreTrainedTokenizerFast
    loaded = loader.from_pretrained(file.parent, trust_remote_code=False, local_files_only=True)
    if (built := getattr(loaded, "backend_tokenizer", None)) is None:
        raise ValueError(f"its {type(loaded).__name__} cannot be saved as a {JSON_FILE}; name the file {file} itself")
    built.no_padding()
    built.no_truncation()
    # The class supplies whatever the settings leave out, such as RoBERTa's </s>.
    settings = settings | loaded.special_tokens_map | {"split_special_tokens": loaded.split_special_tokens}
    if bos := leading_token(built):
        settings |= {"bos_token": bos, "add_bos_token": True}
    # Where the class changes nothing, the file is kept, so that its checksum does not depend on a library's release.
    if file.name == JSON_FILE and _rules(tokenizers.Tokenizer.from_file(str(file))) == _rules(built):
        return file.read_bytes(), settings
    return built.to_str().encode(), settings


def _rules(tokenizer: tokenizers.Tokenizer) -> list[Any]:
    """The parts of a tokenizer that turn text into ids and back, in a form that can be compared."""
    tree = json.loads(tokenizer.to_str())
    return [tree[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")]


def write_tokenizer(folder: Path, name: str, model: bytes, settings: dict[str, Any]) -> None:
    """Writes the settings, and the model as `name`. It replaces only a tokenizer that megatrain saved.

    The model comes last, since it is what marks a folder as holding a tokenizer.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # Whatever would be overwritten, or be read in place of the new model.
    superseded = [JSON_FILE] if name != JSON_FILE else []
    present = [other for other in (SETTINGS_FILE, name, *superseded) if (folder / other).exists()]
    if present and not (SETTINGS_FILE in present and written_by_megatrain(read_json(folder / SETTINGS_FILE))):
        raise UserError(f"{folder / present[0]} belongs to a tokenizer that megatrain did not save; use another folder")
    write_atomically(folder / SETTINGS_FILE, [json.dumps(settings, indent=2).encode()])
    write_atomically(folder / name, [model])
    remove_recorded(folder, superseded)
