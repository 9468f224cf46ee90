"""Finds races between CUDA streams, on the CPU.

FSDP2 and DeepSpeed are given stand-ins for streams and events, so that they make all the waits that they would make on
a GPU. The stand-ins keep vector clocks. Two operations race if they touch the same bytes, one of them writes, and no
chain of waits orders them. A collective counts as running on the stream that started it. The caching allocator's reuse
of freed memory is not modelled.
"""

import os
import traceback
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Stream:
    """Its clock gives, for each stream, how many of that one's operations end before its next. `|` merges clocks."""

    def __init__(self, *_, **__):
        self.clock = Counter()

    def wait_stream(self, other):
        self.clock |= other.clock

    def wait_event(self, event):
        self.clock |= event.clock

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        HOST.wait_stream(self)


class Event:
    def __init__(self, *_, **__):
        self.clock = Counter()

    def record(self, stream=None):
        self.clock = (stream or current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return False  # the device is as far behind the host as it can be

    def synchronize(self):
        HOST.wait_event(self)


COMPUTE = Stream()
HOST = Stream()  # it runs nothing, and every operation comes after all that it has waited for
_entered = [COMPUTE]


def current_stream(*_):
    return _entered[-1]


@contextmanager
def on_stream(stream):
    _entered.append(stream or current_stream())
    try:
        yield
    finally:
        _entered.pop()


class Access(NamedTuple):
    stream: Stream
    writes: bool
    start: int  # bytes into the storage
    stop: int


class RaceDetector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.races, self.streams = {}, set()
        self.accesses = WeakKeyDictionary()  # by storage: the time and name of each access's latest operation

    def synchronize(self, *_):
        for stream in self.streams:
            stream.synchronize()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as plain tensors
        out = op(*args, **kwargs or {})
        if op.is_view or "empty" in op.__name__:
            return out
        stream = current_stream()
        self.streams.add(stream)
        stream.wait_stream(HOST)
        stream.clock[stream] += 1
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        for position, argument in enumerate(op._schema.arguments):
            # The schemas of collectives do not mark their output, which comes first.
            writes = position == 0 if op.namespace == "c10d" else argument.is_write
            self._touch(op, given.get(argument.name), stream, writes)
        self._touch(op, out, stream, writes=True)
        if op is torch.ops.aten._local_scalar_dense.default:  # `item` waits for its stream
            stream.synchronize()
        return out

    def _touch(self, op, tensors, stream, writes):
        for tensor in tree_leaves(tensors):
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta or not tensor.numel():
                continue
            first = tensor.storage_offset()
            last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            new = Access(stream, writes, first * tensor.itemsize, (last + 1) * tensor.itemsize)
            earlier = self.accesses.setdefault(tensor.untyped_storage(), {})
            for old, (time, name) in earlier.items():
                conflict = (old.writes or new.writes) and old.start < new.stop and new.start < old.stop
                if conflict and stream.clock[old.stream] < time and (key := f"{op} after {name}") not in self.races:
                    self.races[key] = "".join(traceback.format_stack(limit=12))
            earlier[new] = stream.clock[stream], str(op)


@contextmanager
def fsdp_streams(detector):
    """FSDP2 takes its streams from `torch.cpu`, whose own do nothing."""
    stand_ins = {"Stream": Stream, "Event": Event, "current_stream": current_stream, "stream": on_stream}
    with (
        patch.multiple(torch.cpu, synchronize=detector.synchronize, **stand_ins),
        patch.object(torch.accelerator, "current_stream", current_stream),
    ):
        yield


class Work:
    """An asynchronous collective. As under NCCL, the stream that waits for it comes after it."""

    def __init__(self, work):
        self.work, self.ended = work, current_stream().record_event()

    def wait(self):
        self.work.wait()
        self.ended.wait()


@contextmanager
def deepspeed_streams(detector):
    """DeepSpeed asks its accelerator whether it has streams. These are the answers of the one for CUDA."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    questions = ("is_synchronized_device", "resolves_data_dependency", "handles_memory_backpressure")
    answers = dict.fromkeys(questions, lambda _: False) | {"default_stream": lambda _: COMPUTE}
    answers |= {"Stream": Stream, "Event": Event, "current_stream": current_stream, "stream": staticmethod(on_stream)}
    all_gather = deepspeed.comm.allgather_fn
    with (
        patch.multiple(type(deepspeed.get_accelerator()), synchronize=detector.synchronize, **answers),
        patch.object(deepspeed.comm, "allgather_fn", lambda *args, **keywords: Work(all_gather(*args, **keywords))),
        patch.object(torch.Tensor, "record_stream", lambda *_: None),
    ):
        yield
