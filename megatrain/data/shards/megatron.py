"""Megatron's indexed format: tokens in a .bin file, and where each document lies in an .idx file."""

import mmap
import os
import resource
import struct
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from megatrain.errors import UserError
from megatrain.files import checksum

# Magic, version, code of the tokens' type, sequences, documents + 1.
HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


def index_bytes(lengths: Path, dtype: np.dtype) -> Iterator[bytes]:
    """The .idx, piece by piece, for a file of int32 document lengths."""
    count, step = lengths.stat().st_size // 4, 1 << 18
    starts, end = range(0, count, step), 0
    code = next(code for code, name in DTYPES.items() if np.dtype(name) == dtype)
    yield HEADER.pack(MAGIC, 1, code, count, count + 1)
    yield from (np.fromfile(lengths, "<i4", step, offset=4 * start).tobytes() for start in starts)
    for start in starts:
        sizes = np.fromfile(lengths, "<i4", step, offset=4 * start).astype("<i8") * dtype.itemsize
        yield (end + np.cumsum(sizes) - sizes).tobytes()
        end += int(sizes.sum())
    for start in range(0, count + 1, step):
        yield np.arange(start, min(start + step, count + 1), dtype="<i8").tobytes()


def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)
    return memory


def _index(prefix: str) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    """The tokens' type, each sequence's length and byte offset, and each document's first sequence."""
    try:
        memory = _map(f"{prefix}.idx")
        magic, version, code, count, documents = HEADER.unpack_from(memory)
        if (magic, version) != (MAGIC, 1) or code not in DTYPES:
            raise ValueError("its header is of another format")
        return (
            np.dtype(DTYPES[code]),
            np.frombuffer(memory, "<i4", count, HEADER.size),
            np.frombuffer(memory, "<i8", count, HEADER.size + 4 * count),
            np.frombuffer(memory, "<i8", documents, HEADER.size + 12 * count),
        )
    except (OSError, ValueError, OverflowError, struct.error) as error:
        raise UserError(f"{prefix}.idx is not a whole Megatron index: {error}") from None


def is_megatron_index(path: Path) -> bool:
    """Other programs write .idx files too. One beside a .bin file counts even if it is damaged."""
    if path.with_suffix(".bin").exists():
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


@dataclass(eq=False)
class TokenShard:
    """A file of tokens, with its index beside it."""

    path: str
    dtype: np.dtype
    tokens: int
    checksums: tuple[str, str] | None = None
    """The SHA-256 sums of the two files, if a manifest gives them."""
    header_bytes: int = 0
    verified: bool = field(default=False, init=False)

    @classmethod
    def open(cls, prefix: str) -> "TokenShard":
        dtype, lengths, offsets, _ = _index(prefix)
        tokens = int(offsets[-1]) // dtype.itemsize + int(lengths[-1]) if len(lengths) else 0
        return cls(f"{prefix}.bin", dtype, tokens)

    @property
    def prefix(self) -> str:
        return os.path.splitext(self.path)[0]

    @property
    def files(self) -> tuple[str, ...]:
        return self.path, f"{self.prefix}.idx"

    def check_size(self) -> None:
        try:
            size, *_ = [os.stat(file).st_size for file in self.files]
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}; copy or prepare it again") from None
        if size != (expected := self.header_bytes + self.tokens * self.dtype.itemsize):
            raise UserError(f"{self.path} has {size:,} bytes and should have {expected:,}; copy it again")

    def check_checksums(self) -> None:
        """Reads both files whole, unless they are verified already or have no checksums."""
        if self.verified or not self.checksums:
            return
        for file, expected in zip(self.files, self.checksums, strict=True):
            try:
                if checksum(file) != expected:
                    raise UserError(f"{file} does not match its checksum; copy or prepare it again")
            except OSError as error:
                raise UserError(f"cannot read {file}: {error.strerror}; copy or prepare it again") from None
        self.verified = True

    def boundary(self, position: int) -> int:
        """The first start of a document at or after this token, or the shard's end."""
        _, _, offsets, documents = _index(self.prefix)

        def start(sequence: int) -> int:
            return int(offsets[sequence]) // self.dtype.itemsize if 0 <= sequence < len(offsets) else self.tokens

        # numpy's own search would first copy these arrays, which the odd-sized header leaves unaligned.
        found = bisect_left(documents, position, key=start)
        # The index is verified only later, and until then a damaged one must not lead outside the shard.
        return min(max(start(documents[found]), position), self.tokens) if found < len(documents) else self.tokens


def _most_maps() -> int:
    """Each map holds a file descriptor. A corpus may have more shards than that, and the job needs descriptors too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 256 if limit == resource.RLIM_INFINITY else min(256, limit // 8)


@lru_cache(maxsize=_most_maps())
def mapped(shard: TokenShard) -> np.ndarray:
    """The shard's tokens. Whoever reads a shard that has checksums gets it verified first."""
    shard.check_size()
    shard.check_checksums()
    try:
        return np.frombuffer(_map(shard.path), shard.dtype, offset=shard.header_bytes)
    except OSError as error:
        raise UserError(f"cannot read {shard.path}: {error.strerror}") from None
