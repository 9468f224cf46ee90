"""Which number format each tensor of an export is stored in, and the `quantization_config` that says so."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megatrain.config import ModelConfig
from megatrain.hf.config import KIMI, OWN, V3
from megatrain.hf.engines import engines_take_blocks, misread_in_fp8, with_engine_names
from megatrain.hf.names import (
    BIAS,
    FP4,
    FP8,
    SCALES,
    VLLM_FP4_SCALES,
    PublishedTensor,
    copies,
    model_shapes,
    parts,
    placeholders,
    skeleton,
)
from megatrain.precision import Linear
from megatrain.spec.sizes import TILE

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, FP8: torch.float8_e4m3fn, FP4: torch.int8}
DTYPES["F8_E8M0"] = torch.float8_e8m0fnu
ALWAYS_FP32 = ("mlp.gate.weight", BIAS, "A_log", "dt_bias", "merged_ids")
MXFP4, MXFP4_VLLM = "mxfp4", "mxfp4-vllm"
FP4_FORMATS, QUANTISED_FORMATS = (MXFP4, MXFP4_VLLM), ("fp8", MXFP4, MXFP4_VLLM)


@dataclass(frozen=True)
class StoredTensor:
    """A published tensor, and its scales if it has any."""

    part: PublishedTensor
    source: str  # our tensor
    dtype: str
    rounded: bool = False  # to FP8's values, whatever holds them
    expert_rows: int = 0  # if it is rounded to FP4, which goes by whole experts
    fp4_scales: str = SCALES

    def entries(self) -> Iterator[tuple[str, str, tuple[int, ...], int]]:
        """(name, dtype, shape, bytes)"""
        for name, dtype, shape in self.part.layout(self.dtype, self.fp4_scales):
            yield name, dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize


def choose_formats(config: ModelConfig, kind: str, format: str, recipe: str) -> tuple[list[StoredTensor], list[str]]:
    """Every tensor to write, and what the user should know about their formats."""
    plain, model, quantises = "F32" if format == "fp32" else "BF16", skeleton(config), format in QUANTISED_FORMATS
    layers = {f"{m.name}.weight": m for m in model.modules() if isinstance(m, Linear) and quantises and not m.protected}
    shapes, fp4_scales = model_shapes(model), VLLM_FP4_SCALES if format == MXFP4_VLLM else SCALES
    tensors, kept_in_bf16 = list[StoredTensor](), list[str]()
    for name, shape in shapes.items():
        stack, dtype = parts(name, shape, config, kind), "F32" if name.endswith(ALWAYS_FP32) else plain
        fp4 = name in layers and layers[name].routed and (format in FP4_FORMATS or recipe == "fp4_qat")
        if fp4 and format in FP4_FORMATS:
            dtype = FP4
        elif name in layers and not name.endswith("eh_proj.weight"):  # serving engines never quantise eh_proj
            dtype = FP8 if _can_be_fp8(name, stack, config, kind) else plain
            kept_in_bf16 += [part.name for part in stack if dtype == plain]
        rounded = dtype == FP8 or (name in layers and recipe in ("fp8", "fp4_qat") and not fp4)
        expert_rows = fp4 * shape[0] // config.n_routed_experts
        tensors += (StoredTensor(part, name, dtype, rounded, expert_rows, fp4_scales) for part in stack)
    tensors += (StoredTensor(PublishedTensor(name, 0, shapes[ours]), ours, plain) for name, ours in copies(config))
    tensors += (StoredTensor(part, "", plain) for part in placeholders(config, kind))
    notes = []
    if kept_in_bf16:
        notes.append(
            f"{len(kept_in_bf16):,} matrices stay in BF16, as transformers, vLLM or SGLang misreads them in FP8"
        )
    if format in FP4_FORMATS and recipe != "fp4_qat":
        notes.append("this model had no FP4 training (precision.recipe=fp4_qat), so FP4 costs it more accuracy")
    if kind != OWN:
        notes += _who_can_load(config, kind, format, {tensor.dtype for tensor in tensors}, kept_in_bf16)
    return tensors, notes


def _can_be_fp8(name: str, stack: list[PublishedTensor], config: ModelConfig, kind: str) -> bool:
    """Serving engines stack the same matrices that we do, so those share a format."""
    # transformers takes a block's size to be the matrix's size over the number of scales.
    if any(size > TILE and size % TILE for part in stack for size in part.shape) or misread_in_fp8(name, config, kind):
        return False
    # If the model's width is not a whole number of blocks, the engines' rules would leave next to nothing in FP8.
    return kind == OWN or config.hidden_size % TILE != 0 or engines_take_blocks(stack)


def _who_can_load(config: ModelConfig, kind: str, format: str, dtypes: set[str], kept_in_bf16: list[str]) -> list[str]:
    notes = []
    if FP8 in dtypes and config.hidden_size % TILE:
        notes.append(f"vLLM and SGLang cannot run FP8 at hidden_size={config.hidden_size}; for them, export in bf16")
    if kind == KIMI and any(".shared_experts." in name for name in kept_in_bf16):
        notes.append("SGLang takes Kimi-Linear's shared experts for FP8, and these are not; for it, export in bf16")
    if FP4 in dtypes and format == MXFP4_VLLM:
        notes.append(f"these FP4 experts are named for vLLM; transformers and SGLang load only --format {MXFP4}")
    elif FP4 in dtypes:
        notes.append(f"these FP4 experts are named for transformers and SGLang; vLLM loads only --format {MXFP4_VLLM}")
        if kind == V3 and (config.n_routed_experts, config.n_shared_experts) == (256, 1):
            notes.append("give SGLang --disable-shared-experts-fusion, or it stacks the FP8 shared expert onto them")
    return notes


def quantization_config(
    tensors: list[StoredTensor], config: ModelConfig, format: str, power_of_two: bool
) -> dict[str, Any]:
    left = {each.part.name for each in tensors if len(each.part.stored_shape) == 2 and each.dtype not in (FP8, FP4)}
    # In transformers, a layer's routed experts are one module.
    modules = {"".join(name.removesuffix(".weight").partition(".experts")[:2]) for name in left} | {"lm_head"}
    tree = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [TILE, TILE],
        "modules_to_not_convert": sorted(with_engine_names(modules, config)),
    }
    # transformers, SGLang and vLLM each have a key of their own for FP4 experts.
    fp4 = {MXFP4: {"expert_dtype": "fp4", "routed_experts_quant_method": "mxfp4"}, MXFP4_VLLM: {"store_dtype": "mxfp4"}}
    return tree | fp4.get(format, {}) | ({"scale_fmt": "ue8m0"} if power_of_two else {})
