"""One job writes a run folder at a time."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatrain.errors import UserError

BEAT, STALE, LEASE = 0.5, 10.0, 180.0  # seconds


@contextmanager
def lock_run(run_dir: Path, say: Callable[[str], None]) -> Iterator[None]:
    """The lock dies with its process, but a file server may keep a dead node's for a while.

    So the holder also keeps rewriting the file. A lock whose file is still gets waited for, and one whose file changes
    is refused at once. Where the file system has no locks, that is the only sign.
    """
    run_dir.mkdir(parents=True, exist_ok=True)
    descriptor, done = os.open(run_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666), threading.Event()

    def write() -> None:
        with suppress(OSError):
            os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n{time.time():<200}".encode(), 0)
            os.fsync(descriptor)

    def beat() -> None:
        while not done.wait(BEAT):
            write()

    heart = threading.Thread(target=beat, daemon=True)
    try:
        _acquire(descriptor, run_dir, say)
        write()
        heart.start()
        yield
    finally:
        done.set()
        if heart.is_alive():
            heart.join()
        os.close(descriptor)


def has_heartbeat(run_dir: Path) -> bool:
    return (run_dir / ".lock").exists() and time.time() - (run_dir / ".lock").stat().st_mtime < STALE


def _acquire(descriptor: int, run_dir: Path, say: Callable[[str], None]) -> None:
    def read() -> bytes:  # opened anew, which makes a network file system look again
        return (run_dir / ".lock").read_bytes()

    first = read()
    holder = first.decode(errors="replace").partition("\n")[0] or "another job"
    for tries in range(int(LEASE / BEAT)):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except (BlockingIOError, PermissionError):
            if tries == STALE // BEAT:
                say(f"{holder} has locked {run_dir} and shows no sign of life; waiting up to {LEASE:.0f} s")
        except OSError:
            if not first or tries * BEAT >= STALE:
                return
        time.sleep(BEAT)
        if tries >= 4 and read() != first:  # not sooner: a job that is just leaving needs a moment
            break
    raise UserError(f"{holder} is training in {run_dir}; stop it with `touch {run_dir}/STOP`, or set another run.dir")
