"""Ends every rank when one of them fails or hangs, and shows the first cause once.

Each rank runs two threads. The timer ends the job if the main thread's current activity takes too long. The listener
ends it if another rank has failed. The ranks talk through the launcher's key-value store, which works while their main
threads are stuck in collectives. The first rank to set the key `failure` prints its message and decides the exit code.
Each rank then adds itself to the key `answered`, so that those which stay silent can be named as frozen or dead.
"""

import faulthandler
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from megatrain.errors import TemporaryError, UserError
from megatrain.parallel.launchers import Launch
from megatrain.parallel.world import LONGEST_TIME_LIMIT, World, join
from megatrain.recovery.refusal import refuse_once
from megatrain.recovery.stops import exit_now

HUNG = 70  # the exit code after a hang
BAD_INPUT = 2  # the exit code of a UserError
TICK = 0.25  # seconds between two looks of the timer
LONG = 6  # times `recovery.hang_minutes`, for slow activities such as compiling, validating and saving
HOW_TO_SAVE_MEMORY = (
    "lower train.micro_batch_size; set train.recompute=blocks, optimizer.moments=bf16 or parallel.zero_stage=3; "
    "or raise parallel.ep, parallel.pp or parallel.tp. `megatrain plan CONFIG --gpus N` lists the layouts that fit"
)


class MachineFault(RuntimeError):
    """A fault of the hardware, which the message tells in full. A restart may cure it."""


def explain(error: BaseException) -> tuple[int, str]:
    """Returns the exit code and the message for an error. Only one that nobody foresaw gets a traceback."""
    if isinstance(error, UserError):
        return BAD_INPUT, str(error)
    if isinstance(error, TemporaryError):
        return error.exit_code, str(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
        return 1, f"out of memory. To need less, {HOW_TO_SAVE_MEMORY}.\n{error}"
    if isinstance(error, MachineFault | OSError):
        return 1, str(error)
    return 1, f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"


class Watchdog:
    """A context manager around one rank's whole job. An activity may take `minutes`; with 0, nothing is timed.

    Call `connect` once the ranks have met, `expect` before each activity, and `disconnect` at a good end.
    """

    def __init__(self, launch: Launch, run_dir: Path, minutes: float) -> None:
        self.launch = launch
        self.run_dir = run_dir
        self.limit = minutes * 60  # seconds
        self.store: Any = None
        self.timer = threading.Thread(target=self._time, daemon=True)
        self.listener: threading.Thread | None = None
        self.closed = threading.Event()  # ends the timer
        self.disconnecting = threading.Event()  # ends the listener
        self.failing = threading.Lock()
        self.expect("starting", LONG)

    def expect(self, activity: str, slack: int = 1) -> None:
        """Notes that the main thread begins an activity, and will call again within `slack` times the limit."""
        self.activity = activity
        self.waited = 0.0
        self.allowed = self.limit * slack

    def join_ranks(self) -> AbstractContextManager[World]:
        """Joins the other ranks. Collectives wait longer than the watchdog, so that it speaks first, with stacks."""
        seconds = min(self._last_resort_seconds, LONGEST_TIME_LIMIT.total_seconds())
        return join(timedelta(seconds=seconds))

    def connect(self, world: World) -> None:
        """Starts to listen for the failure of another rank."""
        if world.size > 1:
            # A connection of its own, because the main thread's may be waiting for a key.
            self.store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
            self.listener = threading.Thread(target=self._listen, args=(self.store,), daemon=True)
            self.listener.start()

    def disconnect(self, world: World) -> None:
        """Stops listening, on all ranks together. The store may go with rank 0, so none leaves before all have stopped.

        The listener has to end, too: a thread that returns from C++ while the interpreter finalizes aborts the process.
        """
        world.gather(None)
        self.disconnecting.set()
        if self.listener:
            self.listener.join()
        self.store = None
        world.gather(None)

    def __enter__(self) -> Self:
        if self.limit:
            self.timer.start()
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        refused_before_meeting = isinstance(error, UserError) and not self.listener
        if error and self.launch.size > 1 and not refused_before_meeting:
            self._fail(*explain(error))  # does not return
        self.closed.set()
        if self.limit:
            self.timer.join()
        if error and refused_before_meeting:
            with refuse_once(self.launch):
                raise error
        if isinstance(error, Exception) and not isinstance(error, UserError):
            exit_code, message = explain(error)
            print(f"error: {message}", file=sys.stderr)
            raise SystemExit(exit_code) from error

    @property
    def _last_resort_seconds(self) -> float:
        """A minute longer than the watchdog ever waits."""
        return self.limit * LONG + 60 if self.limit else math.inf

    def _time(self) -> None:
        """The timer's thread. It counts ticks and not the clock, so that a suspended job does not count as hung."""
        while not self.closed.wait(TICK):
            self.waited += TICK
            if not os.isatty(1):  # for a hang that holds the interpreter's lock, and so stops this thread too
                faulthandler.dump_traceback_later(min(self._last_resort_seconds, 1e6), file=2, exit=True)
            if self.waited > self.allowed:
                self._fail(
                    HUNG,
                    f"{self.activity} has not ended after {self.allowed:.0f} s. Stacks are in {self.run_dir / 'stacks'}"
                    "; if it is only slow, raise recovery.hang_minutes",
                )
        faulthandler.cancel_dump_traceback_later()

    def _listen(self, store: Any) -> None:
        """The listener's thread."""
        try:
            while not store.check(["failure"]):
                if self.disconnecting.wait(2 * TICK):
                    return
        except Exception:
            self.store = None  # each further question would print a stack of torch's
            self._fail(1, "lost contact with the first node, or with its launcher; the same command resumes")
        self._fail(1, "another rank failed")

    def _fail(self, exit_code: int, message: str) -> None:
        """Ends this process. If another rank has failed before, its exit code and its message count."""
        self.failing.acquire()  # for good: any other thread that fails waits here for the end
        rank = self.launch.rank
        try:
            claim = f"{rank} {exit_code}"
            first_claim = self._ask(lambda store: store.compare_set("failure", "", claim), default=claim)
            first_rank, exit_code = map(int, first_claim.split())
            is_first = first_rank == rank
            if is_first:
                who = f"rank {rank}: " if self.launch.size > 1 and exit_code != BAD_INPUT else ""
                print(f"error: {who}{message}", file=sys.stderr, flush=True)
            if exit_code == HUNG:
                self._dump_stacks(show=is_first)
            self._ask(lambda store: store.append("answered", f"{rank} "))
            # Rank 0 waits for the others too, as the store may go with it.
            silent = self._roll_call() if is_first or rank == 0 else []
            if not is_first:
                time.sleep(4 * TICK)  # so that the launcher sees the culprit exit first
            elif silent:
                print(f"no answer from rank {', '.join(map(str, silent[:16]))}: frozen or dead", file=sys.stderr)
        finally:
            exit_now(exit_code)

    def _roll_call(self) -> list[int]:
        """Waits a few seconds for all ranks to hear of the failure, and returns those that have not."""
        silent: list[int] = []
        for _ in range(16):
            answered = self._ask(lambda store: store.get("answered")).split()
            if not answered:  # the store is gone
                break
            silent = sorted(set(range(self.launch.size)) - set(map(int, answered)))
            if not silent:
                break
            time.sleep(TICK)
        return silent

    def _ask(self, question: Callable[[Any], bytes | None], default: str = "") -> str:
        """Returns the store's answer, or `default` if none comes. The store's host may be the one that froze."""
        answers = [default]

        def ask() -> None:
            with suppress(Exception):
                answers.append((question(self.store) or b"").decode())

        _run_briefly(ask)
        return answers[-1]

    def _dump_stacks(self, show: bool) -> None:
        """Writes the stacks of all this rank's threads into `RUN/stacks/`, and with `show` to standard error too."""

        def write() -> None:
            with suppress(OSError):
                (self.run_dir / "stacks").mkdir(exist_ok=True)
                with (self.run_dir / "stacks" / f"rank-{self.launch.rank:05d}.txt").open("w") as file:
                    faulthandler.dump_traceback(file)

        if show:
            faulthandler.dump_traceback(2)
        _run_briefly(write)  # the disk may be what hangs


def _run_briefly(action: Callable[[], None]) -> None:
    """Runs something that may never return, and waits five seconds for it at most."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(5)
