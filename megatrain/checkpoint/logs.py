"""Reads the rows of a run's journal and metrics, however an editor or a crash has left them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import JOURNAL, METRICS


def parse_row(line: bytes) -> dict[str, Any] | None:
    """None unless the line is a JSON object with a step."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int | float) else None


def read_rows(file: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    if file.is_file():
        with file.open("rb") as lines:
            yield from (row for line in lines if containing in line and (row := parse_row(line)))


def read_journal(run_dir: Path) -> Iterator[dict[str, Any]]:
    return (row for row in read_rows(run_dir / JOURNAL) if "event" in row)


def validation_losses(run_dir: Path) -> dict[int, float]:
    """The finite validation losses that the run has logged, by step."""
    rows = read_rows(run_dir / METRICS, b'"val_loss"')
    return {int(row["step"]): row["val_loss"] for row in rows if isinstance(row.get("val_loss"), int | float)}
