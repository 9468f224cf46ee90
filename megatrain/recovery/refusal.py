"""Shows a mistake in the user's input once, although every rank finds it before the ranks can talk to each other.

The ranks of a node race for a lock that is named after the job and the message, and only the winner prints.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from megatrain.errors import UserError
from megatrain.files import digest
from megatrain.parallel.launchers import Launch
from megatrain.removal import remove_recorded

LINGER = 2.0  # seconds by which the ranks of a node may differ in reaching the same mistake


@contextmanager
def refuse_once(launch: Launch) -> Iterator[None]:
    """In a job of several ranks, turns a UserError into exit code 2 on each, and one message for each node at most."""
    try:
        yield
    except UserError as error:
        if launch.size == 1:
            raise
        if launch.rank != launch.local_rank:  # the first node is likely to tell, and the launcher to end this one
            time.sleep(2 * LINGER)
        with _is_first_to_find(str(error)) as is_first:
            if is_first:
                print(f"error: {error}", file=sys.stderr, flush=True)
            time.sleep(LINGER)  # the lock must outlast the slower ranks
        raise SystemExit(2) from None


@contextmanager
def _is_first_to_find(message: str) -> Iterator[bool]:
    """Yields False if another rank of this job, on this node, is showing the same message."""
    job = os.getuid(), os.environ.get("MASTER_PORT"), os.environ.get("SLURM_JOB_ID")
    file = Path(tempfile.gettempdir(), f"megatrain-{digest(job, message)}.lock")
    with ExitStack() as held:
        is_first = True
        try:
            held.enter_context(FileLock(file, blocking=False))
        except Timeout:
            is_first = False
        except OSError:  # without a lock, telling twice is better than not telling
            pass
        yield is_first
        if is_first:
            with suppress(OSError):
                remove_recorded(file.parent, [file.name])
