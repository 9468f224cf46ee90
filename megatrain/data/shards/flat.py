"""Opens files that hold one token after another and have no index: nanoGPT's, llm.c's, OLMo's and datatrove's.

The tokens' type comes from the header of numpy or llm.c if there is one, and otherwise from the values themselves.
Documents are found by searching for the separator.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megatrain.data.file_formats import LFS_POINTER
from megatrain.data.shards.megatron import TokenShard, mapped_tokens
from megatrain.errors import UserError

# llm.c's header is 256 int32 values: one of these numbers, a version, and the count of tokens.
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
LLMC_HEADER_BYTES = 1024
LARGEST_VOCABULARY = 1 << 20
LONGEST_DOCUMENT = 1 << 20


@dataclass(eq=False)
class FlatShard(TokenShard):
    """A shard without an index. Set `separator` before asking for a `boundary`."""

    separator: int | None = None
    """The token that ends a document. It is known only once the tokenizer is."""

    @property
    def files(self) -> tuple[str, ...]:
        """The shard's one file."""
        return (self.path,)

    def boundary(self, position: int) -> int:
        """The first position from `position` on that follows a separator.

        If there is none within `LONGEST_DOCUMENT` tokens, the rest of the shard counts as one document.
        """
        if not position:
            return 0
        step = 1 << 14
        for start in range(position - 1, min(position + LONGEST_DOCUMENT, self.tokens), step):
            if len(found := np.flatnonzero(mapped_tokens(self)[start : start + step] == self.separator)):
                return start + int(found[0]) + 1
        return self.tokens


def _infer_dtype(file: BinaryIO, size: int) -> np.dtype:
    """The type of tokens in a file that does not state it.

    Every writer picks the width by its own rule, but the data shows it: two narrow tokens read as one wide one give a
    number far larger than any vocabulary.
    """
    sample = b"".join(os.pread(file.fileno(), 4096, size * i // 4 // 8 * 8) for i in range(4))
    for dtype in map(np.dtype, ("<u8", "<u4")):
        if size % dtype.itemsize == 0 and np.frombuffer(sample, dtype).max(initial=0) < LARGEST_VOCABULARY:
            return dtype
    return np.dtype("<u2")


def _numpy_shard(path: Path) -> FlatShard:
    array = np.load(path, mmap_mode="r")
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} holds an array of {array.dtype}, shaped {array.shape}, and not integers row by row")
    return FlatShard(str(path), array.dtype, array.size, header_bytes=array.offset)


def open_flat(path: Path) -> FlatShard:
    """Opens a flat file of any of the known layouts, and refuses one that plainly holds something else."""
    try:
        with path.open("rb") as file:
            head, size = file.read(32), os.fstat(file.fileno()).st_size
            if head.startswith(b"\x93NUMPY"):
                return _numpy_shard(path)
            if head.startswith(LFS_POINTER):
                raise UserError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull`")
            if head.startswith(b"PK\x03\x04"):
                raise UserError(f"{path} is a zip archive, such as torch.save writes, and not a file of tokens")
            if name := LLMC_TYPES.get(int.from_bytes(head[:4], "little")):
                tokens = int.from_bytes(head[8:12], "little")
                return FlatShard(str(path), np.dtype(name), tokens, header_bytes=LLMC_HEADER_BYTES)
            dtype = _infer_dtype(file, size)
            return FlatShard(str(path), dtype, size // dtype.itemsize)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as tokens: {getattr(error, 'strerror', None) or error}") from None
