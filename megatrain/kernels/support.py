"""Which recipes each back end implements, so that a format without kernels is refused and never run as another.

This is apart from the back ends, so that asking does not import Triton.
"""

from megatrain.recipes import BF16, FP8_BLOCKS, FP8_TILES, FP32, MXFP4, MXFP8, Format, Recipe
from megatrain.spec.sizes import TILE

_OPERANDS = ("activations", "weights", "gradients")


def torch_lacks(recipe: Recipe) -> str | None:
    """What the torch definitions cannot do of this recipe, in words; None if they run it.

    They run plain FP32 or BF16, MXFP8, or E4M3 with FP32 scales in any blocks that divide 128 × 128.
    """
    if recipe.dtype not in (FP32, BF16):
        return f"unquantised activations in {recipe.dtype}"
    for operand, format in zip(_OPERANDS, recipe.gemm_formats, strict=True):
        runs = _emulates(format, operand == "weights") if recipe.quantized else format == recipe.dtype
        if not runs:
            return f"{operand} in {format}"
    if recipe.qat and (recipe.expert_weights, recipe.weights) != (MXFP4, FP8_BLOCKS):
        return f"routed experts' weights in {recipe.expert_weights}"
    return None


def triton_lacks(recipe: Recipe) -> str | None:
    """The same for the Triton kernels, which have MXFP8 for all operands, or 1 × 128 with 128 × 128 for weights."""
    if recipe.quantized:
        written_for = (MXFP8,) * 3 if recipe.microscaled else (FP8_TILES, FP8_BLOCKS, FP8_TILES)
        for operand, expected, format in zip(_OPERANDS, written_for, recipe.gemm_formats, strict=True):
            if format != expected:
                return f"{operand} in {format}"
    return torch_lacks(recipe)


def applies_scales(capability: int) -> bool:
    """Whether this GPU's tensor cores apply E8M0 scales, as Blackwell's do: sm_100 to 103, and sm_120 to 121."""
    return capability // 10 in (10, 12)


def _emulates(format: Format, is_weight: bool) -> bool:
    if format == MXFP8:
        return True
    if format.block is None or (format.element, format.scale) != ("e4m3", "fp32"):
        return False
    rows, columns = format.block
    # Tokens are permuted and sent one by one, so they cannot share a scale.
    return TILE % rows == 0 and TILE % columns == 0 and (is_weight or rows == 1)
