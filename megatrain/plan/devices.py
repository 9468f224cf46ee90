"""Devices are data: `devices.yaml`, or a user's file with the same keys."""

import re
from functools import cache
from pathlib import Path

from megatrain.config.loading import validate
from megatrain.config.text import read_mapping
from megatrain.errors import UserError, did_you_mean
from megatrain.files import expand_home
from megatrain.schema.fields import Positive, Section, Size

GB = 1e9
_ALIASES = {"cerebras": "wse3t"}


class Device(Section):
    name: str = "device"
    memory_gb: Positive
    memory_gb_per_s: Positive | None = None
    fp32_tflops: Positive | None = None
    bf16_tflops: Positive | None = None
    fp8_tflops: Positive | None = None
    per_node: Size = 8
    link_gb_per_s: Positive | None = None
    network_gb_per_s: Positive | None = None
    hop_us: Positive = 10.0
    watts: Positive | None = None

    @property
    def memory(self) -> float:
        return self.memory_gb * GB


@cache
def known_devices() -> dict[str, Device]:
    table = read_mapping(Path(__file__).with_suffix(".yaml"), "devices")
    return {name: validate(Device, {"name": name, **keys}) for name, keys in table.items()}


def find_device(name: str) -> Device:
    """By name, or from a YAML file, where `base: h100` starts from a known device."""
    if not (path := expand_home(name)).is_file():
        return _by_name(name)
    keys = read_mapping(path, "a device's keys, such as `memory_gb: 80`")
    base = _by_name(str(keys.pop("base"))).model_dump() if "base" in keys else {}
    try:
        return validate(Device, {**base, "name": path.stem, **keys})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _by_name(name: str) -> Device:
    def plain(text: str) -> str:
        return re.sub(r"\W|_|nvidia|cerebras(?=.)", "", text.lower())

    for known, device in known_devices().items():
        if plain(known) == _ALIASES.get(plain(name), plain(name)):
            return device
    names = ", ".join(known_devices())
    guess = did_you_mean(name, known_devices())
    hint = f"{guess} The known ones are {names}." if guess.endswith("?") else guess
    raise UserError(f"unknown device {name}. {hint} A YAML file's path also works.")


def peak_flops(gpu_name: str) -> float | None:
    """Dense BF16 FLOP/s of the GPU that CUDA calls by this name. Hopper's PCIe cards are slower, and not listed."""
    words = set(re.split(r"\W+", gpu_name.lower()))
    for name, device in known_devices().items():
        if name in words and device.bf16_tflops and (name == "a100" or not words & {"pcie", "nvl"}):
            return None if "mig" in words else device.bf16_tflops * 1e12
    return None
