"""Shows a run's progress: plain lines, and under them a progress bar if the output is a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


class Display:
    """Every rank has one, and only the `active` one prints."""

    def __init__(self, active: bool) -> None:
        self.active = active
        self.bar: Progress | None = None

    def say(self, line: str) -> None:
        """Prints a line. If the output has been closed, this and all later lines are dropped."""
        if self.active:
            try:
                print(line, flush=True)
            except OSError:  # Ctrl-C also ends a `tee`, and the run must still be saved
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    @contextmanager
    def progress_bar(self, done: int, steps: int) -> Iterator[None]:
        """Shows the bar while the block runs, beginning at `done` of `steps`."""
        if self.active and sys.stdout.isatty():
            self.bar = Progress("training", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), transient=True)
            self.bar.add_task("", total=steps, completed=done)
        with self.bar or nullcontext():
            yield

    def advance(self, step: int) -> None:
        """Moves the bar to this step, which after a rollback is an earlier one."""
        if self.bar:
            self.bar.update(self.bar.task_ids[0], completed=step)

    def show(self, row: dict[str, Any], seconds_left: float = 0) -> None:
        """Prints the main values of a row of metrics, and the time left if that is known."""
        parts = [f"step {row['step']}", f"loss {row['loss']:.4f}"]
        if row["mtp_loss"]:
            parts.append("mtp " + " ".join(f"{loss:.3f}" for loss in row["mtp_loss"]))
        parts += [f"grad {row['grad_norm']:.2f}", f"lr {row['lr']:.2e}", f"{row['tokens_per_s']:,.0f} tok/s"]
        if "val_loss" in row:
            parts.append(f"val {row['val_loss']:.4f}")
            if len(by_source := row["val_loss_by_source"]) > 1:
                parts.append(f"({' '.join('none' if loss is None else f'{loss:.3f}' for loss in by_source.values())})")
        if seconds_left:
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        self.say("  ".join(parts))
