"""Shows how far `prepare` is, on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bar

# Called with what is being done, the amount done and the total. A total of 0 means that it is unknown.
ProgressCallback = Callable[[str, int, int], None]


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yields a callback that reports progress, at a limited rate. Nothing is shown until it is called."""
    on_terminal = sys.stderr.isatty()
    # No thread refreshes the bar, since workers are forked while it is up.
    bar = Bar(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=None)
    seconds_between = 0.2 if on_terminal else 10
    has_shown = False
    last_shown = time.monotonic()

    def update(doing: str, done: int, total: int) -> None:
        nonlocal has_shown, last_shown
        if done < total and time.monotonic() - last_shown < seconds_between:
            return
        has_shown = True
        last_shown = time.monotonic()
        if on_terminal:
            bar.start()
            bar.update(task, description=doing, completed=done, total=total or None, refresh=True)
        else:
            print(f"{doing}: {done / total:.0%}" if total else doing, file=sys.stderr)

    try:
        yield update
    finally:
        if on_terminal and has_shown:
            bar.stop()
