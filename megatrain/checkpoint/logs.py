"""The rows of a run's journal and metrics: one JSON object with a `step` on each line.

The readers pass over lines that a crash or an editor has spoilt, since a run must resume whatever became of its logs.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import JOURNAL, METRICS


def json_line(row: dict[str, Any]) -> bytes:
    """Encodes a row as a line of strict JSON. That has no NaN or infinity, so those become null."""

    def strict(value: Any) -> Any:
        if isinstance(value, list):
            return [strict(item) for item in value]
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(row)).encode() + b"\n"


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Returns the row on this line, or None unless it is a JSON object with a step."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int | float) else None


def read_rows(file: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """Yields the rows of a log, if it exists. Only lines `containing` these bytes are parsed, which saves time."""
    if not file.is_file():
        return
    with file.open("rb") as lines:
        for line in lines:
            if containing in line and (row := parse_row(line)):
                yield row


def read_journal(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Yields the events of a run, oldest first."""
    return (row for row in read_rows(run_dir / JOURNAL) if "event" in row)


def validation_losses(run_dir: Path) -> dict[int, float]:
    """Returns the finite validation losses that the run has logged, by step."""
    rows = read_rows(run_dir / METRICS, b'"val_loss"')
    return {int(row["step"]): row["val_loss"] for row in rows if isinstance(row.get("val_loss"), int | float)}
