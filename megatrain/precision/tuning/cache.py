"""Keeps the times of each operation's candidates, so that the next run on such a machine need not measure them.

Each entry is one small file, named by a hash of all that its times depend on. It is written whole or not at all, so any
number of jobs can share the folder. The cache is only a help: whatever goes wrong in reading or writing it is a miss.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
from pydantic import BaseModel

from megatrain.files import checksum, digest, write_json
from megatrain.precision.tuning.checks import Operation
from megatrain.schema.fields import Positive

PACKAGE = Path(__file__).parents[2]
LIBRARIES = ("torch", "triton", "transformer_engine", "flash_attn", "nvidia_cublas", "nvidia_cudnn", "nvidia_cutlass")
"""How the names of the packages begin whose versions count."""
DRIVER = Path("/proc/driver/nvidia/version")


class Timings(BaseModel):
    """One operation's candidates: the times of those that passed, and the problems of the others."""

    seconds: dict[str, Positive]
    problems: dict[str, str]
    faulty: list[str] = []
    """Those of the others that gave a wrong result, hung or crashed."""


def describe_machine(device: torch.device) -> str:
    """A hash of this rank's kind of GPU, its driver, the libraries' versions and the source of our kernels."""
    gpu = None
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        gpu = properties.name, properties.multi_processor_count
    driver = DRIVER.read_text(errors="replace") if DRIVER.exists() else None
    installed = (f"{found.name} {found.version}".lower().replace("-", "_") for found in metadata.distributions())
    libraries = sorted({name for name in installed if name.startswith(LIBRARIES)})
    sources = [checksum(file) for part in ("kernels", "precision") for file in sorted((PACKAGE / part).rglob("*.py"))]
    return digest(gpu, driver, libraries, sources, torch.are_deterministic_algorithms_enabled())


class TimingCache:
    """The entries for one set of `machines`, as `describe_machine` gives them, and one recipe's `settings`."""

    def __init__(self, machines: Sequence[str], settings: str) -> None:
        self.key = sorted(set(machines)), settings

    def read(self, operation: Operation, candidates: Sequence[str]) -> Timings | None:
        """The entry for exactly these candidates, or None."""
        with suppress(OSError, ValueError, RuntimeError):
            timings = Timings.model_validate_json(self._path(operation, candidates).read_bytes())
            is_whole = {*timings.seconds, *timings.problems} == set(candidates)
            if timings.seconds and is_whole and set(timings.faulty) <= timings.problems.keys():
                return timings
        return None

    def write(self, operation: Operation, candidates: Sequence[str], timings: Timings) -> None:
        """Adds or replaces an entry, if the folder can be written."""
        with suppress(OSError, RuntimeError):  # the latter, if the user has no home
            path = self._path(operation, candidates)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"operation": operation.name, **timings.model_dump()})

    def _path(self, operation: Operation, candidates: Sequence[str]) -> Path:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatrain", "tuning")
        return folder / f"{digest(self.key, operation.name, operation.describe_size(), list(candidates))}.json"
