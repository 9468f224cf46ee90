"""Writes `journal.jsonl`, which has a row for each start, save, skipped step, rollback and stop of a run, in order.

Unlike the metrics, the journal is never cut back, so it also tells of steps that a crash or a rollback undid.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import JOURNAL
from megatrain.checkpoint.logs import json_line, read_journal


class Journal:
    """Every rank has one, and only the one with `writes` touches the file. `say` shows a line to the user."""

    def __init__(self, run_dir: Path, writes: bool, say: Callable[[str], None]) -> None:
        self.path = run_dir / JOURNAL
        self.writes = writes
        self.say = say

    def record(self, event: str, step: int, message: str = "", **details: Any) -> None:
        """Appends a row, and shows its message if it has one."""
        if message:
            self.say(message)
            details["message"] = message
        if not self.writes:
            return
        row = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, "step": step} | details
        line = json_line(row)
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # a crash cut the last row short
                line = b"\n" + line
            file.write(line)


def has_saved(run_dir: Path) -> bool:
    """Whether the folder ought to hold a checkpoint. Only a rollback to the start removes them all."""
    return _latest_of(run_dir, "saved", "rollback") == "saved"


def gave_up(run_dir: Path) -> bool:
    """Whether the last start ended with its rollbacks used up."""
    return _latest_of(run_dir, "gave_up", "start") == "gave_up"


def _latest_of(run_dir: Path, *events: str) -> str | None:
    """Returns the one of these events that happened last."""
    found = [row["event"] for row in read_journal(run_dir) if row["event"] in events]
    return found[-1] if found else None
