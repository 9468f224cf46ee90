"""CUDA graphs. A capture lists the device's work, with the memory that it uses, and a replay runs no other Python.

So a replay reads whatever lies at the captured addresses, and keeps every Python number as it was. Work is also done
while it is captured, to learn its results' shapes, and what it overwrote is put back at the end. A graph keeps its
memory alive, so this shows a stale buffer but not one that the allocator has handed to someone else.
"""

from contextlib import contextmanager

import torch
from torch.utils._mode_utils import no_dispatch

capture = None
"""The graph that is being captured."""


class CUDAGraph:
    def __init__(self):
        self.work, self._overwritten = [], {}

    def will_write(self, tensors):
        """Remembers the present bytes of these tensors on the host."""
        for storage in (x.untyped_storage() for x in tensors if x.numel()):
            if storage.data_ptr() not in self._overwritten:
                self._overwritten[storage.data_ptr()] = storage, storage.clone()

    def undo(self):
        for storage, before in self._overwritten.values():
            storage.copy_(before)
        self._overwritten = {}

    def replay(self):
        if capture is not None or not self.work:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        with torch.no_grad(), no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            for work in self.work:
                work()


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    global capture
    if capture is not None or cuda_graph.work:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    capture = cuda_graph
    try:
        yield
    finally:
        capture = None
        cuda_graph.undo()


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.graph_pool_handle = CUDAGraph, graph, object
    torch.cuda.is_current_stream_capturing = lambda: capture is not None
