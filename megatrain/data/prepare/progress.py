"""Shows how far `prepare` is, on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bar

# Called with what is being done, and the bytes of input done and in all.
ProgressCallback = Callable[[str, int, int], None]


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Shows nothing until it is called."""
    on_terminal = sys.stderr.isatty()
    # No thread refreshes the bar, since workers are forked while it is up.
    bar = Bar(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    task, stage, shown = bar.add_task("", total=None), "", time.monotonic()

    def update(doing: str, done: int, total: int) -> None:
        nonlocal stage, shown
        if done < total and time.monotonic() - shown < (0.2 if on_terminal else 10):
            return
        stage, shown = doing, time.monotonic()
        if on_terminal:
            bar.start()
            bar.update(task, description=doing, completed=done, total=total or None, refresh=True)
        else:
            print(f"{doing}: {done / total:.0%}" if total else doing, file=sys.stderr)

    try:
        yield update
    finally:
        if on_terminal and stage:
            bar.stop()
