"""A prepared folder. Its manifest is written last, so a folder that has one is whole."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from megatrain.data.shards import Shard
from megatrain.errors import UserError
from megatrain.files import checksum, digest, read_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class ShardEntry(BaseModel):
    name: str
    documents: int
    tokens: int
    empty_documents: int
    bin_sha256: str
    idx_sha256: str


class TokenizerEntry(BaseModel):
    hash: str
    vocab_size: int
    eos_id: int
    bos_id: int | None


class Manifest(BaseModel):
    format_version: int
    documents: int
    tokens: int
    empty_documents: int
    dtype: str
    tokenizer: TokenizerEntry
    inputs_hash: str
    """Tells a repeated `prepare` from one of other inputs."""
    shards: list[ShardEntry]

    @property
    def fingerprint(self) -> str:
        return digest([(shard.bin_sha256, shard.idx_sha256) for shard in self.shards])

    def open_shards(self, folder: Path) -> list[Shard]:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        shards = [Shard(f"{folder}/{entry.name}", dtype, entry.tokens) for entry in self.shards]
        for shard in shards:
            shard.check_size()
        return shards

    def verify(self, folder: Path) -> None:
        for entry in self.shards:
            for suffix, expected in (("bin", entry.bin_sha256), ("idx", entry.idx_sha256)):
                if not (path := folder / f"{entry.name}.{suffix}").is_file() or checksum(path) != expected:
                    raise UserError(f"{path} is missing or does not match its checksum; copy or prepare it again")


def read_manifest(folder: Path) -> Manifest:
    tree = read_json(folder / MANIFEST)
    if isinstance(version := tree.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} has data format {version}, and this release reads up to {FORMAT_VERSION}; upgrade")
    try:
        return Manifest.model_validate(tree)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{folder / MANIFEST} is not from `megatrain prepare`: {key} is missing or wrong") from None
