"""Finds the input files that hold the same documents as an earlier one, such as `a.jsonl` and `a.jsonl.gz`."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

from megatrain.data.inputs.file_selection import COPY
from megatrain.data.inputs.find import Inputs
from megatrain.data.inputs.parts import InputPart
from megatrain.data.inputs.readers import read_texts

T = TypeVar("T")


def group_duplicates(items: Iterable[T], *keys: Callable[[T], Hashable]) -> list[list[T]]:
    """The groups of two or more items that agree in every key. A key is taken only of items that still have a match."""
    groups = [list(items)]
    for key in keys:
        by_key = defaultdict(list)
        for number, group in enumerate(groups):
            for item in group:
                by_key[number, key(item)].append(item)
        groups = [group for group in by_key.values() if len(group) > 1]
    return groups


def _hash_documents(part: InputPart, count: int | None) -> Hashable:
    """Files without any text are not copies of each other; they are counted as empty."""
    total = hashlib.sha256()
    for text in islice(read_texts([part]), count):
        total.update(f"{len(text)} {text}".encode())
    return part if total.digest() == hashlib.sha256().digest() else total.digest()


def find_copies(parts: Sequence[InputPart]) -> list[int]:
    """The indices of the parts to leave out. Only files of one size, or one name in several formats, are compared."""
    files = [i for i, part in enumerate(parts) if part.kind != "dataset" and not part.earlier_rules]
    first, whole = cache(lambda i: _hash_documents(parts[i], 1)), cache(lambda i: _hash_documents(parts[i], None))

    def bare_name(i: int) -> str:
        name = Path(parts[i].path)
        return Path(name.stem).stem if parts[i].compression else name.stem

    in_other_formats = [
        i
        for group in group_duplicates(files, bare_name)
        if len({(parts[i].kind, parts[i].compression) for i in group}) > 1
        for i in group
    ]
    groups = group_duplicates(files, lambda i: parts[i].size, first, whole)
    groups += group_duplicates(in_other_formats, bare_name, first, whole)
    return sorted({i for group in groups for i in group[1:]})


def without(parts: Sequence[InputPart], copies: Iterable[int]) -> list[InputPart]:
    left_out = set(copies)
    return [part for i, part in enumerate(parts) if i not in left_out]


def leave_out_copies(inputs: Inputs) -> Inputs:
    """The same inputs, with each copy named among what is left out."""
    copies = find_copies(inputs.parts)
    return Inputs(without(inputs.parts, copies), inputs.left_out | {inputs.parts[i].path: COPY for i in copies})
