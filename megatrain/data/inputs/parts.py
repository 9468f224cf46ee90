"""From what a user types (files, folders, globs, dataset names) to an ordered list of parts to read."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatrain.data.file_formats import open_unpacked
from megatrain.data.inputs.hf_datasets import dataset_checksum
from megatrain.files import digest

MAX_DOCUMENT_BYTES = 128 << 20


@dataclass(frozen=True)
class InputPart:
    """A file, the lines of a JSONL file that begin in a range of bytes, or shard `start` of a dataset."""

    path: str
    kind: str
    size: int
    stamp: str
    """Changes when the content may have."""
    compression: str | None = None
    start: int = 0
    revision: str | None = None
    """The commit of a dataset on the hub."""
    field: str = "text"
    split_on: str | None = None
    quoting: str | None = None
    earlier_rules: bool = False
    """Read it as release 0.2 did, without the checks for likely misreads."""

    def cut(self, size: int) -> list["InputPart"]:
        """Ranges of at most this size, where the format lets a reader start anywhere."""
        if self.kind != "json" or self.compression or self.size <= size:
            return [self]
        return [replace(self, start=start, size=min(size, self.size - start)) for start in range(0, self.size, size)]

    @property
    def selection(self) -> tuple[Any, ...]:
        """Which of the content is read, and how."""
        return self.start, self.size, self.field, self.split_on, *([self.quoting] if self.quoting else [])

    def checksum(self) -> str:
        """Reads the part, and hashes all that decides its documents."""
        if self.kind == "dataset":
            return digest(dataset_checksum(self.path, self.revision, self.stamp), self.selection)
        # A range depends on whether a line ends just before it, and on the rest of its last line.
        total, first, stop = hashlib.sha256(), max(self.start - 1, 0), self.start + self.size
        with open_unpacked(self.path, None) as (file, _):
            file.seek(first)
            for offset in range(first, stop, 1 << 20):
                total.update(file.read(min(1 << 20, stop - offset)))
            total.update(file.readline(MAX_DOCUMENT_BYTES))
        return digest(total.hexdigest(), self.kind, self.selection)


def parts_key(parts: Sequence[InputPart]) -> str:
    """Equal for the same files, as long as nothing has touched them. Manifests hold it, so it is part of the format."""
    return digest([(os.path.abspath(part.path), part.stamp, *part.selection) for part in parts])


def place_of(part: InputPart) -> tuple[str, int, str]:
    """Equal for parts that read the same thing, by whichever link they reach it."""
    return os.path.realpath(part.path), part.start, part.field
