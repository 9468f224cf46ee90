"""A slow network for Gloo's all-to-alls, and a count of those that travel while another pass multiplies matrices."""

import threading
import time
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}


class Transfer:
    """One all-to-all, and the handle by which its rank waits for it."""

    def __init__(self, work, arrives):
        self.work, self.arrives = work, arrives
        self.thread = threading.get_ident()
        self.is_awaited = self.is_hidden = False

    def wait(self):
        self.work.wait()
        time.sleep(max(0, self.arrives - time.perf_counter()))
        self.is_awaited = True


class Link:
    """A rank's link to the others. It carries one all-to-all at a time, in order, as a stream of NCCL does.

    An all-to-all arrives bytes / `bytes_per_second` after the link became free for it. That takes no core: the bytes go
    through Gloo at once, and whoever waits for them sleeps until they are due.
    """

    def __init__(self, bytes_per_second=float("inf")):
        self.bytes_per_second, self.bytes_sent = bytes_per_second, 0
        self.exchanges = []
        """The all-to-alls of rows. Those of row counts take the link too, but are not listed."""
        self._free_at, self._all_to_all = 0.0, dist.all_to_all_single

    @contextmanager
    def installed(self):
        with mock.patch.object(dist, "all_to_all_single", self._start):
            yield self

    def _start(self, inbox, message, output_split_sizes=None, input_split_sizes=None, group=None, async_op=False):
        work = self._all_to_all(inbox, message, output_split_sizes, input_split_sizes, group, async_op=True)
        rows_kept = input_split_sizes[dist.get_rank(group)] if input_split_sizes else len(message) // group.size()
        size = (len(message) - rows_kept) * message.shape[1:].numel() * message.itemsize
        self.bytes_sent += size
        self._free_at = max(self._free_at, time.perf_counter()) + size / self.bytes_per_second
        transfer = Transfer(work, self._free_at)
        if input_split_sizes:
            self.exchanges.append(transfer)
        return transfer if async_op else transfer.wait()


class _GemmWatch(TorchDispatchMode):
    """Marks the transfers that are in flight while a pass other than their own runs a GEMM."""

    def __init__(self, link):
        super().__init__()
        self.link = link

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op.overloadpacket.__name__ in GEMMS:
            for transfer in self.link.exchanges:
                if not transfer.is_awaited and transfer.thread != threading.get_ident():
                    transfer.is_hidden = True
        return op(*args, **kwargs or {})


def count_hidden_exchanges(trainer, batch):
    """Runs a step. Gives how many of this rank's exchanges were in flight during another pass's GEMMs, and of how many.

    A pass is known by its thread, so autograd is kept from using its own.
    """
    with Link().installed() as link, _GemmWatch(link), torch.autograd.set_multithreading_enabled(False):
        trainer.step(batch)
    return sum(transfer.is_hidden for transfer in link.exchanges), len(link.exchanges)
