"""A driver for Triton. Its real JIT specialises, compiles and checks each kernel, and the interpreter gives the values.

That holds for the kernels that Inductor generates too.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._mode_utils import no_dispatch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra import libdevice
from triton.runtime import interpreter

from megatrain.kernels.triton import triton_private
from tests.simulator import graphs
from tests.simulator.gluon import emulate
from tests.simulator.tensors import on_host

loaded = []
"""The metadata of each kernel that this process has compiled, or taken from the cache on disk."""
launches = Counter()
_computes = True
_through_fp16 = set()


@contextmanager
def without_values():
    """Kernels are compiled and launched but not interpreted, so real sizes are quick, and results are zeros."""
    with patch(f"{__name__}._computes", False), patch("tests.simulator.tensors.unwritten_byte", 0):
        yield


def _launcher(source, metadata):
    if metadata.global_scratch_size:
        raise RuntimeError(f"{metadata.name} needs scratch memory, and no allocator is set")
    loaded.append(metadata)

    def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        if x >= 2**31 or max(y, z) > 65535:
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument: {metadata.name} on a grid of {x, y, z}")
        given = {name: _host_argument(name, value) for name, value in zip(source.fn.arg_names, arguments, strict=True)}

        def run():
            launches[metadata.name] += 1
            if _computes:
                with no_dispatch(), torch._C.DisableTorchFunction(), _as_compiled(function):
                    (emulate if source.fn.is_gluon() else triton_private.interpret)(source.fn, (x, y, z), given)

        if graphs.capture is not None:
            memory = (getattr(value, "base", value) for value in given.values())
            graphs.capture.will_write(filter(torch.is_tensor, memory))
            graphs.capture.work.append(run)
        run()

    return launch


def _host_argument(name, value):
    if hasattr(value, "block_shape"):  # a descriptor of Triton's or of Gluon's
        return replace(value, base=_host_argument(name, value.base))
    if torch.is_tensor(value) and value.device != torch.device("cuda", torch.cuda.current_device()):
        raise ValueError(f"pointer argument {name} is on {value.device}, and cannot be accessed from Triton")
    return on_host(value)


@contextmanager
def _as_compiled(name):
    """Adds what the interpreter lacks for Inductor's kernels, and what this binary does otherwise than its source."""
    narrow, stock_atomic = triton_private._narrow, interpreter.InterpreterBuilder.create_atomic_rmw

    def truncate_first(handle, to):
        if to.name == "fp8e4nv":
            bits = np.array(handle.data, dtype=np.float32).view(np.int32) & -(1 << 13)
            handle = interpreter.TensorHandle(bits.view(np.float32), tl.float32)
        return narrow(handle, to)

    def atomic(builder, operation, *operands):  # the interpreter reads a broadcast operand as if it were contiguous
        dense = (interpreter.TensorHandle(np.ascontiguousarray(x.data), x.dtype) for x in operands[:3])
        return stock_atomic(builder, operation, *dense, *operands[3:])

    with ExitStack() as stack:
        stack.enter_context(patch.object(interpreter.InterpreterBuilder, "create_atomic_rmw", atomic))
        stack.enter_context(patch.multiple(libdevice, **LIBDEVICE))
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(None)  # or measuring coverage would double the interpreter's time
        if name in _through_fp16:
            stack.enter_context(patch.object(triton_private, "_narrow", truncate_first))
        yield


def _elementwise(function):
    def call(*operands):
        first = next(x for x in operands if isinstance(x, tl.tensor))
        data = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in operands))
        dtype = tl.int1 if data.dtype == bool else first.dtype
        shape = list(data.shape) if any(getattr(x, "shape", None) for x in operands) else None
        return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)

    return call


LIBDEVICE = {
    name: _elementwise(function)
    for name, function in {
        "exp": np.exp, "exp2": np.exp2, "log1p": np.log1p, "log2": np.log2, "pow": np.power, "floor": np.floor,
        "isnan": np.isnan, "isinf": np.isinf, "signbit": np.signbit, "rsqrt": lambda x: 1 / np.sqrt(x),
        "fma": lambda a, b, c: (np.float64(a) * b + c).astype(np.float32),
    }.items()
}  # fmt: skip


def _note_conversions(module, function, name, files, digest):
    """Before Hopper, Triton makes FP8 from FP32 by way of an FP16 that it truncates."""
    with open(files[f"{name}.ptx"]) as ptx:
        if "cvt.rz.f16.f32" in ptx.read():
            _through_fp16.add(function)


class Driver(CudaDriver):
    def __init__(self, gpu):
        self.gpu, self.launcher_cls, handles = gpu, _launcher, count(1)
        limits = {"max_shared_mem": gpu.shared_memory, "multiprocessor_count": gpu.multiprocessors}
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: limits,
            load_binary=lambda *_: (1, next(handles), 0, 0, 1024),  # module, function, registers, spills, most threads
            unload_module=lambda _: None,
        )
        self.get_current_device, self.get_current_stream = torch.cuda.current_device, lambda _: 0

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu.capability, 32)


def _set_up_inductor():
    """It must launch through our driver, and take one configuration of each kernel, since nothing can be timed."""
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    config.use_static_cuda_launcher = config.triton.autotune_pointwise = False
    config.shape_padding = config.dynamic_scale_rblock = False
    CachingAutotuner.bench = lambda *_, **__: 1.0


def install(gpu):
    CudaDriver.is_active = staticmethod(lambda: True)
    triton.runtime.driver.set_active(Driver(gpu))
    triton.knobs.runtime.kernel_load_end_hook.add(_note_conversions)
    real_compile = torch.compile

    @wraps(real_compile)
    def compile(*args, **kwargs):  # importing Inductor takes seconds, which most processes can spare
        _set_up_inductor()
        return real_compile(*args, **kwargs)

    torch.compile = compile
