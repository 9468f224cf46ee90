"""Requests to stop: signals, the stop file and the time limit. It imports little, to be in place early."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.parallel.launchers import read_launch

STOP_FILE = "STOP"


@dataclass(frozen=True)
class Stop:
    reason: str
    exit_code: int


# If ranks have different reasons, the first of these counts. 75 is EX_TEMPFAIL: the job wants a restart.
STOPS = (Stop("the stop file", 0), Stop("Ctrl-C", 130), Stop("a signal", 75), Stop("the time limit", 75))
FILE, INTERRUPT, SIGNAL, TIME_LIMIT = STOPS
SIGNALS = {signal.SIGINT: INTERRUPT, signal.SIGTERM: SIGNAL, signal.SIGUSR1: SIGNAL}


class Stops:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.received: set[Stop] = set()
        self.deferred = False
        """Set while there is something to save. At other times a signal ends the process at once."""

    def wishes(self, stop_file: Path | None, minutes: float) -> list[bool]:
        """For each of STOPS, whether this rank has that reason."""
        late = 0 < minutes * 60 <= time.monotonic() - self.started
        seen = {FILE: stop_file is not None and stop_file.exists(), TIME_LIMIT: late}
        return [stop in self.received or seen.get(stop, False) for stop in STOPS]

    def receive(self, number: int, _: Any) -> None:
        stop = SIGNALS[signal.Signals(number)]
        # Launchers repeat signals, so a second Ctrl-C cuts the save short only for a lone process at a terminal.
        insists = stop is INTERRUPT and stop in self.received and os.isatty(0) and read_launch().launcher is None
        if insists or not self.deferred:
            leave(stop.exit_code)
        self.received.add(stop)


@contextmanager
def catch_signals() -> Iterator[Stops]:
    stops, can = Stops(), threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stops.receive) for number in SIGNALS if can}
    try:
        yield stops
    finally:
        for number, handler in before.items():  # a repeated signal must not change the exit code
            signal.signal(number, signal.SIG_IGN if stops.received else handler)


def leave(exit_code: int) -> None:
    """Ends the process from any thread, without waiting for the others. Every file of a run can bear that."""
    try:
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")  # a progress bar hides the cursor
        sys.stdout.flush()
    finally:
        os._exit(exit_code)
