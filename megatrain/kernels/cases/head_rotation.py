"""Makes the random inputs on which the kernels that normalise, rotate and group heads are checked and timed."""

from collections.abc import Iterator

import torch

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels


def head_rotation_cases(
    kernels: TorchKernels, device: torch.device, tokens: int, heads: int, dim: int, rope_dim: int
) -> Iterator[Case]:
    """Each pass as queries take it, with the norm; and as attention's output does, in groups."""
    random, _ = random_inputs(kernels, device)
    x, angle = random(tokens, heads, dim), random(tokens, 1, rope_dim // 2, dtype=torch.float32)
    cos, sin, tolerance = angle.cos(), angle.sin(), tolerance_of(kernels)
    out, rstd = random(1, tokens, heads, dim), random(tokens, heads, 1, dtype=torch.float32)
    groups = heads if heads % 2 else 2
    by_group = random(groups, tokens, heads // groups, dim)

    def case(name: str, passes: int, operation: str, *arguments: object) -> Case:
        return Case(name, kernels, lambda k: getattr(k, operation)(*arguments), tolerance, 0, passes * x.nbytes)

    yield case("rotate_heads (normed)", 2, "rotate_heads", x, cos, sin, 1e-6, 1)
    yield case("rotate_heads (grouped)", 2, "rotate_heads", x, cos, sin, None, groups)
    yield case("rotate_heads_backward (normed)", 3, "rotate_heads_backward", x[None], cos, sin, out, rstd)
    yield case("rotate_heads_backward (grouped)", 2, "rotate_heads_backward", by_group, cos, sin, None, None)
