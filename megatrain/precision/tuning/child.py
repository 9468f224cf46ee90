"""Checks a candidate in a child process with a time limit, so that a hang or a fault costs only that candidate.

One child serves all checks until one of them fails. It is a plain Python process on the rank's GPU. It joins no process
group, so the launcher's variables mean nothing to it, and unlike `multiprocessing` it does not import the user's script
again. Operations and findings travel as pickles over a socket.
"""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import torch

from megatrain.kernels.timing import best_seconds, now
from megatrain.precision.selfcheck import turn_off_tf32
from megatrain.precision.tuning.checks import Finding, Operation, describe_error, examine

START_SECONDS = 180.0  # importing torch from a busy network disk is slow
CHECK_SECONDS = 120.0  # for one candidate on one operation, with its compilation
PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class Child:
    """The parent's side. The process starts when it is first needed, and `close` ends it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._running: tuple[subprocess.Popen, Connection] | None = None
        self._obstacle: str | None = None

    def obstacle(self) -> str | None:
        """Why no child can use the device, as when a GPU is in exclusive-process mode. It starts the child to see."""
        if self._running is None and self._obstacle is None:
            try:
                self._start()
                problem = self._ask(self.device, START_SECONDS).problem
            except OSError as error:
                problem = describe_error(error)
            if problem:
                self._obstacle = f"it must first be tried in a second process, and none can use this GPU ({problem})"
        return self._obstacle

    def examine(self, operation: Operation, candidate: str) -> Finding:
        """Checks the candidate, and runs it as often as timing it would."""
        if obstacle := self.obstacle():
            return Finding(obstacle)
        torch.cuda.empty_cache()  # the child needs the memory that this process's last check has left reserved
        return self._ask((operation, candidate), CHECK_SECONDS)

    def close(self) -> None:
        """Ends the child, whatever it is doing. The driver then stops its kernels and frees its memory."""
        if self._running:
            process, connection = self._running
            self._running = None
            connection.close()
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
            # In a session of its own, it does not get the Ctrl-C that only asks the run to save and stop.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._running = process, ours

    def _ask(self, request: torch.device | tuple[Operation, str], seconds: float) -> Finding:
        assert self._running is not None
        connection, start = self._running[1], time.monotonic()
        try:
            connection.send((request, seconds))
            if connection.poll(seconds):
                finding = connection.recv()
            else:
                finding = Finding(f"it had not finished after {seconds:.0f} s", True, seconds)
        except (EOFError, OSError):
            finding = Finding("it crashed its process", True, time.monotonic() - start)
        if finding.problem:  # after an error on the device, every later call in that process fails
            self.close()
        return finding


def serve(descriptor: int) -> None:
    """The child's side: answers each request with a finding, until the parent closes the connection or dies."""
    connection = Connection(descriptor)
    while True:
        request, seconds = connection.recv()
        signal.alarm(round(seconds) + 60)  # so that a hung child does not outlive a parent that was killed
        finding = _open(request) if isinstance(request, torch.device) else _try_out(*request)
        signal.alarm(0)
        connection.send(finding)


def _open(device: torch.device) -> Finding:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            turn_off_tf32()
        torch.ones(1, device=device).item()
    except Exception as error:
        return Finding(describe_error(error))
    return Finding()


def _try_out(operation: Operation, candidate: str) -> Finding:
    finding = examine(operation, candidate)
    try:
        if not finding.problem:  # a race may show only when launches follow each other closely
            best_seconds(operation.timed_calls([candidate])[0], operation.device)
        now(operation.device)  # raises if the device has had a fault
        torch.cuda.empty_cache()
    except Exception as error:
        return finding._replace(problem=describe_error(error), is_faulty=True)
    return finding
