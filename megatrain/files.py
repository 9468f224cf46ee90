"""Files that are whole or absent, the checksums that name them, and the formats that several layers write."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.errors import UserError
from megatrain.removal import temporary_beside


def expand_home(path: str | Path) -> Path:
    """A path as the user typed it, with a leading `~` or `~user` replaced by that home folder.

    It need not exist. One that cannot even be looked up, as its name is too long or its folder closed, is refused.
    """
    try:
        expanded = Path(path).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            expanded.lstat()
        return expanded
    except OSError as error:
        raise UserError(f"cannot use the path {path}: {error.strerror}") from None
    except RuntimeError:
        user = Path(path).parts[0][1:]
        raise UserError(f"{path} names the home of a user {user!r}, who has none; try ~/{str(path)[1:]}") from None


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    with temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def write_json(path: Path, tree: Any) -> None:
    write_atomically(path, [json.dumps(tree, indent=2).encode(), b"\n"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        tree = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing, truncated or not JSON: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold a JSON object")
    return tree


def sync(*paths: Path) -> None:
    """Files or folders."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def safetensors_header(
    tensors: Iterable[tuple[str, str, Sequence[int], int]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """For (name, dtype, shape, bytes), widest dtype first to keep all aligned: the header, and where each starts.

    The library's own writer needs all of a file's tensors at once, may copy each, and holds the interpreter's lock.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    starts, end = {}, 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        starts[name], end = end, end + size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def checksum(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """A short name for JSON values."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
