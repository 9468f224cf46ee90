"""Writes a run's metrics to `metrics.jsonl`, and their scalars to TensorBoard and to one more sink.

After a resume or a rollback the run repeats some steps. `rewind` takes their rows back, so that each step appears once.
"""

import mmap
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from megatrain.checkpoint.folder import METRICS
from megatrain.checkpoint.logs import json_line, parse_row

TORN_LINES = 2  # the most that a crash leaves unreadable
QUEUED_EVENTS = 1000  # the scalars of many rows, so that the loop does not wait for TensorBoard's thread


class MetricsLog:
    """Every rank has one, and only the one with `writes` does anything. Call `rewind` first, and `close` last.

    `log_scalars` is given the scalars of each row, with its `step`.
    """

    def __init__(self, run_dir: Path, writes: bool, log_scalars: Callable[[dict[str, Any]], None]) -> None:
        self.run_dir = run_dir
        self.writes = writes
        self.log_scalars = log_scalars
        self.tensorboard: Any = None

    def rewind(self, step: int) -> None:
        """Drops the rows after this step, which the run is about to repeat, and any that a crash cut short."""
        if not self.writes:
            return
        _cut_back(self.run_dir / METRICS, step)
        self.close()
        self.tensorboard = _open_tensorboard(self.run_dir, purge_step=step + 1)

    def write(self, row: dict[str, Any]) -> None:
        """Appends a row. Its lists by MTP depth become scalars such as `mtp_loss/1`, and so do its maps."""
        if not self.writes:
            return
        with (self.run_dir / METRICS).open("ab") as file:
            file.write(json_line(row))
        scalars = {key: value for key, value in row.items() if isinstance(value, int | float) and key != "step"}
        for key in row:
            if "mtp_" in key and isinstance(row[key], list):
                scalars |= {f"{key}/{depth}": value for depth, value in enumerate(row[key], 1)}
            elif isinstance(row[key], dict):
                scalars |= {f"{key}/{name}": value for name, value in row[key].items() if isinstance(value, float)}
        self.log_scalars({"step": row["step"], **scalars})
        for tag, value in scalars.items():
            self.tensorboard.add_scalar(tag, value, row["step"])

    def close(self) -> None:
        """Writes the events that are still queued, and ends TensorBoard's thread."""
        if self.tensorboard:
            self.tensorboard.close()
            self.tensorboard = None


def _open_tensorboard(run_dir: Path, purge_step: int) -> Any:
    """Begins a new event file, which tells TensorBoard to hide what earlier files hold from `purge_step` on."""
    # Where TensorFlow is installed, the writer would spend seconds importing it, just for file access. The presence of
    # this module is TensorBoard's switch for using its own stand-in.
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("tensorboard.compat.notf"))
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(run_dir), purge_step=purge_step, max_queue=QUEUED_EVENTS)


def _cut_back(path: Path, step: int) -> None:
    """Truncates a log after its last row of this step or an earlier one, or creates an empty log.

    The file is searched from its end, as it may hold gigabytes.
    """
    with path.open("a+b") as file:
        end = os.fstat(file.fileno()).st_size
        if not end:
            return
        with mmap.mmap(file.fileno(), 0) as text:
            unreadable = 0
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                line = text[start:end]
                row = parse_row(line)
                if row and row["step"] <= step:
                    break
                if row is None and line.strip():
                    unreadable += 1
                end = start
            if unreadable > TORN_LINES:  # someone has saved the file in another form, and may want it back
                path.with_name(f"metrics-unreadable-{time.time():.0f}.txt").write_bytes(text[end:])
            lacks_line_end = end > 0 and text[end - 1 : end] != b"\n"
        file.truncate(end)
        if lacks_line_end:
            file.write(b"\n")
