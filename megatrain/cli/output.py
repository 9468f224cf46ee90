"""Tables, numbers and other people's text, as the commands print them."""

import re
import sys


def table(rows: list[dict[str, object]]) -> str:
    """Right-aligned columns under the rows' keys."""
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def amount(number: float | None, scale: float = 1) -> str:
    """Three figures, and no exponent."""
    if number is None:
        return "-"
    if (number := number * scale) < 0.001:
        return f"{number:.6f}".rstrip("0").rstrip(".")
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def printable(text: str, controls: bool = False) -> str:
    """Escapes what standard output cannot encode, and unless `controls` what would drive a terminal."""
    if not controls:
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
    return text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)
