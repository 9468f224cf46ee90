"""Collects the requests to stop a run: signals, the stop file and the time limit.

A request may reach only one rank. Each rank therefore casts a vote for each reason with every step, the votes are
summed, and all ranks save and leave at the same step. This module imports little, so that its signal handlers are in
place before the slow imports begin.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from megatrain.parallel.launchers import read_launch

STOP_FILE = "STOP"


@dataclass(frozen=True)
class Stop:
    """A reason to stop, as the log words it, and the exit code that tells a launcher of it."""

    reason: str
    exit_code: int


WANTS_RESTART = 75  # EX_TEMPFAIL
FILE = Stop("the stop file", 0)
INTERRUPT = Stop("Ctrl-C", 130)
SIGNAL = Stop("a signal", WANTS_RESTART)
TIME_LIMIT = Stop("the time limit", WANTS_RESTART)
STOPS = (FILE, INTERRUPT, SIGNAL, TIME_LIMIT)  # if ranks have different reasons, the first of these counts
SIGNALS = {signal.SIGINT: INTERRUPT, signal.SIGTERM: SIGNAL, signal.SIGUSR1: SIGNAL}


class StopRequests:
    """The requests that have reached this rank."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.received: set[Stop] = set()
        self.deferred = False
        """Set while there is something to save. At other times a signal ends the process at once."""

    def votes(self, stop_file: Path | None, time_limit_minutes: float) -> list[bool]:
        """Returns, for each of STOPS, whether this rank has that reason. A time limit of 0 is none."""
        reasons = set(self.received)
        if stop_file is not None and stop_file.exists():
            reasons.add(FILE)
        if time_limit_minutes > 0 and time.monotonic() - self.started >= time_limit_minutes * 60:
            reasons.add(TIME_LIMIT)
        return [stop in reasons for stop in STOPS]

    def handle_signal(self, number: int, _: FrameType | None) -> None:
        """Notes the signal for the next vote, or leaves at once if there is nothing to save."""
        stop = SIGNALS[signal.Signals(number)]
        # Launchers repeat signals, so a second Ctrl-C cuts the save short only for a lone process at a terminal.
        insists = stop is INTERRUPT and stop in self.received and os.isatty(0) and read_launch().launcher is None
        if insists or not self.deferred:
            exit_now(stop.exit_code)
        self.received.add(stop)


def first_stop(votes: Sequence[float]) -> Stop | None:
    """Returns the reason that counts, given the number of ranks that voted for each of STOPS."""
    return next((stop for stop, count in zip(STOPS, votes, strict=True) if count), None)


@contextmanager
def catch_signals() -> Iterator[StopRequests]:
    """Handles SIGNALS while the block runs. Python allows that only in the main thread."""
    requests = StopRequests()
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():
        earlier_handlers = {number: signal.signal(number, requests.handle_signal) for number in SIGNALS}
    try:
        yield requests
    finally:
        for number, handler in earlier_handlers.items():  # a repeated signal must not change the exit code
            signal.signal(number, signal.SIG_IGN if requests.received else handler)


def exit_now(exit_code: int) -> None:
    """Ends the process from any thread, without waiting for the others. Every file of a run can bear that."""
    try:
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")  # shows the cursor, which a progress bar hides
        sys.stdout.flush()
    finally:
        os._exit(exit_code)
