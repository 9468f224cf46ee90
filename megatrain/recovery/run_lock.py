"""Lets only one job write a run folder at a time.

Rank 0 holds a `FileLock` on `RUN/.lock`, which dies with its process. On a shared file system that is not enough: a
file server may keep a dead node's lock for a while, and some mounts have no locks, or locks that other nodes do not
see. So the holder also rewrites the file twice a second, as a heartbeat. A new job then does this:

| The lock | The file keeps changing | The file is still |
|---|---|---|
| is free | Refuses: the holder's lock does not reach this node | Starts |
| is held | Refuses | Waits for the server to release it, and refuses if it does not |
| is not supported | Refuses | Starts, once the file has been still for STALE seconds |
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from megatrain.errors import UserError

LOCK_FILE = ".lock"
BEAT = 0.5  # seconds between two heartbeats
STALE = 10.0  # seconds without a heartbeat, after which the holder counts as dead
LEASE = 180.0  # seconds for which a file server may keep a dead node's lock
GRACE_BEATS = 4  # heartbeats that are not held against a job, as it may be just leaving
WATCHED_BEATS = 2  # heartbeats for which a free lock's file is watched, if its last holder did not clear it


@contextmanager
def lock_run(run_dir: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Holds the run's lock and keeps its heartbeat going. Raises UserError if another job is training there."""
    run_dir.mkdir(parents=True, exist_ok=True)
    # The library's fallback, a marker file, would outlive a dead node and keep the requeued job out for good.
    lock = FileLock(run_dir / LOCK_FILE, blocking=False, fallback_to_soft=False)
    try:
        _acquire(lock, run_dir, say)
        with _heartbeat(run_dir / LOCK_FILE):
            yield
    finally:
        lock.release()


def has_heartbeat(run_dir: Path) -> bool:
    """Whether a job has shown a sign of life in this folder within the last STALE seconds, and has not left since."""
    try:
        status = (run_dir / LOCK_FILE).stat()
    except FileNotFoundError:
        return False
    return status.st_size > 0 and time.time() - status.st_mtime < STALE


def _acquire(lock: FileLock, run_dir: Path, say: Callable[[str], None]) -> None:
    """Returns once no other job is training in the folder, as the table above tells it."""
    first_seen = _read_heartbeat(run_dir)
    holder = first_seen.decode(errors="replace").partition("\n")[0] or "another job"
    for beats in range(int(LEASE / BEAT)):
        try:
            lock.acquire()
        except Timeout:
            if beats == STALE // BEAT:
                say(f"{holder} has locked {run_dir} and shows no sign of life; waiting up to {LEASE:.0f} s")
        except OSError:  # this file system has no locks
            if not _read_heartbeat(run_dir) or beats * BEAT >= STALE:
                return
        else:
            if _is_beating(run_dir):
                break
            return
        time.sleep(BEAT)
        if beats >= GRACE_BEATS and _read_heartbeat(run_dir) not in (first_seen, b""):
            break
    raise UserError(f"{holder} is training in {run_dir}; stop it with `touch {run_dir}/STOP`, or set another run.dir")


def _is_beating(run_dir: Path) -> bool:
    """Whether a job is rewriting the file now. It takes no time unless the last heartbeat is recent."""
    if not has_heartbeat(run_dir):
        return False
    before = _read_heartbeat(run_dir)
    time.sleep(WATCHED_BEATS * BEAT)
    return _read_heartbeat(run_dir) not in (before, b"")


def _read_heartbeat(run_dir: Path) -> bytes:
    """Opens the file anew each time, which makes a network file system look again."""
    try:
        return (run_dir / LOCK_FILE).read_bytes()
    except FileNotFoundError:
        return b""


@contextmanager
def _heartbeat(file: Path) -> Iterator[None]:
    """Keeps writing this process's name and the time into the file, and empties it at the end."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    done = threading.Event()

    def beat() -> None:
        # The padding covers whatever an earlier holder wrote.
        text = f"process {os.getpid()} on {socket.gethostname()}\n{time.time():<200}"
        with suppress(OSError):
            os.pwrite(descriptor, text.encode(), 0)
            os.fsync(descriptor)

    def keep_beating() -> None:
        while not done.wait(BEAT):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
        os.close(descriptor)
