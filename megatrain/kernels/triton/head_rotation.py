"""The Triton kernels of `rotate_heads`, which `precision/grouped.py` defines, and their launches.

A program takes ROWS heads of DIM channels, as PAIRS adjacent pairs. Those before the last ROPE channels do not turn.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain.kernels.triton.backend.linear import _next_power_of_two
from megatrain.kernels.triton.launch import add_layer_kernels, launch

_VALUES = 4096
"""Of one program, unless a single head has more."""


@triton.jit
def _rows(T, H, PER_GROUP, ROWS: tl.constexpr):
    """This program's rows [ROWS, 1] of a tensor [T, H, ·], their places in one that is grouped, and their tokens."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, heads = rows // H, rows % H
    return rows, (heads // PER_GROUP * T + tokens) * PER_GROUP + heads % PER_GROUP, tokens


@triton.jit
def _load(X, rows, present, DIM: tl.constexpr, PAIRS: tl.constexpr):
    channels = tl.arange(0, 2 * PAIRS)[None, :]
    return tl.load(X + rows * DIM + channels, present & (channels < DIM), 0.0).to(tl.float32)


@triton.jit
def _store_turned(
    OUT, rows, x, COS, SIN, tokens, present, SIGN: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr
):  # fmt: skip
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    angles, turns = tokens * (ROPE // 2) + pairs, present & (pairs >= 0) & (pairs < ROPE // 2)
    cos, sin = tl.load(COS + angles, turns, 1.0), SIGN * tl.load(SIN + angles, turns, 0.0)
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    turned = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), (x.shape[0], x.shape[1]))
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(OUT + rows * DIM + channels, turned.to(OUT.dtype.element_ty), present & (channels < DIM))


@triton.jit(do_not_specialize=["T", "H", "PER_GROUP"])
def rotate_heads(
    X, COS, SIN, OUT, RSTD, eps, T, H, PER_GROUP,
    DIM: tl.constexpr, ROPE: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """It normalises only if there is an RSTD to write."""
    rows, grouped_rows, tokens = _rows(T, H, PER_GROUP, ROWS)
    present = tokens < T
    x = _load(X, rows, present, DIM, PAIRS)
    if RSTD is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        tl.store(RSTD + rows, rstd, present)
        x *= rstd
    _store_turned(OUT, grouped_rows, x, COS, SIN, tokens, present, 1, DIM, ROPE)


@triton.jit(do_not_specialize=["T", "H", "PER_GROUP"])
def rotate_heads_backward(
    GRAD, COS, SIN, OUT, RSTD, X_GRAD, T, H, PER_GROUP,
    DIM: tl.constexpr, ROPE: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """OUT and RSTD are what forward wrote, if it normalised."""
    rows, grouped_rows, tokens = _rows(T, H, PER_GROUP, ROWS)
    present = tokens < T
    grad = _load(GRAD, grouped_rows, present, DIM, PAIRS)
    if RSTD is not None:
        out = _load(OUT, grouped_rows, present, DIM, PAIRS)
        grad = (grad - out * (tl.sum(grad * out, 1, keep_dims=True) / DIM)) * tl.load(RSTD + rows, present, 0.0)
    _store_turned(X_GRAD, rows, grad, COS, SIN, tokens, present, -1, DIM, ROPE)


add_layer_kernels(rotate_heads, rotate_heads_backward)


def launch_rotate_heads(
    x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, groups: int
) -> tuple[Tensor, Tensor | None]:
    """The heads by group; and with `eps`, each one's 1 / RMS."""
    tokens, heads, dim = x.shape
    out = x.new_empty(groups, tokens, heads // groups, dim)
    rstd = None if eps is None else x.new_empty(tokens, heads, 1, dtype=torch.float32)
    grid, sizes = _tiling(out, cos)
    reads, writes = {"X": x, "COS": cos, "SIN": sin}, {"OUT": out, "RSTD": rstd}
    launch("rotate_heads", grid, reads, writes, eps=eps or 0.0, **sizes)
    return out, rstd


def launch_rotate_heads_backward(
    grad: Tensor, cos: Tensor, sin: Tensor, out: Tensor | None, rstd: Tensor | None
) -> Tensor:
    """The gradient of x."""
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
