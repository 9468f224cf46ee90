"""Ends every rank when one fails or hangs, and has the first cause shown once.

The ranks talk through the launcher's key-value store, which works while their main threads are stuck in collectives.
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
from megatrain.train.display import refuse_once
from megatrain.train.stops import leave

HUNG, TICK, LONG = 70, 0.25, 6
SMALLER = (
    "lower train.micro_batch_size; set train.recompute=blocks, optimizer.moments=bf16 or parallel.zero_stage=3; "
    "or raise parallel.ep, parallel.pp or parallel.tp. `megatrain plan CONFIG --gpus N` lists the layouts that fit"
)


class Fault(RuntimeError):
    """The machine's fault, told in full by the message. A restart may cure it."""


def explain(error: BaseException) -> tuple[int, str]:
    """An exit code, and the message. Only an error that nobody foresaw gets a traceback."""
    if isinstance(error, UserError):
        return 2, str(error)
    if isinstance(error, TemporaryError):
        return error.exit_code, str(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
        return 1, f"out of memory. To need less, {SMALLER}.\n{error}"
    if isinstance(error, Fault | OSError):
        return 1, str(error)
    return 1, f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"


class Watchdog:
    def __init__(self, launch: Launch, run_dir: Path, minutes: float) -> None:
        self.launch, self.run_dir, self.limit = launch, run_dir, minutes * 60
        self.store: Any = None
        self.listener: threading.Thread | None = None
        self.disconnecting = threading.Event()
        self.closed, self.failing = threading.Event(), threading.Lock()
        self.timer = threading.Thread(target=self._time, daemon=True)
        self.expect("starting", LONG)

    def expect(self, activity: str, slack: int = 1) -> None:
        """The main thread starts something, and will call again within the limit."""
        self.activity, self.allowed, self.waited = activity, self.limit * slack, 0.0

    def join_ranks(self) -> AbstractContextManager[World]:
        """Collectives may wait a minute longer than this watchdog ever does, so that it speaks first, with stacks."""
        seconds = min(self.limit * LONG + 60 if self.limit else math.inf, LONGEST_TIME_LIMIT.total_seconds())
        return join(timedelta(seconds=seconds))

    def connect(self, world: World) -> None:
        if world.size > 1:
            # A connection of its own, because the main thread's may be waiting for a key.
            self.store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
            self.listener = threading.Thread(target=self._listen, args=(self.store,), daemon=True)
            self.listener.start()

    def disconnect(self, world: World) -> None:
        """The store may go with rank 0, so none leaves before all have stopped listening.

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
            self._fail(*explain(error))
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

    def _time(self) -> None:
        """Counts ticks and not the clock, so that a suspended job does not count as hung."""
        while not self.closed.wait(TICK):
            self.waited += TICK
            if not os.isatty(1):  # for a hang that holds the interpreter's lock, and so stops this thread too
                faulthandler.dump_traceback_later(min(self.limit * LONG + 60, 1e6), file=2, exit=True)
            if self.waited > self.allowed:
                self._fail(
                    HUNG,
                    f"{self.activity} has not ended after {self.allowed:.0f} s. Stacks are in {self.run_dir / 'stacks'}"
                    "; if it is only slow, raise recovery.hang_minutes",
                )
        faulthandler.cancel_dump_traceback_later()

    def _listen(self, store: Any) -> None:
        try:
            while not store.check(["failure"]):
                if self.disconnecting.wait(2 * TICK):
                    return
        except Exception:
            self.store = None  # each further question would print a stack of torch's
            self._fail(1, "lost contact with the first node, or with its launcher; the same command resumes")
        self._fail(1, "another rank failed")

    def _fail(self, exit_code: int, message: str) -> None:
        self.failing.acquire()  # for good: any other thread that fails waits here for the end
        rank, size = self.launch.rank, self.launch.size
        try:
            claim = f"{rank} {exit_code}"
            first, exit_code = map(int, self._ask(lambda store: store.compare_set("failure", "", claim), claim).split())
            if first == rank:
                who = f"rank {rank}: " if size > 1 and exit_code != 2 else ""
                print(f"error: {who}{message}", file=sys.stderr, flush=True)
            if exit_code == HUNG:
                self._dump_stacks(show=first == rank)
            self._ask(lambda store: store.append("answered", f"{rank} "))
            silent = self._roll_call() if rank in (0, first) else []  # the store may go with rank 0
            if rank != first:
                time.sleep(4 * TICK)  # so that the launcher sees the culprit exit first
            elif silent:
                print(f"no answer from rank {', '.join(map(str, silent[:16]))}: frozen or dead", file=sys.stderr)
        finally:
            leave(exit_code)

    def _roll_call(self) -> list[int]:
        """Waits a few seconds for all ranks to hear of the failure, and gives those that have not."""
        silent: list[int] = []
        for _ in range(16):
            if answered := self._ask(lambda store: store.get("answered")).split():
                silent = sorted(set(range(self.launch.size)) - set(map(int, answered)))
            if not (answered and silent):
                break
            time.sleep(TICK)
        return silent

    def _ask(self, question: Callable[[Any], bytes | None], default: str = "") -> str:
        """The store's answer. Its host may be the one that froze."""
        answers = [default]

        def ask() -> None:
            with suppress(Exception):
                answers.append((question(self.store) or b"").decode())

        _briefly(ask)
        return answers[-1]

    def _dump_stacks(self, show: bool) -> None:
        def write() -> None:
            with suppress(OSError):
                (self.run_dir / "stacks").mkdir(exist_ok=True)
                with (self.run_dir / "stacks" / f"rank-{self.launch.rank:05d}.txt").open("w") as file:
                    faulthandler.dump_traceback(file)

        if show:
            faulthandler.dump_traceback(2)
        _briefly(write)  # the disk may be what hangs


def _briefly(action: Callable[[], None]) -> None:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(5)
