"""A simulated NVIDIA GPU for a CPU build of torch, so that CUDA-only code runs where there is no GPU.

Tensors really are on `cuda:N`, over host memory, and each operation runs its CPU kernel (`tensors.py`). Triton's
and Inductor's kernels are compiled for the GPU and checked against its limits, and their values come from Triton's
interpreter (`kernels.py`). NCCL is Gloo with NCCL's refusals (`nccl.py`). A CUDA graph replays a list of the work
that it captured (`graphs.py`).

It says nothing about speed, races between streams, the tensor cores' rounding, or cuBLAS, cuDNN and NCCL themselves.

A process has one if it starts with the variables of `environment`, and so do all the processes that it starts.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Gpu(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    shared_memory: int  # the most bytes for one block
    gigabytes: int


GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 166_912, 85),
        Gpu("NVIDIA GeForce RTX 4090", 89, 128, 101_376, 25),
        Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232_448, 85),
        Gpu("NVIDIA B200", 100, 148, 232_448, 191),
        Gpu("NVIDIA GeForce RTX 5090", 120, 170, 101_376, 33),
    )
}


def is_active():
    return "SIMULATED_GPU" in os.environ


def obstacle():
    """Why the simulation cannot work here, or None. Call it from a process that is not simulated."""
    import torch

    if sys.platform != "linux" or find_spec("triton") is None:
        return "the simulated GPU needs Linux and Triton"
    if torch.backends.cuda.is_built():
        return "the simulated GPU needs a CPU build of torch, and this is a CUDA build"
    if not shutil.which("g++"):
        return "the simulated GPU needs a C++ compiler, and there is no g++"
    return None


def environment(capability=90, count=1):
    """The variables that give a new process `count` GPUs of this compute capability."""
    return {
        "SIMULATED_GPU": str(capability),
        "SIMULATED_GPU_COUNT": str(count),
        "SIMULATED_GPU_HOOKS": str(_build_hooks()),
        "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(HERE.parents[1])]),
        # No cache may hand what was made here to a real GPU.
        "TRITON_CACHE_DIR": str(_cache() / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(_cache() / "inductor"),
        "XDG_CACHE_HOME": str(_cache()),
        "MEGATRAIN_TUNING_SECONDS": "0",  # time means nothing here, and each candidate would be compiled
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a kernel that another process compiled has no source to interpret
    }


def _cache():
    """Each environment has its own, so that CI starts from nothing."""
    name = f"megatrain-simulator-{os.getuid()}-{zlib.crc32(sys.prefix.encode()):08x}-{metadata.version('torch')}"
    (folder := Path(tempfile.gettempdir(), name)).mkdir(exist_ok=True)
    return folder


@cache
def _build_hooks():
    from filelock import FileLock
    from torch.utils.cpp_extension import include_paths, library_paths

    source = HERE / "hooks.cpp"
    library = _cache() / f"hooks-{zlib.crc32(source.read_bytes()):08x}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            paths = [f"-I{path}" for path in include_paths()]
            paths += [flag for path in library_paths() for flag in (f"-L{path}", f"-Wl,-rpath,{path}")]
            paths += [f"-Wl,-rpath,{sys.base_prefix}/lib"]  # conda's torch needs conda's libstdc++
            command = ["g++", "-std=c++20", "-shared", "-fPIC", source, *paths, "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", library.with_suffix(".partial")], check=True)
            library.with_suffix(".partial").rename(library)
    return library


def install():
    """Runs as a process starts, because the hooks must be there before torch is imported."""
    hooks = ctypes.CDLL(os.environ["SIMULATED_GPU_HOOKS"])
    gpu, count = GPUS[int(os.environ["SIMULATED_GPU"])], int(os.environ["SIMULATED_GPU_COUNT"])
    hooks.set_device_count(count)

    from tests.simulator import graphs, kernels, nccl, runtime, tensors

    tensors.install(hooks)
    runtime.install(hooks, gpu, count)
    kernels.install(gpu)
    graphs.install()
    nccl.install()
