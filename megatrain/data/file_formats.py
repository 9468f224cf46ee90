"""Tells a file's format and compression from its name, opens it unpacked, and notices when it has changed."""

import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatrain.errors import UserError

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".parquet": "parquet",
}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
# How the small text file begins that Git LFS leaves in place of a file that it has not downloaded.
LFS_POINTER = b"version https://git-lfs"


def format_of(path: Path) -> tuple[str | None, str | None]:
    """Returns (kind, compression), such as ("json", "zstd") for `a.jsonl.zst`.

    Either is None if the name does not state it.
    """
    compression = COMPRESSIONS.get(path.suffix.lower())
    return KINDS.get(Path(path.stem if compression else path.name).suffix.lower()), compression


def bare_name(path: Path) -> str:
    """The file's name without the suffixes of its format and compression: `a` for `a.jsonl.zst`."""
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSIONS else path.stem


def stamp(path: str | Path) -> str:
    """The file's size and dates, which change whenever its content may have.

    It is quick to get, so it decides whether a slow checksum is needed.
    """
    # The change time shows an edit even where a copy has put the old size and date back.
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def open_unpacked(path: str, compression: str | None) -> Iterator[tuple[Any, Any]]:
    """Yields the raw file and a stream of its unpacked bytes. Failing to read either one is a UserError.

    The raw file's position shows how far the reading has got. Without compression the two are one object.
    """
    read_errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    try:
        with open(path, "rb") as file:
            stream: Any = file
            if compression == "gzip":
                stream = gzip.GzipFile(fileobj=file)
            elif compression == "xz":
                stream = lzma.LZMAFile(file)  # noqa: SIM115
            elif compression == "zstd":
                if sys.version_info >= (3, 14):
                    from compression import zstd
                else:
                    from backports import zstd

                read_errors += (zstd.ZstdError,)
                # The wide window admits files from `zstd --long=31`.
                stream = zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
            elif compression == "bz2":
                import pyarrow

                # Python's own reader ends without an error at a damaged block of what pbzip2 writes.
                stream = io.BufferedReader(pyarrow.CompressedInputStream(file, "bz2"))
            yield file, stream
            # Python's xz reader does the same between joined archives, and leaves the rest of the file unread.
            if compression == "xz" and not stream.peek(1) and file.read(1):
                raise EOFError("what follows its first archive is damaged")
    except read_errors as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
