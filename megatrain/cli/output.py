"""Formats tables, numbers and text from outside for the commands to print."""

import re
import sys


def table(rows: list[dict[str, object]]) -> str:
    """Returns the rows as right-aligned columns, under their keys as headings."""
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def amount(number: float | None, scale: float = 1) -> str:
    """Returns `number` times `scale` to about three significant figures, with no exponent. None becomes a dash."""
    if number is None:
        return "-"
    number *= scale
    if number < 0.001:
        return f"{number:.6f}".rstrip("0").rstrip(".")
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def printable(text: str, controls: bool = False) -> str:
    """Escapes what standard output cannot encode, and control characters unless `controls` lets them through."""
    if not controls:
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
