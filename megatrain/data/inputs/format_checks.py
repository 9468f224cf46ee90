"""Refuses a file that is plainly not the text to train on, with an error that says what the file is.

A file of unknown name is read as plain text, so without these checks a model would silently train on JSON syntax, web
archive headers or a Git LFS pointer. They only ever refuse a file, and never change how one is read.
"""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

from megatrain.data.file_formats import LFS_POINTER, open_unpacked
from megatrain.data.inputs.parts import MAX_DOCUMENT_BYTES, InputPart
from megatrain.errors import UserError

# Binary formats that corpora come in, by how they begin: what each is, and what to do with it.
BINARY_FORMATS = {
    rb"\x1f\x8b": "a gzip file; its name must end in .gz",
    rb"\x28\xb5\x2f\xfd": "a Zstandard file; its name must end in .zst",
    rb"\xfd7zXZ\0": "an xz file; its name must end in .xz",
    rb"BZh\d1AY": "a bzip2 file; its name must end in .bz2",
    rb"PAR1": "a Parquet file; its name must end in .parquet",
    rb"ARROW1|\xff{4}": "an Arrow file; its name must end in .arrow",
    rb"\x04\x22\x4d\x18": "an LZ4 file; unpack it",
    rb"7z\xbc\xaf|Rar!|.{257}ustar": "an archive; unpack it",
    rb"PK\x03\x04": "a zip archive, or a document such as .xlsx, .docx or .epub; unpack it or export its text",
    rb"%PDF-": "a PDF document; extract its text",
    rb"SQLite format 3": "a database; export its text as JSONL",
    rb"\x80[\x02-\x05]": "a Python pickle; export its text as JSONL",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
}
# Formats that wrap text in markup and are valid UTF-8 themselves, by how they begin.
WRAPPED_TEXT = {
    r"WARC/\d\.\d\n": "a web archive (WARC or WET)",
    r"(<\?xml[^>]*>\s*)?<mediawiki\b": "a MediaWiki dump",
    r"%PDF-\d": "a PDF document",
    r"\{\\rtf\d": "an RTF document",
}
_END_OF_TEXT = r"<\|endoftext\|>|<\|end_of_text\|>|<｜end▁of▁sentence｜>"
# Matches an end-of-text token that separates documents: one at the start or end of a line, or squeezed between words.
# Prose and code that only speak of such a token put it in quotes, or after a space in the middle of a line.
SEPARATOR = re.compile(
    rf"^(?:{_END_OF_TEXT}|</s>$|<eos>$)|(?:{_END_OF_TEXT})$|(?<=\S)(?:{_END_OF_TEXT})(?=\w)", re.MULTILINE
)
# Code and its documentation also show a model's output, separators and all, and they indent it.
INDENTED_LINE = re.compile(r"^(?:  |\t).*", re.MULTILINE)


def check_downloaded(part: InputPart) -> None:
    """Refuses a Git LFS pointer: the few lines that `git clone` without LFS leaves under the name of a large file."""
    if part.size < 1024 and not part.start and not part.earlier_rules:
        with open_unpacked(part.path, None) as (file, _):
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UserError(f"{part.path} is a Git LFS pointer, and not the file itself; run `git lfs pull`")


def refuse_binary(part: InputPart, problem: str) -> NoReturn:
    """Raises an error that names the file's binary format, or that states `problem` if the format is unknown."""
    with open_unpacked(part.path, part.compression) as (_, stream):
        head = stream.read(512)
    for pattern, what in BINARY_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise UserError(f"{part.path} {'unpacks to' if part.compression else 'is'} {what}")
    raise UserError(f"{problem}; if it is in another encoding, convert it, as with `iconv -f UTF-16 -t UTF-8`")


def refuse_encoding(part: InputPart) -> NoReturn:
    """Raises the error for a file that has failed to decode. It reads the file again to find the line."""
    number = 0
    with open_unpacked(part.path, part.compression) as (_, stream), suppress(UnicodeDecodeError):
        while line := stream.readline(MAX_DOCUMENT_BYTES):
            number += 1
            line.decode()
    refuse_binary(part, f"{part.path}, line {number} is not UTF-8 text")


def _record(line: str) -> dict[str, Any] | None:
    """The JSON object that the line holds, if it holds one."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def _check_not_records(start: str, part: InputPart) -> None:
    """Refuses JSONL, a JSON list or a table under a name that says plain text."""
    first, second, *_ = [*start.lstrip().split("\n", 2), ""]
    # Prose may follow one line of JSON, as front matter.
    if (record := _record(first)) and (part.field in record or not second or _record(second)):
        fields = "" if part.field in record else f", and name one of {', '.join(record)[:300]} with --text-field"
        raise UserError(
            f"{part.path} holds JSON records, but its name says plain text; rename it to end in .jsonl"
            f"{part.path[part.path.rfind('.') :] if part.compression else ''}{fields}"
        )
    if re.match(r'\s*\[\s*\{\s*"[^"\n]*"\s*:', start):
        raise UserError(f"{part.path} holds a JSON list, but its name says plain text; rename it to end in .json")
    for delimiter, suffix in ((",", ".csv"), ("\t", ".tsv")):
        names = [name.strip('"').lower() for name in first.split(delimiter)]
        is_header = part.field.lower() in names and all(re.fullmatch(r"(\w[\w :.-]*)?", name) for name in names)
        if is_header and len(names) > 1 and second.count(delimiter) >= len(names) - 1:
            raise UserError(f"{part.path} holds a table, but its name says plain text; rename it to end in {suffix}")


def _check_no_separators(start: str, part: InputPart) -> None:
    """Refuses text whose documents are joined by a spelt-out token such as <|endoftext|>, unless it is split there."""
    splits_at_a_token = re.search("<.+>", part.split_on or "")
    if splits_at_a_token or not re.search(rf"{_END_OF_TEXT}|</s>|<eos>", start):
        return
    found = SEPARATOR.findall(INDENTED_LINE.sub("", start))
    # A single one counts only if it has a line to itself.
    if len(found) > 1 or (found and f"\n{found[0]}\n" in start):
        raise UserError(
            f"{part.path} holds documents that {found[0]} separates, which would be trained on as text; "
            f"add --split-on '{found[0]}' (data.split_on when training)"
        )


def check_plain_text(start: str, part: InputPart) -> None:
    """Refuses a file that is to be read as plain text and is something else. `start` is its first block."""
    if "\0" in start[:1024]:
        refuse_binary(part, f"{part.path} starts with NUL bytes, so it is not UTF-8 text")
    if part.earlier_rules:
        return
    for pattern, name in WRAPPED_TEXT.items():
        if re.match(pattern, start):
            raise UserError(f"{part.path} is {name}, and not plain text; extract its text first")
    _check_not_records(start, part)
    _check_no_separators(start, part)
