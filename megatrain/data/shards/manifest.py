"""Defines the `manifest.json` of a prepared folder, and the names of that folder's files.

The manifest lists the shards with their checksums, and identifies the tokenizer and the inputs. It is written last, so
a folder that has one is whole.

Plain text is written in format 1. Conversations are in format 2, so that a release which knows no masks refuses them.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError, model_serializer

from megatrain.data.shards.conversations import ChatCounts, ChatShard
from megatrain.data.shards.megatron import TokenShard
from megatrain.errors import UserError
from megatrain.files import digest, read_json

PLAIN_FORMAT, CHAT_FORMAT = 1, 2
MANIFEST = "manifest.json"
# The file that marks a folder as one that `prepare` writes to, and the folder in it for work in progress.
MARKER, UNFINISHED = ".megatrain", "unfinished"
# The names that a prepared folder's files have, and those of the tokenizer files that would be taken for its own.
OUTPUT_FILE = re.compile(
    r"shard-\d{5,}\.(bin|idx|mask)|(manifest|tokenizer|tokenizer_config|special_tokens_map)\.json|tokenizer\.model"
)


class _Entry(BaseModel):
    """Leaves its field `chat` out unless it is set, so that plain text is written exactly as format 1 has it."""

    @model_serializer(mode="wrap")
    def _without_unset_chat(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if key != "chat" or value is not None}


class MaskEntry(ChatCounts):
    """The counts of a shard of conversations, and the checksum of `name.mask`."""

    mask_sha256: str = ""


class ChatEntry(ChatCounts):
    """The counts of all conversations, the chat template that made them, and the token with which it ends a reply."""

    template: str | list[dict[str, str]]
    end_of_turn: int


class ShardEntry(_Entry):
    """One shard's counts and checksums. Its files are `name.bin` and `name.idx`."""

    name: str
    documents: int
    tokens: int
    empty_documents: int
    bin_sha256: str
    idx_sha256: str
    unknown_tokens: int = 0
    chat: MaskEntry | None = None

    @property
    def checksums(self) -> tuple[str, ...]:
        """Those of its files, in their order."""
        return self.bin_sha256, self.idx_sha256, *([self.chat.mask_sha256] if self.chat else [])


class TokenizerEntry(BaseModel):
    """The tokenizer that made the shards. `hash` is its `Tokenizer.fingerprint`."""

    hash: str
    vocab_size: int
    eos_id: int
    bos_id: int | None


class Manifest(_Entry):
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
    chat: ChatEntry | None = None

    @property
    def fingerprint(self) -> str:
        """Identifies the tokens, wherever the folder lies and whatever inputs they came from."""
        return digest([shard.checksums for shard in self.shards])

    def open_shards(self, folder: Path) -> list[TokenShard]:
        """The shards, which check their own files when they are first read."""
        dtype = np.dtype(self.dtype).newbyteorder("<")
        kind = ChatShard if self.chat else TokenShard
        return [kind(f"{folder}/{entry.name}.bin", dtype, entry.tokens, entry.checksums) for entry in self.shards]

    def notes(self) -> list[str]:
        """Lines for the user on text that was lost: empty records, unknown tokens, and any remarks on conversations."""
        notes = [f"left out {self.empty_documents:,} empty or null texts"] if self.empty_documents else []
        if self.unknown_tokens:
            notes.append(
                f"{self.unknown_tokens:,} tokens ({self.unknown_tokens / self.tokens:.1%}) are unknown to the "
                "tokenizer, so the text behind them is lost; use a tokenizer that covers this text"
            )
        return notes + (self.chat.notes() if self.chat else [])


def is_prepared(folder: Path) -> bool:
    """Whether the folder has a manifest of ours, even a damaged one. Many datasets have a manifest of their own."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return b'"inputs_hash"' in file.read(4096) or any((folder / n).exists() for n in (MARKER, "shard-00000.idx"))


def read_manifest(folder: Path) -> Manifest:
    """Reads a prepared folder's manifest, and refuses one that is damaged or from a later release."""
    tree = read_json(folder / MANIFEST)
    if isinstance(version := tree.get("format_version"), int) and version > CHAT_FORMAT:
        raise UserError(f"{folder} has data format {version}, and this release reads up to {CHAT_FORMAT}; upgrade")
    try:
        return Manifest.model_validate(tree)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{folder / MANIFEST} is not from `megatrain prepare`: {key} is missing or wrong") from None
