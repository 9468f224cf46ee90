"""Connects the ranks to the key-value store through which their process groups find each other.

torchrun keeps its store when it restarts the ranks, and with it the addresses of ranks that are dead. So at each start
the ranks agree on a new random prefix for their keys. Rank 0 draws it, and each other rank asks for it with a random
ticket, so that it cannot mistake an answer from an earlier start for its own.
"""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from megatrain.parallel.launchers import Launch

POLL_SECONDS = 0.02


def meet(launch: Launch, master: tuple[str, int], time_limit: timedelta) -> dist.Store:
    """Waits for all ranks at `master`'s address and port, and returns a part of the store that is empty."""
    os.environ.update(MASTER_ADDR=master[0], MASTER_PORT=str(master[1]))
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=time_limit))
    store = dist.PrefixStore("megatrain", store)
    if launch.rank == 0:
        return dist.PrefixStore(_hand_out_prefix(store, launch.size, time_limit), store)
    return dist.PrefixStore(_ask_for_prefix(store, launch.rank), store)


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    """Posts a ticket, waits for rank 0's answer to it, and counts this rank as arrived."""
    ticket = os.urandom(8).hex()
    store.set(f"ticket/{rank}", ticket)
    prefix = store.get(f"answer/{ticket}").decode()
    store.add(f"arrived/{prefix}", 1)
    return prefix


def _hand_out_prefix(store: dist.Store, size: int, time_limit: timedelta) -> str:
    """Draws the prefix, and answers every ticket, old or new, until all other ranks have arrived under it."""
    prefix = os.urandom(8).hex()
    answered: set[bytes] = set()
    deadline = time.monotonic() + time_limit.total_seconds()
    while (arrived := store.add(f"arrived/{prefix}", 0)) < size - 1:  # adding 0 reads, and does not wait
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {arrived + 1} of {size} ranks have started after {time_limit}")
        if tickets := set(store.multi_get([f"ticket/{rank}" for rank in range(1, size)])) - answered:
            keys = [f"answer/{ticket.decode()}" for ticket in tickets]
            store.multi_set(keys, [prefix] * len(keys))  # type: ignore[attr-defined]  # torch's stubs lack it
            answered |= tickets
        time.sleep(POLL_SECONDS)
    return prefix
