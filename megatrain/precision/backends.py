"""Builds the kernels for a recipe and a device: Triton's where they can run, and otherwise the torch definitions.

Nothing is checked numerically here. `choice.py` does that first, and then names the back end that passed.
"""

from importlib.util import find_spec
from typing import Any

import torch

from megatrain.errors import UserError
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu
from megatrain.kernels.support import triton_lacks
from megatrain.recipes import FP32, Recipe
from megatrain.schema.precision import PrecisionConfig

TRY_AUTO = "try precision.backend=auto (--backend auto in eval and generate)"


def cannot_run(backend: str, obstacle: str) -> UserError:
    """The refusal of a back end that the user has named."""
    return UserError(f"the {backend} back end cannot run: {obstacle}; {TRY_AUTO}")


def gains_from_triton(recipe: Recipe) -> bool:
    """Whether `auto` tries Triton on a GPU. Its FP32 kernels use no tensor cores, and serve only as a check."""
    return recipe.weights != FP32


def choose_kernels(config: PrecisionConfig, device: torch.device, recipe: Recipe, reserved: int = 0) -> TorchKernels:
    """The back end that `config` names; under `auto`, Triton on a GPU that can run the recipe, and otherwise torch.

    Transformer Engine lies on top of either, and only in training. `reserved` multiprocessors are left to NCCL.
    """
    named = config.backend == "triton"
    wanted = named or (config.backend != "torch" and device.type == "cuda" and gains_from_triton(recipe))
    obstacle = triton_obstacle(device, recipe) if wanted else None
    if obstacle and named:
        raise cannot_run("triton", obstacle)
    if obstacle or not wanted:
        return TorchKernels(recipe, config.power_of_two_scales)

    from megatrain.kernels.triton.backend import TritonKernels

    if device.type != "cuda":
        return TritonKernels(recipe, config.power_of_two_scales)
    gpu: Any = torch.cuda.get_device_properties(device)
    return TritonKernels(
        recipe,
        config.power_of_two_scales,
        multiprocessors=gpu.multi_processor_count,
        shared_memory=gpu.shared_memory_per_block_optin,
        capability=10 * gpu.major + gpu.minor,
        reserved=reserved,
        hardware_scales=config.hardware_scales,
    )


def hands_over_scales(config: PrecisionConfig, device: torch.device) -> bool:
    """Whether our GEMMs would give this GPU's tensor cores their scales. It imports no Triton, which may be broken."""
    major, minor = torch.cuda.get_device_capability(device)
    gpu = Gpu(
        config.formats,
        config.power_of_two_scales,
        capability=10 * major + minor,
        hardware_scales=config.hardware_scales,
    )
    return gpu.hands_over_scales


def triton_obstacle(device: torch.device, recipe: Recipe) -> str | None:
    """Why the Triton kernels cannot run this recipe on this device, or None. On a CPU the interpreter runs them."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if lacking := triton_lacks(recipe):
        return f"the Triton kernels have no {lacking}"
    if device.type in ("cpu", "meta"):
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the kernels are written for NVIDIA GPUs"
    capability, name = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    if capability < (8, 0):
        return f"the {name} has neither FP8 nor BF16, so its fastest recipe is fp32"
    if recipe.quantized and capability < (8, 9):
        return f"the {name} has no FP8, so its fastest recipe is bf16"
    return None
