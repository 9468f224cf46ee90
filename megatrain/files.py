"""Reads and writes files in the ways that several packages need.

`write_atomically` makes a file that is whole or absent, whenever the process or the machine dies. The rest expands the
user's paths, computes checksums, and writes the header of a safetensors file.
"""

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
    """Returns a path that the user typed, with a leading `~` or `~user` replaced by that home folder.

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
    """Writes a temporary file, syncs it to disk, and renames it to `path`, which it replaces."""
    with temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def write_json(path: Path, tree: Any) -> None:
    """Writes indented JSON, atomically."""
    write_atomically(path, [json.dumps(tree, indent=2).encode(), b"\n"])


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. Anything else, or a missing file, is a UserError that names the path."""
    try:
        tree = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing, truncated or not JSON: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold a JSON object")
    return tree


def sync(*paths: Path) -> None:
    """Waits until these files are on the disk. For a folder, that means the names in it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def safetensors_header(
    tensors: Iterable[tuple[str, str, Sequence[int], int]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Returns the header of a safetensors file, and the offset in that file at which each tensor's bytes belong.

    Each tensor is given as (name, dtype, shape, size in bytes). Give the widest dtypes first, to keep all aligned.

    The library's own writer needs all of a file's tensors at once, may copy each, and holds the interpreter's lock.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    starts = {}
    end = 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        starts[name] = end
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    encoded = len(text).to_bytes(8, "little") + text
    return encoded, {name: len(encoded) + start for name, start in starts.items()}


def checksum(path: str | Path) -> str:
    """Returns the SHA-256 of a file, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """Returns a short hash of JSON values, to name a file or an id after them."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
