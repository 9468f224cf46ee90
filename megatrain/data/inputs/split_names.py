"""Recognises the test and validation files of a downloaded dataset by their names, so that they are not trained on.

A word such as "test" in a path proves little by itself. The main sign is a twin among the other paths that has "train"
in the same place, as `wiki-valid.txt` has in `wiki-train.txt`.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatrain.data.file_formats import bare_name, format_of

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_JUST_TRAIN = re.compile(r"(?<![a-z])train(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ld[-_]?out)(?![a-z])")
# Shard numbers, with the hash that `datasets` once put after them.
_NUMBERS = re.compile(r"[-_. ]*\d+(-of-\d+(-[0-9a-f]{16})?)?")


def _split_patterns(names: Sequence[str], split: re.Pattern[str]) -> dict[str, int]:
    """Maps the path up to each component that names a split, made generic, to that component's depth.

    The split's word becomes `*` and shard numbers are dropped, so `data/test-001.json` gives `data/*.json`.
    """
    return {
        _NUMBERS.sub("", split.sub("*", "/".join(names[: depth + 1]))): depth
        for depth, name in enumerate(names)
        if split.search(name)
    }


def _is_named_for_a_split(names: Sequence[str]) -> bool:
    """Whether a folder or the file has no other name than a split's, as in `val.jsonl.zst` or `test/00.parquet`."""
    stem = bare_name(Path(names[-1]))
    # The innermost name decides, so `test/train/00.parquet` is the training split of a dataset called test.
    for name in (stem, *reversed(names[:-1])):
        if _TRAIN.search(name):
            return False
        if _HELD_OUT.fullmatch(_NUMBERS.sub("", name)):
            return True
    return False


def _folders_with_other_names(paths: Iterable[Sequence[str]]) -> set[tuple[str, ...]]:
    """The folders that hold something whose name has no split's word in it."""
    entries = {tuple(names[: depth + 1]) for names in paths for depth in range(len(names))}
    return {entry[:-1] for entry in entries if not (_TRAIN.search(entry[-1]) or _HELD_OUT.search(entry[-1]))}


def find_held_out(paths: Sequence[Path], plain_text: bool, doubtful: bool = False) -> list[Path]:
    """The paths that hold a test or validation split, unless all of them do.

    A name counts if it differs from a training file's or folder's only in the split and the numbers. Files of records
    or tokens count also where the split is their whole name. `plain_text` says that the paths of no known format are
    text, and not tokens.

    Notes and code use the same words, as in `training.md` and `testing.md`, or `train.py` and `eval.py`. Where such
    names stand among others, only `.txt` files beside one that says `train` count. `doubtful` includes the rest.
    """
    if len(paths) < 2 or not _HELD_OUT.search(" ".join(map(str, paths)).lower()):
        return []
    absolute = [os.path.abspath(path) for path in paths]
    shared_length = len(os.path.commonpath(absolute).rstrip(os.sep)) + 1
    names = [path[shared_length:].lower().split(os.sep) for path in absolute]
    training = {pattern for parts in names for pattern in _split_patterns(parts, _TRAIN)}
    just_train = {pattern for parts in names for pattern in _split_patterns(parts, _JUST_TRAIN)}
    mixed_folders = _folders_with_other_names(names)

    def is_held_out(path: Path, parts: Sequence[str]) -> bool:
        twins = {pattern: depth for pattern, depth in _split_patterns(parts, _HELD_OUT).items() if pattern in training}
        if not plain_text or format_of(path)[0] not in (None, "text"):
            return bool(twins) or _is_named_for_a_split(parts)
        is_txt = not {".txt", ".text"}.isdisjoint(Path(parts[-1]).suffixes)
        return any(
            doubtful or (is_txt and pattern in just_train) or tuple(parts[:depth]) not in mixed_folders
            for pattern, depth in twins.items()
        )

    found = [path for path, parts in zip(paths, names, strict=True) if is_held_out(path, parts)]
    return found if len(found) < len(paths) else []
