"""Finds the test and validation files of a downloaded dataset by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from megatrain.data.formats import format_of

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ld[-_]?out)(?![a-z])")
# Shard numbers, with the hash that `datasets` once put after them.
_NUMBERS = re.compile(r"[-_. ]*\d+(-of-\d+(-[0-9a-f]{16})?)?")


def _patterns(names: Sequence[str], split: re.Pattern[str]) -> set[str]:
    """The path up to each of its components that names a split, with that word and the shard numbers taken out."""
    return {
        _NUMBERS.sub("", split.sub("*", "/".join(names[: depth + 1])))
        for depth, name in enumerate(names)
        if split.search(name)
    }


def _is_named_for_a_split(names: Sequence[str]) -> bool:
    """Whether a folder or the file has no other name than a split's, as in `val.jsonl.zst` or `test/00.parquet`."""
    bare = (_NUMBERS.sub("", name.partition(".")[0]) for name in names)
    return any(map(_HELD_OUT.fullmatch, bare)) and not _TRAIN.search(names[-1])


def find_held_out(paths: Sequence[Path], plain_text: bool) -> list[Path]:
    """The paths that hold a test or validation split, unless all of them do.

    A name counts if it differs from a training file's or folder's only in the split and the numbers, so that notes
    such as `test-plan.md` and code such as `test_model.py` are read. Files of records or tokens count also where the
    split is their whole name. `plain_text` says that the paths of no known format are text, and not tokens.
    """
    if len(paths) < 2 or not _HELD_OUT.search(" ".join(map(str, paths)).lower()):
        return []
    absolute = [os.path.abspath(path) for path in paths]
    shared = len(os.path.commonpath(absolute).rstrip(os.sep)) + 1
    names = [path[shared:].lower().split(os.sep) for path in absolute]
    training = {pattern for parts in names for pattern in _patterns(parts, _TRAIN)}
    found = []
    for path, parts in zip(paths, names, strict=True):
        is_text = plain_text and format_of(path)[0] in (None, "text")
        if _patterns(parts, _HELD_OUT) & training or (not is_text and _is_named_for_a_split(parts)):
            found.append(path)
    return found if len(found) < len(paths) else []
