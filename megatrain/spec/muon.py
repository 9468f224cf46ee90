"""What Muon does to which weights, as far as that follows from the specs: its matrices, iterations and their cost."""

from collections.abc import Iterator
from itertools import cycle

from megatrain.schema.training import OptimizerConfig
from megatrain.spec.parameters import ParameterSpec

Coefficients = tuple[float, float, float]
"""(a, b, c) of one Newton-Schulz step, which maps a singular value s to a·s + b·s³ + c·s⁵."""

_FAST: Coefficients = (3.4445, -4.7750, 2.0315)  # lifts small values quickly, and leaves them between 0.7 and 1.2
_EXACT: Coefficients = (2, -1.5, 0.5)  # converges on 1
ITERATIONS: dict[str, tuple[Coefficients, ...]] = {
    "moonlight": (_FAST,) * 5,
    "deepseek_v4": (_FAST,) * 8 + (_EXACT,) * 2,
}
"""By the value of `optimizer.muon_iteration`."""


def muon_rows(parameter: ParameterSpec, config: OptimizerConfig) -> int:
    """How many of a tensor's rows Muon updates, counted from the top. AdamW updates the others."""
    if config.name != "muon" or not parameter.group.orthogonalised:
        return 0
    return parameter.rows - parameter.scalar_rows


def muon_matrices(parameter: ParameterSpec, config: OptimizerConfig) -> Iterator[range]:
    """The rows of each matrix within a tensor that Muon orthogonalises by itself."""
    if config.muon_split_heads and parameter.head_parts:
        heights = [part.rows for part in parameter.head_parts]
    else:
        heights = list(parameter.unpublished_parts) or [len(rows) for _, rows in parameter.logical_matrices()]
    start, end = 0, muon_rows(parameter, config)
    for height in cycle(filter(None, heights)):
        if start >= end:
            return
        yield range(start, start + height)
        start += height


def newton_schulz_flops(rows: int, columns: int, steps: int) -> int:
    """Of one matrix. Each step forms the Gram matrix of the shorter side, squares it, and multiplies by the result."""
    short, long = sorted((rows, columns))
    return steps * (4 * short**2 * long + 2 * short**3)
