"""The precision recipes: the number format of each operand of a linear layer's GEMMs.

`RECIPES` is the one place that declares a recipe. The config's and the command line's choices come from it, and all
other code asks a `Recipe` or a `Format` for the property that it needs, and never compares a recipe's name. Kernels
refuse a format that they do not implement. This module imports no torch, so the planner reads the same table.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

_BITS = {"int64": 64, "fp32": 32, "bf16": 16, "e4m3": 8, "e5m2": 8, "e8m0": 8, "e2m1": 4}


@dataclass(frozen=True)
class Format:
    """How a matrix's values are stored. In a quantised format, value = element * the scale of its block."""

    element: Literal["fp32", "bf16", "e4m3", "e5m2", "e2m1", "int64"]
    block: tuple[int, int] | None = None
    """The (rows, columns) that share one scale, when the GEMM sums along a row. None if there are no scales."""
    scale: Literal["fp32", "e8m0"] | None = None
    """The type of a scale. E8M0 is a power of two in one byte."""

    def __post_init__(self) -> None:
        if (self.block is None) != (self.scale is None):
            raise ValueError("a format has both a block and a scale type, or neither")

    def __str__(self) -> str:
        if self.block is None or self.scale is None:
            return self.element.upper()
        return f"{self.element.upper()} in {self.block[0]} × {self.block[1]} blocks with {self.scale.upper()} scales"

    @property
    def quantized(self) -> bool:
        """Whether the values are narrow codes with block scales."""
        return self.block is not None

    @property
    def is_square(self) -> bool:
        """Whether one set of codes and scales serves a sum along either dimension, as plain values do too."""
        return self.block is None or self.block[0] == self.block[1]

    @property
    def bits(self) -> int:
        """The size of one element, without its share of a scale."""
        return _BITS[self.element]

    @property
    def number_type(self) -> str:
        """`fp32`, `bf16`, `fp8` or `fp4`: the name under which a data sheet gives the rate of GEMMs in this format."""
        return f"fp{self.bits}" if self.quantized else self.element

    def nbytes(self, rows: int, columns: int) -> int:
        """The bytes of a matrix [rows, columns], with its scales."""
        elements = rows * math.ceil(columns * self.bits / 8)
        if self.block is None or self.scale is None:
            return elements
        blocks = math.ceil(rows / self.block[0]) * math.ceil(columns / self.block[1])
        return elements + blocks * _BITS[self.scale] // 8


FP32 = Format("fp32")
BF16 = Format("bf16")
INT64 = Format("int64")
"""Only for tables of ids, in a Hugging Face folder."""
FP8_TILES = Format("e4m3", (1, 128), "fp32")
"""DeepSeek-V3's format for activations and gradients."""
FP8_BLOCKS = Format("e4m3", (128, 128), "fp32")
"""DeepSeek-V3's format for weights."""
MXFP8 = Format("e4m3", (1, 32), "e8m0")
"""The microscaling format whose scales Blackwell's tensor cores apply themselves."""
MXFP4 = Format("e2m1", (1, 32), "e8m0")


@dataclass(frozen=True)
class Recipe:
    """The formats that a model's linear layers run in. Master weights and their gradients are FP32 in every recipe."""

    name: str
    dtype: Format
    """Whatever is not quantised: a GEMM's output, the residual stream, attention, and the head's operands."""
    activations: Format
    """A layer's input, in the forward GEMM and in wgrad."""
    weights: Format
    """A layer's weight, in the forward GEMM and in dgrad."""
    gradients: Format
    """The gradient of a layer's output, in dgrad and in wgrad."""
    expert_weights: Format
    """What the routed experts' weights are rounded to. Training then multiplies those values in `weights`."""
    before_qat: str | None = None
    """The recipe of the steps before quantisation-aware training (QAT) starts, if this recipe has such a start."""
    transformer_engine: bool = False
    """Whether the Transformer Engine back end can run it."""

    @property
    def gemm_formats(self) -> tuple[Format, Format, Format]:
        """The formats that the GEMMs multiply: those of activations, weights and gradients."""
        return self.activations, self.weights, self.gradients

    @property
    def quantized(self) -> bool:
        """Whether any operand of a GEMM is quantised."""
        return any(format.quantized for format in self.gemm_formats)

    @property
    def microscaled(self) -> bool:
        """Whether the GEMMs' scales are E8M0, which only tensor cores from Blackwell on can apply."""
        return any(format.scale == "e8m0" for format in self.gemm_formats)

    @property
    def qat(self) -> bool:
        """Whether the routed experts' weights are rounded to a narrower format than the GEMMs multiply."""
        return self.expert_weights != self.weights

    @property
    def block_size(self) -> int:
        """A matrix that is cut at multiples of this, in either dimension, keeps its blocks whole. 1 without blocks."""
        formats = (*self.gemm_formats, self.expert_weights)
        return math.lcm(*(size for format in formats for size in format.block or ()))

    @property
    def unquantized(self) -> "Recipe":
        """The recipe that has every operand in this one's `dtype`."""
        return next(
            recipe for recipe in RECIPES.values() if {*recipe.gemm_formats, recipe.expert_weights} == {self.dtype}
        )


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("fp32", dtype=FP32, activations=FP32, weights=FP32, gradients=FP32, expert_weights=FP32),
        Recipe("bf16", dtype=BF16, activations=BF16, weights=BF16, gradients=BF16, expert_weights=BF16),
        Recipe(
            "fp8",
            dtype=BF16,
            activations=FP8_TILES,
            weights=FP8_BLOCKS,
            gradients=FP8_TILES,
            expert_weights=FP8_BLOCKS,
            transformer_engine=True,
        ),
        Recipe(
            "mxfp8",
            dtype=BF16,
            activations=MXFP8,
            weights=MXFP8,
            gradients=MXFP8,
            expert_weights=MXFP8,
            transformer_engine=True,
        ),
        Recipe(
            "fp4_qat",
            dtype=BF16,
            activations=FP8_TILES,
            weights=FP8_BLOCKS,
            gradients=FP8_TILES,
            expert_weights=MXFP4,
            before_qat="fp8",
        ),
    )
}

# The config and the command line read their choices from this annotation. A type checker cannot compute it.
if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[tuple(RECIPES)]
