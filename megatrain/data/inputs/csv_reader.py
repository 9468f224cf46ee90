"""The text column of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

from megatrain.data.inputs.parts import MAX_DOCUMENT_BYTES, InputPart
from megatrain.errors import UserError

ESCAPED_QUOTE = re.compile(r'(^|\t)"[^"\t]*""[^"\t]+""')
IF_LITERAL = "if its quotes are part of the text, add --quoting none (data.quoting when training)"


def refuse_missing_field(where: str, field: str, fields: Iterable[str]) -> NoReturn:
    raise UserError(
        f"{where} has no field {field!r}; its fields are: {', '.join(fields)[:1000]}. "
        "Name one with --text-field, or data.text_field when training"
    )


def _header(line: str, delimiter: str, field: str) -> list[str]:
    """Spreadsheets capitalise column names, so the field is found in any case."""
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return names if field in names else [field if name.lower() == field.lower() else name for name in names]


def _read_header(lines: Iterator[tuple[int, str]], part: InputPart) -> tuple[int, str, str, list[str]]:
    """The header's line number and line, the delimiter, and the columns' names."""
    filled = ((number, line) for number, line in lines if line.strip(",;\t \n"))
    number, line = next(filled, (0, ""))
    delimiters = ",\t;|"
    if stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t ]*\n?', line, re.IGNORECASE):  # Excel's way to name it
        delimiters, (number, line) = stated[1], next(filled, (0, ""))
    headers = {mark: _header(line, mark, part.field) for mark in delimiters}
    usual = "\t" if ".tsv" in part.path.lower()[-9:] else ","
    delimiter = max(headers, key=lambda mark: (part.field in headers[mark], len(headers[mark]), mark == usual))
    header = headers[delimiter]
    if line and part.field not in header:
        refuse_missing_field(f"{part.path}, line {number}, which must be the header,", part.field, header)
    if header.count(part.field) > 1:
        raise UserError(f"{part.path} has {header.count(part.field)} columns named {part.field!r}; rename all but one")
    return number, line, delimiter, header


class _QuotingCheck:
    """Some TSV files quote their cells as CSV does, and others have no quoting. This notices when that is unclear."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._quoted_cell = self._bare_quote = self._escaped_quote = False

    def is_unclear(self, lines: list[str]) -> bool:
        """Takes the lines of each row that the CSV rules have read."""
        # Only a program that quotes cells doubles the quotes inside one, and that settles it for the whole file.
        self._escaped_quote = self._escaped_quote or any(map(ESCAPED_QUOTE.search, lines))
        if self._escaped_quote:
            return False
        if len(lines) > 1:
            return all(line.count("\t") == self._columns - 1 for line in lines if line != "\n")
        if '"' in lines[0] and len(cells := lines[0].split("\t")) == self._columns:
            # A program that quotes cells would have quoted every one that holds a quote.
            self._quoted_cell |= any(cell.startswith('"') for cell in cells)
            self._bare_quote |= any('"' in cell and not cell.lstrip().startswith('"') for cell in cells)
        return self._quoted_cell and self._bare_quote


def table_documents(text: Iterable[str], part: InputPart) -> Iterator[str]:
    """`text` is the file's lines."""
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    lines = enumerate(text, 1)
    number, first, delimiter, header = _read_header(lines, part)
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for _, line in lines:
            row_lines.append(line)
            yield line

    rows = csv.reader(
        remembered(),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in first,
        quoting=csv.QUOTE_NONE if part.quoting == "none" else csv.QUOTE_MINIMAL,
    )
    check = _QuotingCheck(len(header)) if delimiter == "\t" and not (part.quoting or part.earlier_rules) else None
    try:
        for row in rows:
            if check and check.is_unclear(row_lines):
                raise UserError(
                    f"{part.path}, line {number + 1}: it is unclear whether quotes enclose cells in this file, as in "
                    f"{row_lines[0][:60]!r}. If they do, add --quoting csv; {IF_LITERAL}"
                )
            is_blank = not any(cell.strip() for cell in row)
            # Joining files with `cat` repeats their header.
            is_header = len(header) > 1 and row_lines[0].removeprefix("\ufeff") == first and not part.earlier_rules
            if not is_header and (len(row) == len(header) or not is_blank):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} fields and the header {len(header)}")
                yield "" if is_blank and not part.earlier_rules else row[header.index(part.field)]
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        advice = "" if part.quoting == "none" else f"; check its quotes, or {IF_LITERAL}"
        raise UserError(f"{part.path}, line {number + 1}: {str(error).expandtabs(1)}{advice}") from None
