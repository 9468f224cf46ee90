"""`journal.jsonl`: all that befell a run, in order. Unlike the metrics, it is never cut back."""

import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import JOURNAL
from megatrain.checkpoint.logs import read_journal


def json_line(row: dict[str, Any]) -> bytes:
    """Strict JSON, which has no NaN or infinity: those become null."""

    def strict(value: Any) -> Any:
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({key: strict(value) for key, value in row.items()}).encode() + b"\n"


class Journal:
    def __init__(self, run_dir: Path, writes: bool, say: Callable[[str], None]) -> None:
        self.path, self.writes, self.say = run_dir / JOURNAL, writes, say

    def record(self, event: str, step: int, message: str = "", **details: Any) -> None:
        """Also shows the message, if there is one."""
        if message:
            self.say(message)
            details["message"] = message
        if self.writes:
            row = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, "step": step} | details
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * torn + json_line(row))


def _is_later(run_dir: Path, event: str, other: str) -> bool:
    return [row["event"] for row in read_journal(run_dir) if row["event"] in (event, other)][-1:] == [event]


def has_saved(run_dir: Path) -> bool:
    """Whether the folder ought to hold a checkpoint. Only a rollback to the start removes them all."""
    return _is_later(run_dir, "saved", "rollback")


def gave_up(run_dir: Path) -> bool:
    """Whether the last start ended with its rollbacks used up."""
    return _is_later(run_dir, "gave_up", "start")
