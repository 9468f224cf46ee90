"""Reads and writes Megatron's indexed format: tokens in a .bin file, and where each document lies in an .idx file.

After its header, the index has three arrays: each sequence's length in tokens (int32), each sequence's byte offset
(int64), and each document's first sequence, followed by the number of sequences (int64). megatrain writes one sequence
for each document. Both files are memory-mapped, so opening a shard reads almost nothing.
"""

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
    """The type in which `prepare` stores the ids of a vocabulary of this size."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


def index_bytes(lengths: Path, dtype: np.dtype) -> Iterator[bytes]:
    """Yields the content of an .idx file in chunks. `lengths` is a file with each document's length as an int32."""
    count = lengths.stat().st_size // 4
    chunk = 1 << 18

    def length_chunks() -> Iterator[np.ndarray]:
        return (np.fromfile(lengths, "<i4", chunk, offset=4 * start) for start in range(0, count, chunk))

    code = next(code for code, name in DTYPES.items() if np.dtype(name) == dtype)
    yield HEADER.pack(MAGIC, 1, code, count, count + 1)
    yield from (some.tobytes() for some in length_chunks())
    # The byte offsets.
    bytes_before = 0
    for some in length_chunks():
        sizes = some.astype("<i8") * dtype.itemsize
        yield (bytes_before + np.cumsum(sizes) - sizes).tobytes()
        bytes_before += int(sizes.sum())
    # Document i begins at sequence i.
    for start in range(0, count + 1, chunk):
        yield np.arange(start, min(start + chunk, count + 1), dtype="<i8").tobytes()


def _memory_map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)
    return memory


def read_index(prefix: str) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    """The tokens' type, each sequence's length and byte offset, and each document's first sequence."""
    try:
        memory = _memory_map(f"{prefix}.idx")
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
    """Whether an .idx file is Megatron's, as other programs use that suffix too.

    One beside a .bin file counts even if it is damaged.
    """
    if path.with_suffix(".bin").exists():
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


@dataclass(eq=False)
class TokenShard:
    """A .bin file of `tokens` ids of type `dtype`, with its index beside it. `mapped_tokens` gives its content."""

    path: str
    dtype: np.dtype
    tokens: int
    checksums: tuple[str, ...] | None = None
    """The SHA-256 sums of its files, if a manifest gives them."""
    header_bytes: int = 0
    """The bytes before the first token, which only flat files have."""
    verified: bool = field(default=False, init=False)
    """Once it is set, the checksums are not compared again."""

    @classmethod
    def open(cls, prefix: str) -> "TokenShard":
        """Opens `prefix.bin`, and takes its type and length from `prefix.idx`."""
        dtype, lengths, offsets, _ = read_index(prefix)
        tokens = int(offsets[-1]) // dtype.itemsize + int(lengths[-1]) if len(lengths) else 0
        return cls(f"{prefix}.bin", dtype, tokens)

    @property
    def prefix(self) -> str:
        """The path without its suffix, which is how Megatron names a shard."""
        return os.path.splitext(self.path)[0]

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of all the shard's files, that of the tokens first."""
        return self.path, f"{self.prefix}.idx"

    def check_size(self) -> None:
        """Refuses a shard with a missing file, or with more or fewer bytes of tokens than it should have."""
        try:
            size, *_ = [os.stat(file).st_size for file in self.files]
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}; copy or prepare it again") from None
        if size != (expected := self.header_bytes + self.tokens * self.dtype.itemsize):
            raise UserError(f"{self.path} has {size:,} bytes and should have {expected:,}; copy it again")

    def check_checksums(self) -> None:
        """Reads its files whole and refuses a mismatch, unless the shard is verified already or has no checksums."""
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
        """The position of the first document that starts at or after token `position`, or else the shard's end."""
        _, _, offsets, documents = read_index(self.prefix)

        def start(sequence: int) -> int:
            return int(offsets[sequence]) // self.dtype.itemsize if 0 <= sequence < len(offsets) else self.tokens

        # numpy's own search would first copy these arrays, which the odd-sized header leaves unaligned.
        found = bisect_left(documents, position, key=start)
        # The index is verified only later, and until then a damaged one must not lead outside the shard.
        return min(max(start(documents[found]), position), self.tokens) if found < len(documents) else self.tokens


def _max_open_maps() -> int:
    """How many shards stay mapped at once.

    Each map holds a file descriptor. A corpus may have more shards than a process has descriptors, and the rest of the
    job needs some too.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 256 if limit == resource.RLIM_INFINITY else min(256, limit // 8)


@lru_cache(maxsize=_max_open_maps())
def mapped_tokens(shard: TokenShard) -> np.ndarray:
    """The shard's tokens as a read-only array on a memory map. A shard that has checksums is verified first."""
    shard.check_size()
    shard.check_checksums()
    try:
        return np.frombuffer(_memory_map(shard.path), shard.dtype, offset=shard.header_bytes)
    except OSError as error:
        raise UserError(f"cannot read {shard.path}: {error.strerror}") from None
