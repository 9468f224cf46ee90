"""Exchanges Python objects between the ranks' hosts, without touching the GPUs or training's collectives.

An ordinary Gloo group opens a socket between every pair of ranks. This one opens a socket only when two ranks first
talk, and its messages travel along a binomial tree rooted at rank 0. So each of N ranks has at most log2(N) sockets,
and a message makes at most log2(N) hops.
"""

import os
import pickle
from typing import Any

import torch.distributed as dist

LAZY_CONNECTIONS = "TORCH_GLOO_LAZY_INIT"


class HostGroup:
    """A group of all ranks that broadcasts (`share`) and gathers (`collect`) Python objects, from and to rank 0.

    All ranks create one together and call its methods in the same order, each group from one thread at a time. In a
    process that has no other ranks it sends nothing.
    """

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.group = _lazy_gloo_group() if self.size > 1 else None
        self.parent, self.children = tree_neighbours(self.rank, self.size)
        self.collect(None)  # opens the tree's sockets now, so that a network that does not work is found at the start

    def share(self, value: Any) -> Any:
        """Returns rank 0's value on every rank. No rank returns before rank 0 has called it."""
        if self.size == 1:
            return value
        message = pickle.dumps(value) if self.parent is None else self._receive(self.parent)
        for child in reversed(self.children):  # the largest subtree first
            self._send(message, child)
        return pickle.loads(message)

    def collect(self, value: Any) -> list[Any]:
        """Returns every rank's value, in rank order, on rank 0, and an empty list on the other ranks."""
        if self.size == 1:
            return [value]
        messages = [pickle.dumps(value)]  # ranks on the way pass these on without unpickling them
        for child in self.children:
            messages += self._receive(child)
        if self.parent is None:
            return [pickle.loads(message) for message in messages]
        self._send(messages, self.parent)
        return []

    def _send(self, message: Any, rank: int) -> None:
        dist.send_object_list([message], rank, group=self.group)

    def _receive(self, rank: int) -> Any:
        inbox = [None]
        dist.recv_object_list(inbox, rank, group=self.group)
        return inbox[0]


def tree_neighbours(rank: int, size: int) -> tuple[int | None, list[int]]:
    """Returns a rank's parent, which is None for rank 0, and its children, in the binomial tree over `size` ranks.

    A rank and its children's subtrees, in order, are consecutive ranks. Of 8 ranks, 0 has the children 1, 2 and 4, and
    4 has 5 and 6.
    """
    if rank == 0:
        parent, subtree_size = None, size
    else:
        lowest_set_bit = rank & -rank
        parent, subtree_size = rank - lowest_set_bit, min(lowest_set_bit, size - rank)
    children = [rank + 2**level for level in range(size.bit_length()) if 2**level < subtree_size]
    return parent, children


def _lazy_gloo_group() -> dist.ProcessGroup:
    """Returns a Gloo group of all ranks that connects two of them when they first talk.

    Gloo reads the variable when a group is created, so other groups are not affected.
    """
    if LAZY_CONNECTIONS in os.environ:
        return dist.new_group(backend="gloo")
    os.environ[LAZY_CONNECTIONS] = "1"
    try:
        return dist.new_group(backend="gloo")
    finally:
        del os.environ[LAZY_CONNECTIONS]
