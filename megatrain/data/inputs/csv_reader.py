"""Reads the text column of a CSV or TSV file.

The delimiter is the one under which the header has that column. Rows are parsed strictly: a row with the wrong number
of cells, or quotes that can be read in two ways, is an error, since a guess would silently join or cut documents.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NoReturn

from megatrain.data.inputs.chat_records import MESSAGE_FIELDS
from megatrain.data.inputs.parts import MAX_DOCUMENT_BYTES, InputPart
from megatrain.errors import UserError

ESCAPED_QUOTE = re.compile(r'(^|\t)"[^"\t]*""[^"\t]+""')
LITERAL_QUOTES_ADVICE = "if its quotes are part of the text, add --quoting none (data.quoting when training)"


def refuse_missing_field(where: str, field: str, fields: Collection[str]) -> NoReturn:
    """Raises the error for a record or table without the text field, and lists the fields that it has."""
    advice = "Name one with --text-field, or data.text_field when training"
    if field == "text" and not {*MESSAGE_FIELDS, "completion"}.isdisjoint(fields):
        advice = f"If these are conversations, use `megatrain prepare --chat`. Otherwise: {advice}"
    raise UserError(f"{where} has no field {field!r}; its fields are: {', '.join(fields)[:1000]}. {advice}")


def _column_names(line: str, delimiter: str, field: str) -> list[str]:
    """The names in a header line. Spreadsheets capitalise them, so one that matches `field` in any case becomes it."""
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return names if field in names else [field if name.lower() == field.lower() else name for name in names]


def _read_header(lines: Iterator[tuple[int, str]], part: InputPart) -> tuple[int, str, str, list[str]]:
    """Consumes the lines up to the header. Returns its line number and text, the delimiter, and the columns' names."""
    filled = ((number, line) for number, line in lines if line.strip(",;\t \n"))
    number, line = next(filled, (0, ""))
    delimiters = ",\t;|"
    if stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t ]*\n?', line, re.IGNORECASE):  # Excel's way to name it
        delimiters = stated[1]
        number, line = next(filled, (0, ""))
    headers = {mark: _column_names(line, mark, part.field) for mark in delimiters}
    usual = "\t" if ".tsv" in part.path.lower()[-9:] else ","
    delimiter = max(headers, key=lambda mark: (part.field in headers[mark], len(headers[mark]), mark == usual))
    header = headers[delimiter]
    if line and part.field not in header:
        where = f"{part.path}, line {number}, which must be the header,"
        if part.chat and part.field == "prompt":
            raise UserError(
                f"{where} has no column 'prompt'; its columns are: {', '.join(header)[:1000]}. Call the user's text "
                "prompt, and a reply completion. `prepare` also takes a column of messages, named by --text-field"
            )
        refuse_missing_field(where, part.field, header)
    if header.count(part.field) > 1:
        raise UserError(f"{part.path} has {header.count(part.field)} columns named {part.field!r}; rename all but one")
    return number, line, delimiter, header


class _QuotingCheck:
    """Some TSV files quote their cells as CSV does, and others have no quoting. This notices when that is unclear."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._quoted_cell = self._bare_quote = self._escaped_quote = False

    def is_unclear(self, lines: list[str]) -> bool:
        """Call it with the lines of each row that CSV's rules have read. True if the quotes may be text instead."""
        # Only a program that quotes cells doubles the quotes inside one, and that settles it for the whole file.
        self._escaped_quote = self._escaped_quote or any(map(ESCAPED_QUOTE.search, lines))
        if self._escaped_quote:
            return False
        if len(lines) > 1:
            # Quotes have joined lines of which each would also be a whole row.
            return all(line.count("\t") == self._columns - 1 for line in lines if line != "\n")
        if '"' in lines[0] and len(cells := lines[0].split("\t")) == self._columns:
            # A program that quotes cells would have quoted every one that holds a quote.
            self._quoted_cell |= any(cell.startswith('"') for cell in cells)
            self._bare_quote |= any('"' in cell and not cell.lstrip().startswith('"') for cell in cells)
        return self._quoted_cell and self._bare_quote


def table_documents(text: Iterable[str], part: InputPart) -> Iterator[Any]:
    """Yields the text cell of each row, or for conversations the row as a record. `text` is the file's lines."""
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    lines = enumerate(text, 1)
    number, header_line, delimiter, header = _read_header(lines, part)
    column = header.index(part.field) if header_line else 0
    row_lines: list[str] = []  # The lines of the current row, as a quoted cell may span several.

    def recorded_lines() -> Iterator[str]:
        for _, line in lines:
            row_lines.append(line)
            yield line

    rows = csv.reader(
        recorded_lines(),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in header_line,
        quoting=csv.QUOTE_NONE if part.quoting == "none" else csv.QUOTE_MINIMAL,
    )
    check = _QuotingCheck(len(header)) if delimiter == "\t" and not (part.quoting or part.earlier_rules) else None
    try:
        for row in rows:
            if check and check.is_unclear(row_lines):
                raise UserError(
                    f"{part.path}, line {number + 1}: it is unclear whether quotes enclose cells in this file, as in "
                    f"{row_lines[0][:60]!r}. If they do, add --quoting csv; {LITERAL_QUOTES_ADVICE}"
                )
            is_blank = not any(cell.strip() for cell in row)
            # Joining files with `cat` repeats their header.
            repeats_header = len(header) > 1 and row_lines[0].removeprefix("\ufeff") == header_line
            is_header = repeats_header and not part.earlier_rules
            if not is_header and (len(row) == len(header) or not is_blank):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} fields and the header {len(header)}")
                if not part.chat:
                    yield "" if is_blank and not part.earlier_rules else row[column]
                elif not is_blank:
                    yield dict(zip(map(str.lower, header), row, strict=False)) | {part.field: row[column]}
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        advice = "" if part.quoting == "none" else f"; check its quotes, or {LITERAL_QUOTES_ADVICE}"
        raise UserError(f"{part.path}, line {number + 1}: {str(error).expandtabs(1)}{advice}") from None
