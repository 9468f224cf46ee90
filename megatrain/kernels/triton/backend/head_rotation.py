"""Launches the kernels that normalise, rotate and group attention's heads, for `definitions/head_rotation.py`."""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.triton import head_rotation
from megatrain.kernels.triton.backend.linear import LinearLaunches, _next_power_of_two
from megatrain.kernels.triton.launch import add_layer_kernels, launch

add_layer_kernels(head_rotation.rotate_heads, head_rotation.rotate_heads_backward)

_VALUES = 4096
"""Of one program, unless a single head has more."""


class HeadRotationLaunches(LinearLaunches):
    """One launch each way."""

    def rotate_heads(
        self, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, groups: int
    ) -> tuple[Tensor, Tensor | None]:
        tokens, heads, dim = x.shape
        out = x.new_empty(groups, tokens, heads // groups, dim)
        rstd = None if eps is None else x.new_empty(tokens, heads, 1, dtype=torch.float32)
        grid, sizes = _tiling(out, cos)
        reads, writes = {"X": x, "COS": cos, "SIN": sin}, {"OUT": out, "RSTD": rstd}
        launch("rotate_heads", grid, reads, writes, eps=eps or 0.0, **sizes)
        return out, rstd

    def rotate_heads_backward(
        self, grad: Tensor, cos: Tensor, sin: Tensor, out: Tensor | None, rstd: Tensor | None
    ) -> Tensor:
        grid, sizes = _tiling(grad, cos)
        x_grad = grad.new_empty(sizes["T"], sizes["H"], sizes["DIM"])
        reads = {"GRAD": grad, "COS": cos, "SIN": sin, "OUT": out, "RSTD": rstd}
        launch("rotate_heads_backward", grid, reads, {"X_GRAD": x_grad}, **sizes)
        return x_grad


def _tiling(grouped: Tensor, cos: Tensor) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the numbers that both kernels take."""
    groups, tokens, per_group, dim = grouped.shape
    width, heads = _next_power_of_two(dim), groups * per_group
    rows = max(1, _VALUES // width)
    shape = {"T": tokens, "H": heads, "PER_GROUP": per_group, "DIM": dim, "ROPE": 2 * cos.shape[2]}
    return ((tokens * heads + rows - 1) // rows,), shape | {"ROWS": rows, "PAIRS": width // 2, "num_warps": 8}
