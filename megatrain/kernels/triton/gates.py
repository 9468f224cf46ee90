"""The Triton kernels of linear attention's gates, and their launches. `kernels/gates.py` defines the operations.

A program takes STEPS tiles of HEIGHT rows. In backward it also writes its share of the parameters' gradients, and
torch sums the shares, so no atomic sum makes two runs differ.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from megatrain.kernels.triton.launch import add_layer_kernels, launch

TILE_VALUES = 512
"""Four for each thread, which is one load in FP32. With more, BF16 and FP32 tiles would lie differently in threads."""
BACKWARD_STEPS = 32
"""With fewer, the shares of the parameters' gradients would add to the bytes noticeably."""


@triton.jit
def _tile(step, columns, M, N: tl.constexpr, HEIGHT: tl.constexpr, STEPS: tl.constexpr):
    """The rows [HEIGHT, 1] of one of this program's tiles in a matrix [M, N], its offsets, and its mask."""
    rows = (tl.program_id(0).to(tl.int64) * STEPS + step) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return rows, rows * N + columns, (rows < M) & (columns < N)


@triton.jit
def _softplus(x):
    """By the series of log(1 + u) = 2·artanh(u / (2 + u)), since rounding 1 + u would spoil the slowest decays."""
    u = tl.exp(-tl.abs(x))
    ratio, series = u / (2 + u), 2 / 13
    for power in tl.static_range(11, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return tl.where(x < 0, 0.0, x) + ratio * series


@triton.jit
def _bias_and_rates(BIAS, RATES, N: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """This program's columns [1, WIDTH], and their parameters."""
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return columns, tl.load(BIAS + columns, columns < N, 0.0), tl.load(RATES + columns // DIM, columns < N, 0.0)


@triton.jit(do_not_specialize=["M"])
def log_decay(
    X, BIAS, RATES, WIPED, OUT, M, at_starts,
    N: tl.constexpr, DIM: tl.constexpr, BOUND: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """X and OUT are [M, N], with heads of DIM columns. WIPED [M] marks the rows that get `at_starts`."""
    columns, bias, rates = _bias_and_rates(BIAS, RATES, N, DIM, WIDTH)
    rows, offsets, inside = _tile(0, columns, M, N, HEIGHT, 1)
    time_step = tl.load(X + offsets, inside, 0.0).to(tl.float32) + bias
    decay = -rates * _softplus(time_step) if BOUND is None else BOUND * tl.sigmoid(rates * time_step)
    if WIPED is not None:
        decay = tl.where(tl.load(WIPED + rows, rows < M, 0) != 0, tl.cast(at_starts, tl.float32), decay)
    tl.store(OUT + offsets, decay, inside)


@triton.jit(do_not_specialize=["M"])
def log_decay_backward(
    GRAD, X, BIAS, RATES, WIPED, X_GRAD, SHARES, M,
    N: tl.constexpr, DIM: tl.constexpr, BOUND: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """SHARES [programs, 2, N] gets each column's gradients of the bias and of the rate."""
    columns, bias, rates = _bias_and_rates(BIAS, RATES, N, DIM, WIDTH)
    bias_grad, rates_grad = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(STEPS):
        rows, offsets, inside = _tile(step, columns, M, N, HEIGHT, STEPS)
        time_step = tl.load(X + offsets, inside, 0.0).to(tl.float32) + bias
        grad = tl.load(GRAD + offsets, inside, 0.0)
        if WIPED is not None:
            grad = tl.where(tl.load(WIPED + rows, rows < M, 0) != 0, 0.0, grad)
        if BOUND is None:
            x_grad = -grad * rates * tl.sigmoid(time_step)
            rates_grad -= grad * _softplus(time_step)
        else:
            sigmoid = tl.sigmoid(rates * time_step)
            grad *= BOUND * sigmoid * (1 - sigmoid)
            x_grad = grad * rates
            rates_grad += grad * time_step
        bias_grad += x_grad
        tl.store(X_GRAD + offsets, x_grad.to(X_GRAD.dtype.element_ty), inside)
    shares = SHARES + tl.program_id(0).to(tl.int64) * 2 * N + columns
    tl.store(shares, tl.sum(bias_grad, 0, keep_dims=True), columns < N)
    tl.store(shares + N, tl.sum(rates_grad, 0, keep_dims=True), columns < N)


@triton.jit
def _normalised_and_gate(X, GATE, offsets, inside, eps, N: tl.constexpr):
    """A tile of X over its rows' RMS, 1 / RMS, and the gate's sigmoid."""
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + tl.cast(eps, tl.float32))
    return x * rstd, rstd, tl.sigmoid(tl.load(GATE + offsets, inside, 0.0).to(tl.float32))


@triton.jit(do_not_specialize=["M"])
def gated_norm(X, GATE, GAIN, OUT, M, eps, N: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """X, GATE and OUT are [M, N], with a row for each head of each token."""
    columns = tl.arange(0, WIDTH)[None, :]
    _, offsets, inside = _tile(0, columns, M, N, HEIGHT, 1)
    normalised, _, sigmoid = _normalised_and_gate(X, GATE, offsets, inside, eps, N)
    out = normalised * tl.load(GAIN + columns, columns < N, 0.0) * sigmoid
    tl.store(OUT + offsets, out.to(OUT.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["M"])
def gated_norm_backward(
    GRAD, X, GATE, GAIN, X_GRAD, GATE_GRAD, SHARES, M, eps,
    N: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """SHARES [programs, N] gets the gain's gradient."""
    columns = tl.arange(0, WIDTH)[None, :]
    gain, gain_grad = tl.load(GAIN + columns, columns < N, 0.0), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(STEPS):
        _rows, offsets, inside = _tile(step, columns, M, N, HEIGHT, STEPS)
        normalised, rstd, sigmoid = _normalised_and_gate(X, GATE, offsets, inside, eps, N)
        grad = tl.load(GRAD + offsets, inside, 0.0).to(tl.float32) * sigmoid  # that of the norm's output
        gain_grad += grad * normalised
        along = grad * gain * normalised
        x_grad = (grad * gain - normalised * (tl.sum(along, 1, keep_dims=True) / N)) * rstd
        tl.store(X_GRAD + offsets, x_grad.to(X_GRAD.dtype.element_ty), inside)
        tl.store(GATE_GRAD + offsets, (along * (1 - sigmoid)).to(GATE_GRAD.dtype.element_ty), inside)
    tl.store(SHARES + tl.program_id(0).to(tl.int64) * N + columns, tl.sum(gain_grad, 0, keep_dims=True), columns < N)


add_layer_kernels(log_decay, log_decay_backward, gated_norm, gated_norm_backward)


def _tiling(rows: int, columns: int, width: int, steps: int = 1) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the sizes for a matrix in tiles that are at least `width` wide."""
    width = next_power_of_2(width)
    height = cdiv(TILE_VALUES, width)
    grid = cdiv(rows, height * steps), cdiv(columns, width)
    return grid, {"M": rows, "N": columns, "HEIGHT": height, "WIDTH": width}


def _decay_tiling(x: Tensor, bound: float | None, steps: int = 1) -> tuple[tuple[int, int], dict[str, Any]]:
    sequences, length, heads, head_dim = x.shape
    grid, sizes = _tiling(sequences * length, heads * head_dim, min(heads * head_dim, 128), steps)
    return grid, {**sizes, "DIM": head_dim, **({} if bound is None else {"BOUND": float(bound)})}


class LogDecay(torch.autograd.Function):
    """Takes `log_decay`'s arguments after the back end."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, rates: Tensor, bound: float | None, starts: Tensor | None, at_starts: float
    ) -> Tensor:
        out, (grid, sizes) = bias.new_empty(x.shape), _decay_tiling(x, bound)
        reads = {"X": x, "BIAS": bias, "RATES": rates, "WIPED": starts}
        launch("log_decay", grid, reads, {"OUT": out}, at_starts=float(at_starts), **sizes)
        ctx.save_for_backward(x, bias, rates, starts)
        ctx.bound = bound
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, rates, starts = ctx.saved_tensors
        grid, sizes = _decay_tiling(x, ctx.bound, BACKWARD_STEPS)
        x_grad, shares = x.new_empty(x.shape), bias.new_empty(grid[0], 2, len(bias))
        reads = {"GRAD": grad, "X": x, "BIAS": bias, "RATES": rates, "WIPED": starts}
        launch("log_decay_backward", grid, reads, {"X_GRAD": x_grad, "SHARES": shares}, **sizes, STEPS=BACKWARD_STEPS)
        bias_grad, rates_grad = shares.sum(0)
        return x_grad, bias_grad, rates_grad.view(len(rates), -1).sum(1), None, None, None


class GatedNorm(torch.autograd.Function):
    """Takes x, the gate, and the norm's gain and epsilon."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        out, (grid, sizes) = x.new_empty(gate.shape), _tiling(x.numel() // len(gain), len(gain), len(gain))
        launch("gated_norm", grid, {"X": x, "GATE": gate, "GAIN": gain}, {"OUT": out}, eps=float(eps), **sizes)
        ctx.save_for_backward(x, gate, gain)
        ctx.eps = float(eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gain = ctx.saved_tensors
        grid, sizes = _tiling(x.numel() // len(gain), len(gain), len(gain), BACKWARD_STEPS)
        x_grad, gate_grad = x.new_empty(x.shape), gate.new_empty(gate.shape)
        reads, shares = {"GRAD": grad, "X": x, "GATE": gate, "GAIN": gain}, gain.new_empty(grid[0], len(gain))
        writes = {"X_GRAD": x_grad, "GATE_GRAD": gate_grad, "SHARES": shares}
        launch("gated_norm_backward", grid, reads, writes, eps=ctx.eps, **sizes, STEPS=BACKWARD_STEPS)
        return x_grad, gate_grad, shares.sum(0), None
