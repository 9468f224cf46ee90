"""Defines `InputPart`, the unit in which raw text is read, and the hashes that identify a list of parts.

There are two hashes. `parts_key` needs only paths and dates, so it is quick, and changes when a file is merely touched
or moved. `InputPart.checksum` reads the content, and changes only when the documents may have.
"""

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
    """The file's path, or the dataset's name."""
    kind: str
    """One of text, json, csv, arrow, parquet and dataset."""
    size: int
    """Bytes on disk. For a dataset's shard it is only a nominal figure."""
    stamp: str
    """The file's or dataset's stamp when it was found. It changes whenever the content may have."""
    compression: str | None = None
    start: int = 0
    """The first byte of the range, or the number of the dataset's shard."""
    revision: str | None = None
    """The commit of a dataset on the hub."""
    field: str = "text"
    """This and the next two are the options --text-field, --split-on and --quoting."""
    split_on: str | None = None
    quoting: str | None = None
    earlier_rules: bool = False
    """Whether to read it as release 0.2 did, without the checks for likely misreads."""
    chat: str | None = None
    """Set if the records are conversations: the key of their `ChatEncoder`, as the tokens depend on the template."""

    def cut(self, size: int) -> list["InputPart"]:
        """Divides the part into ranges of at most `size` bytes if it is uncompressed JSON. Any other stays whole.

        So do conversations, since each has to know its line.
        """
        if self.kind != "json" or self.compression or self.chat or self.size <= size:
            return [self]
        return [replace(self, start=start, size=min(size, self.size - start)) for start in range(0, self.size, size)]

    @property
    def selection(self) -> tuple[Any, ...]:
        """Which of the content is read, and how. It goes into saved hashes, so its form must not change."""
        selection = (self.start, self.size, self.field, self.split_on)
        return (*selection, *filter(None, (self.quoting, self.chat)))

    def checksum(self) -> str:
        """Reads the part, and hashes all that decides its documents."""
        if self.kind == "dataset":
            return digest(dataset_checksum(self.path, self.revision, self.stamp), self.selection)
        # A range depends on whether a line ends just before it, and on the rest of its last line.
        first, stop = max(self.start - 1, 0), self.start + self.size
        total = hashlib.sha256()
        with open_unpacked(self.path, None) as (file, _):
            file.seek(first)
            for offset in range(first, stop, 1 << 20):
                total.update(file.read(min(1 << 20, stop - offset)))
            total.update(file.readline(MAX_DOCUMENT_BYTES))
        return digest(total.hexdigest(), self.kind, self.selection)


def parts_key(parts: Sequence[InputPart]) -> str:
    """A hash of the parts' paths, stamps and options, which is equal as long as nothing has touched the files.

    Manifests hold it, so it is part of the format.
    """
    return digest([(os.path.abspath(part.path), part.stamp, *part.selection) for part in parts])


def place_of(part: InputPart) -> tuple[str, int, str]:
    """Identifies what a part reads. It is equal for parts that reach the same content through different links."""
    return os.path.realpath(part.path), part.start, part.field
