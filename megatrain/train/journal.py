"""`journal.jsonl`: all that befell a run, in order. Unlike the metrics, it is never cut back."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatrain.checkpoint.folder import JOURNAL
from megatrain.config.training import TrainConfig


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


def read_journal(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Without any row that a crash has torn."""
    for line in (run_dir / JOURNAL).read_bytes().splitlines() if (run_dir / JOURNAL).is_file() else ():
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and {"event", "step"} <= row.keys():
                yield row


def samples_of(step: int, train: TrainConfig, run_dir: Path) -> range:
    """Those that a run reads at a step. A rollback or a new batch size moves them from where the config has them."""
    planned, shift = train.samples(step), 0
    for row in read_journal(run_dir):
        if "next_sample" in row and (done := row.get("to_step", row["step"])) < step:
            shift = row["next_sample"] - train.samples_before(done + 1)
    return range(planned.start + shift, planned.stop + shift)


def _is_later(run_dir: Path, event: str, other: str) -> bool:
    return [row["event"] for row in read_journal(run_dir) if row["event"] in (event, other)][-1:] == [event]


def has_saved(run_dir: Path) -> bool:
    """Whether the folder ought to hold a checkpoint. Only a rollback to the start removes them all."""
    return _is_later(run_dir, "saved", "rollback")


def gave_up(run_dir: Path) -> bool:
    """Whether the last start ended with its rollbacks used up."""
    return _is_later(run_dir, "gave_up", "start")
