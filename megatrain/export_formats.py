"""The choices of `megatrain export --format`: the number format that each stores the weights in.

`EXPORT_FORMATS` is the one place that declares them. This module imports no torch, so `--help` reads the same table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from megatrain.recipes import BF16, FP8_BLOCKS, FP32, MXFP4, Format

SCALE_SUFFIX = "_scale_inv"
"""A matrix's block scales are stored under its own name, with this added."""


@dataclass(frozen=True)
class ExportFormat:
    """How an export stores a model. A tensor's spec, or a limit of the loaders, may still keep it in a wider format."""

    name: str
    dtype: Format
    """Whatever is not quantised, such as the embedding, the head and the norms."""
    weights: Format
    """The weights of the linear layers."""
    expert_weights: Format
    """The weights of the routed experts."""
    fp4_scale_suffix: str = SCALE_SUFFIX
    """What follows an FP4 matrix's name in the name of its scales."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """What it adds to config.json."""
    quantization_settings: Mapping[str, str] = field(default_factory=dict)
    """What it adds to the `quantization_config` there."""
    fp4_note: str = ""
    """Tells the user who can load its FP4 experts."""
    sglang_loads: bool = True
    """Whether SGLang is among them."""

    @property
    def has_fp4_experts(self) -> bool:
        return self.expert_weights == MXFP4


# transformers, SGLang and vLLM each have a key of their own for FP4 experts, and no name of the scales suits all three.
EXPORT_FORMATS = {
    format.name: format
    for format in (
        ExportFormat("fp32", dtype=FP32, weights=FP32, expert_weights=FP32),
        ExportFormat("bf16", dtype=BF16, weights=BF16, expert_weights=BF16),
        ExportFormat("fp8", dtype=BF16, weights=FP8_BLOCKS, expert_weights=FP8_BLOCKS),
        ExportFormat(
            "mxfp4",
            dtype=BF16,
            weights=FP8_BLOCKS,
            expert_weights=MXFP4,
            settings={"expert_dtype": "fp4"},
            quantization_settings={"expert_dtype": "fp4", "routed_experts_quant_method": "mxfp4"},
            fp4_note="these FP4 experts are named for transformers and SGLang; vLLM loads only --format mxfp4-vllm",
        ),
        ExportFormat(
            "mxfp4-vllm",
            dtype=BF16,
            weights=FP8_BLOCKS,
            expert_weights=MXFP4,
            fp4_scale_suffix="_scale",
            quantization_settings={"store_dtype": "mxfp4"},
            fp4_note="these FP4 experts are named for vLLM; transformers and SGLang load only --format mxfp4",
            sglang_loads=False,
        ),
    )
}

# The command line reads its choices from this annotation. A type checker cannot compute it.
if TYPE_CHECKING:
    ExportFormatName = str
else:
    ExportFormatName = Literal[tuple(EXPORT_FORMATS)]
