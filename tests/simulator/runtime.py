"""`torch.cuda` and its like: devices, streams, events, generators and page-locked memory."""

import resource
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.simulator import tensors

page_locked = {}
"""The size of each range of host memory that `cudaHostRegister` has locked, by its address."""


class Generator(torch._C.Generator):
    """The CPU's generator, with a note of the device that it was asked for."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        tensors.generator_devices[self._cdata] = torch.device(device).type
        return self


class Event:
    def __init__(self, enable_timing=False, **_):
        self.timed, self.at = enable_timing, None

    def record(self, stream=None):
        self.at = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        tensors.host_waits()

    def elapsed_time(self, other):
        if not (self.timed and other.timed):
            raise ValueError("both events must be created with enable_timing=True")
        return 1e3 * (other.at - self.at)


class Stream(torch.Stream):
    """Work is done as it is queued, so there is never anything to wait for."""

    cuda_stream = 0

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()))

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        tensors.host_waits()


def _is_pinned(x):
    return x.is_cpu and any(0 <= x.data_ptr() - start < size for start, size in page_locked.items())


def _set_sync_debug_mode(mode):
    tensors.sync_debug_mode = mode


def install(hooks, gpu, count):
    def index_of(device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        if index is not None and index >= count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return hooks.get_device() if index is None or index < 0 else index

    def exchange_device(device):
        before = hooks.get_device()
        hooks.set_device(index_of(device))
        return before

    class OnDevice:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            self.before = exchange_device(self.device)

        def __exit__(self, *_):
            hooks.set_device(self.before)

    major, minor, memory = *divmod(gpu.capability, 10), gpu.gigabytes * 10**9
    properties = SimpleNamespace(
        name=gpu.name, major=major, minor=minor, multi_processor_count=gpu.multiprocessors, total_memory=memory,
        shared_memory_per_block_optin=gpu.shared_memory, shared_memory_per_multiprocessor=gpu.shared_memory + 1024,
        shared_memory_per_block=49152, regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048,
        max_threads_per_block=1024, warp_size=32, gcnArchName=gpu.name, L2_cache_size=50 << 20,
    )  # fmt: skip
    cudart = SimpleNamespace(
        cudaHostRegister=lambda start, size, flags: page_locked.update({start: size}) or 0,
        cudaHostUnregister=lambda start: page_locked.pop(start) and 0,
    )
    constants = {
        "is_available": True, "device_count": count, "is_bf16_supported": True,
        "get_device_properties": properties, "get_device_capability": (major, minor), "get_device_name": gpu.name,
        "mem_get_info": (memory, memory), "memory_reserved": 0, "max_memory_reserved": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8), "set_rng_state": None, "cudart": cudart,
        "_lazy_init": None, "empty_cache": None, "reset_peak_memory_stats": None, "stream": nullcontext(),
    }  # fmt: skip
    stand_ins = {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
        "current_device": lambda: hooks.get_device(),
        "set_device": lambda device: hooks.set_device(index_of(device)) and None,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda device: exchange_device(device),
        "device": OnDevice,
        "_DeviceGuard": OnDevice,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: Stream(),
        "default_stream": lambda device=None: Stream(),
        "synchronize": lambda device=None: tensors.host_waits(),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "get_sync_debug_mode": lambda: tensors.sync_debug_mode,
        "max_memory_allocated": lambda device=None: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "memory_allocated": lambda device=None: sum(storage.nbytes() for storage in tensors.storages),
        "check_error": lambda result: None,
    }
    for name, stand_in in stand_ins.items():
        setattr(torch.cuda, name, stand_in)
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: 0
    torch.Generator, torch.Tensor.is_pinned, torch.Tensor.record_stream = Generator, _is_pinned, lambda *_: None
    # What Inductor's generated code calls.
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
