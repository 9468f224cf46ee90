"""Runs our Gluon kernels' Python source on a CPU, against a model of Hopper's barriers and asynchronous units.

Gluon has no interpreter. This one knows only what `kernels/triton/specialised.py` uses. A partition is one thread, and
they take turns at each barrier. Everything asynchronous happens as late as the rules allow, so that a missing wait
shows: a copy into shared memory fills it with NaN until its barrier is waited for, a product reads its operands when it
is waited for, and so does a copy out. Layouts, fences and the warps within a partition are not modelled.
"""

import builtins
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, SimpleNamespace

import torch
import triton.language as tl
from triton import JITFunction


class Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset = memory, torch.as_tensor(offset)
        self.is_inside = (self.offset >= 0) & (self.offset < len(memory))

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)

    def load(self):
        assert self.is_inside.all(), "a load out of bounds"
        return self.memory[self.offset]

    def store(self, values, mask, accumulate=False):
        mask = mask.expand(values.shape)
        assert self.is_inside[mask].all(), "a store out of bounds"
        self.memory.index_put_((self.offset[mask],), values[mask], accumulate)


class Descriptor:
    def __init__(self, descriptor):
        self.base, self.dtype, self.layout = descriptor.base, descriptor.base.dtype, None
        self.block_type = SimpleNamespace(shape=list(descriptor.block_shape))

    def region(self, corner):
        """What the block at this corner covers of the tensor, and which part of the block that is."""
        assert min(corner) >= 0 and corner[-1] * self.base.element_size() % 16 == 0, "TMA cannot start there"
        covered = self.base[tuple(slice(at, at + size) for at, size in zip(corner, self.block_type.shape, strict=True))]
        return covered, tuple(map(slice, covered.shape))


class Shared:
    def __init__(self, values):
        self.values = values

    def index(self, place):
        assert place >= 0
        return Shared(self.values[place])

    def slice(self, start, length):
        return Shared(self.values.narrow(0, start, length))

    def permute(self, order):
        return Shared(self.values.permute(order))

    def load(self, layout):
        return self.values.clone()

    def store(self, values):
        self.values.copy_(values)


class Barrier:
    """An mbarrier. A phase completes when all arrivals are in and all announced bytes have been copied."""

    def init(self, count):
        self.count, self.missing, self.bytes, self.phases, self.copies = count, count, 0, 0, []

    def arrive(self, announced=0):
        assert self.missing > 0, "an arrival too many in one phase"
        self.missing, self.bytes = self.missing - 1, self.bytes + announced
        self._advance()

    def has_completed(self, parity):
        while self.copies:
            self.bytes -= self.copies.pop()()
            self._advance()
        return self.phases % 2 != parity

    def invalidate(self):
        assert (self.missing, self.bytes, self.copies) == (self.count, 0, []), "a phase was left unfinished"

    def _advance(self):
        if self.missing == 0 and self.bytes == 0:
            assert not self.copies, "more bytes were copied than announced"
            self.missing, self.phases = self.count, self.phases + 1


class Program:
    """The partitions of one program, of which one runs at a time."""

    def __init__(self):
        self.turn, self.waiting, self.idle_turns = threading.Condition(), [], 0
        self.own = threading.local()

    def warp_specialize(self, partitions, warps, registers):
        self.waiting = list(range(len(partitions)))
        with ThreadPoolExecutor(len(partitions)) as pool:
            list(pool.map(self._run, self.waiting[:], partitions))

    def _run(self, place, partition):
        self.own.place, self.own.stores = place, []
        with self.turn:
            self.turn.wait_for(lambda: self.waiting[0] == place)
            try:
                partition[0](*partition[1])
                assert not self.own.stores, "a partition ended while a copy still read its shared memory"
            finally:
                self.waiting.pop(0)
                self.turn.notify_all()

    def _give_way(self):
        self.waiting.append(self.waiting.pop(0))
        self.turn.notify_all()
        self.turn.wait_for(lambda: self.waiting[0] == self.own.place)

    def wait(self, barrier, parity):
        while not barrier.has_completed(parity):
            self.idle_turns += 1
            assert self.idle_turns < 20, "deadlock"
            self._give_way()
        self.idle_turns = 0

    def arrive(self, barrier):
        barrier.arrive()
        self._give_way()

    def copy_in(self, descriptor, corner, barrier, buffer):
        assert list(buffer.values.shape) == descriptor.block_type.shape
        covered, part = descriptor.region(corner)
        buffer.values.fill_(torch.nan)

        def finish():
            buffer.values.zero_()[part] = covered.float()
            return buffer.values.numel() * descriptor.base.element_size()

        barrier.copies.append(finish)

    def copy_out(self, descriptor, corner, buffer):
        covered, part = descriptor.region(corner)
        self.own.stores.append(lambda: covered.copy_(buffer.values[part]))

    def store_wait(self, pending):
        while len(self.own.stores) > pending:
            self.own.stores.pop(0)()


def _allocate(dtype, shape, layout):
    if dtype == torch.int64:
        return SimpleNamespace(index=[Barrier() for _ in range(shape[0])].__getitem__)
    return Shared(torch.full(shape, torch.nan))


def _language(program, place, programs):
    """What stands for each of the names by which the kernels reach Triton."""

    def nothing(*_):
        return None

    def start_product(a, b, registers, use_acc, is_async):
        return lambda: a.values @ b.values + (registers if use_acc else 0)

    gl = SimpleNamespace(
        int32=torch.int32,
        int64=torch.int64,
        float32=torch.float32,
        program_id=lambda _: place,
        num_programs=lambda _: programs,
        static_range=range,
        minimum=lambda a, b: torch.as_tensor(min(a, b)),
        arange=lambda start, stop, layout: torch.arange(start, stop),
        zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
        load=Pointer.load,
        store=Pointer.store,
        atomic_add=lambda pointer, values, mask, sem: pointer.store(values, mask, accumulate=True),
        allocate_shared_memory=_allocate,
        warp_specialize=program.warp_specialize,
    )
    barriers = {"init": Barrier.init, "expect": Barrier.arrive, "invalidate": Barrier.invalidate}
    return {
        "gl": gl,
        "tl": gl,
        "range": lambda *bounds: map(torch.tensor, builtins.range(*bounds)),
        "mbarrier": SimpleNamespace(**barriers, wait=program.wait, arrive=program.arrive, MBarrierLayout=nothing),
        "tma": SimpleNamespace(store_wait=program.store_wait),
        "hopper": SimpleNamespace(
            fence_async_shared=nothing, warpgroup_mma=start_product, warpgroup_mma_wait=lambda _, deps: deps[0]()
        ),
        "_sync_partition": nothing,
        "_copy_in": program.copy_in,
        "_copy_out": program.copy_out,
    }


def _as_python(kernel, language):
    """The kernel's own code, and that of its helpers, with the model in place of Triton."""
    scope = {}
    for name, value in kernel.fn.__globals__.items():
        if isinstance(value, JITFunction):
            value = FunctionType(value.fn.__code__, scope)
        scope[name] = value.value if isinstance(value, tl.constexpr) else value
    scope |= language
    return scope[kernel.__name__]


def _argument(value):
    if hasattr(value, "block_shape"):
        return Descriptor(value)
    return Pointer(value.view(-1)) if torch.is_tensor(value) else value


def emulate(kernel, grid, arguments):
    """Runs each program of a one-dimensional grid in turn, on CPU tensors."""
    given = [_argument(arguments[name]) for name in kernel.arg_names]
    for place in range(grid[0]):
        _as_python(kernel, _language(Program(), place, grid[0]))(*given)
