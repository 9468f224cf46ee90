"""Chooses the kernels for a recipe and a device."""

from importlib.util import find_spec
from typing import Any

import torch

from megatrain.errors import UserError
from megatrain.kernels.definitions import TorchKernels
from megatrain.schema.precision import PrecisionConfig

TRY_AUTO = "try precision.backend=auto (--backend auto in eval and generate)"


def cannot_run(backend: str, obstacle: str) -> UserError:
    """The refusal of a back end that the user has named."""
    return UserError(f"the {backend} back end cannot run: {obstacle}; {TRY_AUTO}")


def choose_kernels(config: PrecisionConfig, device: torch.device, dtype: torch.dtype, fp8: bool) -> TorchKernels:
    """Unless one is named: Triton for `bf16` and `fp8` on a GPU that can run it, and otherwise torch.

    Transformer Engine lies on top of either, and only in training: see `choice.py`, which also checks each.
    """
    wanted = config.backend == "triton" or (config.backend != "torch" and device.type == "cuda" and dtype.itemsize < 4)
    obstacle = triton_obstacle(device, fp8) if wanted else None
    if obstacle and config.backend == "triton":
        raise cannot_run("triton", obstacle)
    if obstacle or not wanted:
        return TorchKernels(dtype, fp8, config.power_of_two_scales)

    from megatrain.kernels.triton.backend import TritonKernels

    if device.type != "cuda":
        return TritonKernels(dtype, fp8, config.power_of_two_scales)
    gpu: Any = torch.cuda.get_device_properties(device)
    limits = gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    return TritonKernels(dtype, fp8, config.power_of_two_scales, *limits, capability=10 * gpu.major + gpu.minor)


def triton_obstacle(device: torch.device, fp8: bool) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type in ("cpu", "meta"):
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the kernels are written for NVIDIA GPUs"
    capability, name = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    if capability < (8, 0):
        return f"the {name} has neither FP8 nor BF16, so its fastest recipe is fp32"
    if fp8 and capability < (8, 9):
        return f"the {name} has no FP8, so its fastest recipe is bf16"
    return None
