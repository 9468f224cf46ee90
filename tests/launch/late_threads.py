"""`megatrain` on a rank whose helper threads are as late as on a busy machine.

A thread that asks for the interpreter's lock during finalization is ended by force. If it has C++ frames, that aborts
the process with "terminate called without an active exception".
"""

import atexit
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megatrain.cli import main
from megatrain.recovery.watchdog import Watchdog


class SlowToFinalize:
    def __del__(self, sleep=time.sleep):
        sleep(1)


class SlowStore:
    """It takes its time, inside C++, to answer the watchdog's poll."""

    def __init__(self, store):
        self.store = store

    def check(self, keys):
        with suppress(dist.DistStoreError):
            self.store.wait(keys, timedelta(seconds=0.9))
        return False


def listen_to_a_slow_store(watchdog, store, listen=Watchdog._listen):
    listen(watchdog, SlowStore(store))


class SlowToRelease(torch.Tensor):
    def __del__(self, sleep=time.sleep):
        while threading.current_thread() is not threading.main_thread():
            sleep(0.01)


def disconnect_after_a_collective(watchdog, world, disconnect=Watchdog.disconnect):
    """Rank 0 drops its tensor before rank 1 arrives, so a worker thread of Gloo's is left to release it."""
    group = time.kept_alive = dist.new_group()  # as DeepSpeed keeps its groups
    if world.rank == 0:
        dist.all_reduce(torch.ones(1).as_subclass(SlowToRelease), group=group, async_op=True)
    world.gather(None)
    if world.rank == 1:
        dist.all_reduce(torch.ones(1), group=group)
    disconnect(watchdog, world)


if __name__ == "__main__":
    Watchdog._listen, Watchdog.disconnect = listen_to_a_slow_store, disconnect_after_a_collective
    atexit.register(lambda: print("threads at exit:", *(thread.name for thread in threading.enumerate())))
    time.slow_to_finalize = SlowToFinalize()
    main()
