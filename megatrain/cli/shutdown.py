"""Ends the command's process without the slow or unsafe parts of the interpreter's finalization."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from megatrain.parallel.world import started_process_groups


def prepare_exit(exit_code: int) -> None:
    """Arranges a quick and safe exit. Call it last. Threads are still joined, and exit handlers still run."""
    if started_process_groups():
        atexit.register(_exit_before_finalization, exit_code)
    else:  # collecting all that torch imported would take a quarter of a second
        atexit.register(gc.freeze)


def _exit_before_finalization(exit_code: int) -> None:
    """Runs the other exit handlers, and then ends the process without finalizing the interpreter.

    Gloo's worker threads live as long as anything refers to their group, and DeepSpeed and DTensor always do.
    Such a thread takes the interpreter's lock to release a collective's tensors. If it does so during finalization,
    Python ends it by force, and the process aborts with "terminate called without an active exception".
    """
    atexit.unregister(_exit_before_finalization)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_code)
