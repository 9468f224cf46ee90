"""Finds the input files that hold the same documents as an earlier one, such as `a.jsonl` and `a.jsonl.gz`.

Comparing whole files is slow, so the candidates are narrowed down in stages: by size or name, then by their first
document, and only then by all their documents.
"""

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
    """The groups of two or more items that agree in every key.

    A key is computed only for items that still have a match, so put the cheap keys first.
    """
    groups = [list(items)]
    for key in keys:
        by_key = defaultdict(list)
        for number, group in enumerate(groups):
            for item in group:
                by_key[number, key(item)].append(item)
        groups = [group for group in by_key.values() if len(group) > 1]
    return groups


def _hash_documents(part: InputPart, count: int | None) -> Hashable:
    """A key that is equal for parts whose first `count` documents are equal. None takes all documents."""
    total = hashlib.sha256()
    for text in islice(read_texts([part]), count):
        total.update(f"{len(text)} {text}".encode())
    # Files without any text are not copies of each other; they are counted as empty.
    is_empty = total.digest() == hashlib.sha256().digest()
    return part if is_empty else total.digest()


def find_copies(parts: Sequence[InputPart]) -> list[int]:
    """The indices of the parts that repeat an earlier one.

    Only files of one size, or of one name in several formats, are compared.
    """
    files = [i for i, part in enumerate(parts) if part.kind != "dataset" and not part.earlier_rules]
    first_document = cache(lambda i: _hash_documents(parts[i], 1))
    all_documents = cache(lambda i: _hash_documents(parts[i], None))

    def bare_name(i: int) -> str:
        name = Path(parts[i].path)
        return Path(name.stem).stem if parts[i].compression else name.stem

    in_other_formats = [
        i
        for group in group_duplicates(files, bare_name)
        if len({(parts[i].kind, parts[i].compression) for i in group}) > 1
        for i in group
    ]
    groups = group_duplicates(files, lambda i: parts[i].size, first_document, all_documents)
    groups += group_duplicates(in_other_formats, bare_name, first_document, all_documents)
    return sorted({i for group in groups for i in group[1:]})


def without(parts: Sequence[InputPart], copies: Iterable[int]) -> list[InputPart]:
    """The parts other than those at the given indices."""
    left_out = set(copies)
    return [part for i, part in enumerate(parts) if i not in left_out]


def leave_out_copies(inputs: Inputs) -> Inputs:
    """The same inputs, with each copy named among what is left out."""
    copies = find_copies(inputs.parts)
    return Inputs(without(inputs.parts, copies), inputs.left_out | {inputs.parts[i].path: COPY for i in copies})
