"""The devices that can be planned for: their memory, peak rates and links.

Devices are data. The known ones are in `devices.yaml`, and a user can describe another in a file with the same keys.
"""

import re
from functools import cache
from pathlib import Path

from megatrain.config.loading import validate
from megatrain.config.text import read_mapping
from megatrain.errors import UserError, did_you_mean
from megatrain.files import expand_home
from megatrain.recipes import Format
from megatrain.schema.fields import Positive, Section, Size

GB = 1e9
_ALIASES = {"cerebras": "wse3t"}


class Device(Section):
    """One accelerator, as its data sheet gives it. The TFLOP/s are peaks without sparsity."""

    name: str = "device"
    memory_gb: Positive
    memory_gb_per_s: Positive | None = None
    fp32_tflops: Positive | None = None
    bf16_tflops: Positive | None = None
    fp8_tflops: Positive | None = None
    microscaling: bool = False
    """Whether its tensor cores apply scales that are powers of two, as Blackwell's do."""
    multiprocessors: Size = 132
    """Streaming multiprocessors (SMs), of which GEMMs leave some to NCCL."""
    per_node: Size = 8
    link_gb_per_s: Positive | None = None
    """One device's rate in one direction, inside a node."""
    network_gb_per_s: Positive | None = None
    """The same, between nodes."""
    hop_us: Positive = 10.0
    """The latency of passing a token to the next device in inference."""
    watts: Positive | None = None

    @property
    def memory(self) -> float:
        """In bytes."""
        return self.memory_gb * GB

    def tflops(self, format: Format) -> float | None:
        """The peak of GEMMs in this format, or None if the device has none."""
        return getattr(self, tflops_key(format), None)


def tflops_key(format: Format) -> str:
    """The key of a device that gives the peak of GEMMs in this format."""
    return f"{format.number_type}_tflops"


@cache
def known_devices() -> dict[str, Device]:
    """Those of `devices.yaml`, by name."""
    table = read_mapping(Path(__file__).with_suffix(".yaml"), "devices")
    return {name: validate(Device, {"name": name, **keys}) for name, keys in table.items()}


def find_device(name: str) -> Device:
    """A known device by its name, or the one in the YAML file at that path, where `base: h100` starts from another."""
    if not (path := expand_home(name)).is_file():
        return _by_name(name)
    keys = read_mapping(path, "a device's keys, such as `memory_gb: 80`")
    base = _by_name(str(keys.pop("base"))).model_dump() if "base" in keys else {}
    try:
        return validate(Device, {**base, "name": path.stem, **keys})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _by_name(name: str) -> Device:
    wanted = _bare_name(name)
    for known, device in known_devices().items():
        if _bare_name(known) == _ALIASES.get(wanted, wanted):
            return device
    hint = did_you_mean(name, known_devices())
    if hint.endswith("?"):  # a guess, and not already the whole list
        hint += f" The known ones are {', '.join(known_devices())}."
    raise UserError(f"unknown device {name}. {hint} A YAML file's path also works.")


def _bare_name(name: str) -> str:
    """Without case, punctuation or the maker's name, so that `Cerebras WSE-3T` finds `wse-3t`."""
    return re.sub(r"\W|_|nvidia|cerebras(?=.)", "", name.lower())


def peak_flops(gpu_name: str) -> float | None:
    """Dense BF16 FLOP/s of the GPU that CUDA calls by this name, or None if it is not known."""
    words = set(re.split(r"\W+", gpu_name.lower()))
    if "mig" in words:  # a slice of a GPU
        return None
    for name, device in known_devices().items():
        # Hopper's PCIe and NVL cards are slower than the SXM ones that are listed. The A100's are not.
        is_slower_card = name != "a100" and not words.isdisjoint({"pcie", "nvl"})
        if name in words and device.bf16_tflops and not is_slower_card:
            return device.bf16_tflops * 1e12
    return None
