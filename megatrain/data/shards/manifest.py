"""Defines the `manifest.json` of a prepared folder, and the names of that folder's files.

The manifest lists the shards with their checksums, and identifies the tokenizer and the inputs. It is written last, so
a folder that has one is whole.
"""

import re
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from megatrain.data.shards.megatron import TokenShard
from megatrain.errors import UserError
from megatrain.files import digest, read_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The file that marks a folder as one that `prepare` writes to, and the folder in it for work in progress.
MARKER, UNFINISHED = ".megatrain", "unfinished"
# The names that a prepared folder's files have, and those of the tokenizer files that would be taken for its own.
OUTPUT_FILE = re.compile(
    r"shard-\d{5,}\.(bin|idx)|(manifest|tokenizer|tokenizer_config|special_tokens_map)\.json|tokenizer\.model"
)


class ShardEntry(BaseModel):
    """One shard's counts and checksums. Its files are `name.bin` and `name.idx`."""

    name: str
    documents: int
    tokens: int
    empty_documents: int
    bin_sha256: str
    idx_sha256: str
    unknown_tokens: int = 0


class TokenizerEntry(BaseModel):
    """The tokenizer that made the shards. `hash` is its `Tokenizer.fingerprint`."""

    hash: str
    vocab_size: int
    eos_id: int
    bos_id: int | None


class Manifest(BaseModel):
    """The content of `manifest.json`. The counts are totals over all shards."""

    format_version: int
    documents: int
    tokens: int
    empty_documents: int
    dtype: str
    tokenizer: TokenizerEntry
    inputs_hash: str
    """A hash of the inputs' paths and dates and of the tokenizer, so that a repeated `prepare` need not read them."""
    contents_hash: str | None = None
    """The same of the inputs' contents, for when their paths or dates have changed. Release 0.2 did not write it."""
    input_bytes: int | None = None
    copies: list[str] = []
    """The input files that were left out because another has the same documents."""
    revisions: dict[str, str] = {}
    """The commit at which each dataset on the hub was read."""
    unknown_tokens: int = 0
    shards: list[ShardEntry]

    @property
    def fingerprint(self) -> str:
        """Identifies the tokens, wherever the folder lies and whatever inputs they came from."""
        return digest([(shard.bin_sha256, shard.idx_sha256) for shard in self.shards])

    def open_shards(self, folder: Path) -> list[TokenShard]:
        """The shards, which check their own files when they are first read."""
        dtype = np.dtype(self.dtype).newbyteorder("<")
        return [
            TokenShard(f"{folder}/{entry.name}.bin", dtype, entry.tokens, (entry.bin_sha256, entry.idx_sha256))
            for entry in self.shards
        ]

    def notes(self) -> list[str]:
        """Lines for the user on text that was lost: empty records and unknown tokens."""
        notes = [f"left out {self.empty_documents:,} empty or null texts"] if self.empty_documents else []
        if self.unknown_tokens:
            notes.append(
                f"{self.unknown_tokens:,} tokens ({self.unknown_tokens / self.tokens:.1%}) are unknown to the "
                "tokenizer, so the text behind them is lost; use a tokenizer that covers this text"
            )
        return notes


def is_prepared(folder: Path) -> bool:
    """Whether the folder has a manifest of ours, even a damaged one. Many datasets have a manifest of their own."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return b'"inputs_hash"' in file.read(4096) or any((folder / n).exists() for n in (MARKER, "shard-00000.idx"))


def read_manifest(folder: Path) -> Manifest:
    """Reads a prepared folder's manifest, and refuses one that is damaged or from a later release."""
    tree = read_json(folder / MANIFEST)
    if isinstance(version := tree.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} has data format {version}, and this release reads up to {FORMAT_VERSION}; upgrade")
    try:
        return Manifest.model_validate(tree)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{folder / MANIFEST} is not from `megatrain prepare`: {key} is missing or wrong") from None
