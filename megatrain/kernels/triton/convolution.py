"""The Triton kernels of `convolved_heads`, and their launches. `kernels/convolution.py` defines the operation.

A program walks along RUN tokens of one sequence, for HEADS heads of the queries, the keys or the values. It keeps the
last TAPS tokens in registers, so it loads each once, and backward can compute the convolution again as it goes.

Whatever there is one of for each tap is a tuple of tiles [HEADS, WIDTH], whose item i belongs to the token i steps
back. A token's `age` counts the tokens before it in its document, as far as the program has seen them.

A sequence's S tokens start with the LEAD tokens of its past, if it has one. Those lie in a tensor of their own.
"""

# Triton reads annotations as part of its own language, so only constants have them, and no tuple that grows.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="assignment"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from megatrain.kernels.triton.activations import of_gate
from megatrain.kernels.triton.launch import add_layer_kernels, launch

RUN = 64
"""Each run also reads a few tokens of its neighbours, and writes its own share of the filters' gradient."""


@triton.jit
def _program(S, N: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr):
    """This program's sequence, its run's two ends in that, and its columns of N with their mask."""
    runs = tl.cdiv(S, RUN)
    start = tl.program_id(0) % runs * RUN
    heads, channels = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    sequence = (tl.program_id(0) // runs).to(tl.int64)
    return sequence, start, tl.minimum(start + RUN, S), heads * DIM + channels, (heads < N // DIM) & (channels < DIM)


@triton.jit
def _row(PAST, X, sequence, token, S, LEAD: tl.constexpr, COLUMNS: tl.constexpr):
    """Points at a token's row: in PAST [B, LEAD, COLUMNS] if it is given and has the token, or else in X."""
    row = X + (sequence * (S - LEAD) + token - LEAD) * COLUMNS
    if PAST is not None:
        row = tl.where(token < LEAD, PAST + (sequence * LEAD + token) * COLUMNS, row)
    return row


@triton.jit
def _own(Q, K, V):
    """Whichever this program works on."""
    return Q if tl.program_id(2) == 0 else (K if tl.program_id(2) == 1 else V)


@triton.jit
def _filters_and_zeros(WEIGHT, columns, inside, TAPS: tl.constexpr):
    filters, zeros = (), ()
    for back in tl.static_range(TAPS):
        filters += (tl.load(WEIGHT + columns * TAPS + (TAPS - 1 - back), inside, 0.0),)
        zeros += (tl.zeros(columns.shape, tl.float32),)
    return filters, zeros


@triton.jit
def _advance(x, recent, age, document, DOCUMENTS, row, TAPS: tl.constexpr):
    """`recent`, `age` and `document` at the token x in this row. Tokens of earlier documents become zeros."""
    age += 1
    if DOCUMENTS is not None:
        own = tl.load(DOCUMENTS + row).to(tl.int32)
        age, document = tl.where(own == document, age, 0), own
    tokens = (x.to(tl.float32),)
    for back in tl.static_range(1, TAPS):
        tokens += (tl.where(age > 0, recent[back - 1], 0.0),)
    return tokens, age, document


@triton.jit
def _silu_of_convolution(recent, filters, TAPS: tl.constexpr):
    """Its value and its slope."""
    total = recent[0] * filters[0]
    for back in tl.static_range(1, TAPS):
        total += recent[back] * filters[back]
    return of_gate(total, None, None, None)


@triton.jit
def _scale(y, eps, DIM: tl.constexpr):
    """Each head's factor, and 1 / length². Values keep their length, and get 1 and 0."""
    part, inverse = tl.program_id(2), tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + tl.cast(eps, tl.float32))
    factor = inverse * tl.where(part == 0, DIM**-0.5, 1.0)
    return tl.where(part == 2, 1.0, factor), tl.where(part == 2, 0.0, inverse * inverse)


@triton.jit(do_not_specialize=["S"])
def convolve_heads(
    X, PAST, WEIGHT, DOCUMENTS, Q, K, V, S, eps, LEAD: tl.constexpr,
    N: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """From X [B, S − LEAD, 3N] and WEIGHT [3N, TAPS] to Q, K and V, each with N columns in heads of DIM."""
    sequence, start, stop, columns, inside = _program(S, N, DIM, HEADS, WIDTH, RUN)
    OUT, x_columns = _own(Q, K, V), tl.program_id(2) * N + columns
    filters, recent = _filters_and_zeros(WEIGHT, x_columns, inside, TAPS)
    age, document = -1, 0
    for token in tl.range(tl.maximum(start - (TAPS - 1), 0), stop, num_stages=4):
        x = tl.load(_row(PAST, X, sequence, token, S, LEAD, 3 * N) + x_columns, inside, 0.0)
        recent, age, document = _advance(x, recent, age, document, DOCUMENTS, sequence * S + token, TAPS)
        y = _silu_of_convolution(recent, filters, TAPS)[0]
        y *= _scale(y, eps, DIM)[0]
        out_row = _row(None, OUT, sequence, token, S, LEAD, N)
        tl.store(out_row + columns, y.to(Q.dtype.element_ty), inside & (token >= tl.maximum(start, LEAD)))


@triton.jit(do_not_specialize=["S"])
def convolve_heads_backward(
    X, PAST, WEIGHT, DOCUMENTS, Q_GRAD, K_GRAD, V_GRAD, X_GRAD, PAST_GRAD, SHARES, S, eps, LEAD: tl.constexpr,
    N: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """SHARES [runs, TAPS, 3N] gets each run's share of the filters' gradient.

    A token's gradient is `pending` until the last token that reads it has passed, so the walk goes on past the run.
    """
    sequence, start, stop, columns, inside = _program(S, N, DIM, HEADS, WIDTH, RUN)
    GRAD, x_columns = _own(Q_GRAD, K_GRAD, V_GRAD), tl.program_id(2) * N + columns
    filters, zeros = _filters_and_zeros(WEIGHT, x_columns, inside, TAPS)
    recent, pending, filters_grad, age, document = zeros, zeros, zeros, -1, 0
    for token in tl.range(tl.maximum(start - (TAPS - 1), 0), stop + (TAPS - 1), num_stages=4):
        read, has_grad = tl.minimum(token, S - 1), (token >= tl.maximum(start, LEAD)) & (token < S)
        x = tl.load(_row(PAST, X, sequence, read, S, LEAD, 3 * N) + x_columns, inside, 0.0)
        grad = tl.load(_row(None, GRAD, sequence, read, S, LEAD, N) + columns, inside & has_grad, 0.0).to(tl.float32)
        recent, age, document = _advance(x, recent, age, document, DOCUMENTS, sequence * S + read, TAPS)
        y, slope = _silu_of_convolution(recent, filters, TAPS)
        factor, inverse_square = _scale(y, eps, DIM)
        grad = (grad - y * (tl.sum(grad * y, 1, keep_dims=True) * inverse_square)) * factor * slope
        in_run = tl.where(token < stop, grad, 0.0)
        new_pending, new_filters_grad = (grad * filters[0],), (filters_grad[0] + in_run * recent[0],)
        for back in tl.static_range(1, TAPS):
            new_pending += (tl.where(back <= age, pending[back - 1] + grad * filters[back], pending[back - 1]),)
            new_filters_grad += (filters_grad[back] + in_run * recent[back],)
        pending, filters_grad = new_pending, new_filters_grad
        finished, x_grad = token - (TAPS - 1), pending[TAPS - 1].to(X_GRAD.dtype.element_ty)
        grad_row = _row(PAST_GRAD, X_GRAD, sequence, finished, S, LEAD, 3 * N)
        tl.store(grad_row + x_columns, x_grad, inside & (finished >= start))
    for back in tl.static_range(TAPS):
        share = tl.program_id(0).to(tl.int64) * TAPS + (TAPS - 1 - back)
        tl.store(SHARES + share * 3 * N + x_columns, filters_grad[back], inside)


add_layer_kernels(convolve_heads, convolve_heads_backward)


def _tiling(x: Tensor, past: Tensor | None, weight: Tensor, head_dim: int) -> tuple[tuple[int, ...], dict[str, int]]:
    """The grid and the sizes. A thread has four channels, so one warp sums a head of 128 by itself."""
    (sequences, length, columns), width = x.shape, next_power_of_2(head_dim)
    heads, lead = cdiv(512, width), 0 if past is None else past.shape[1]
    length += lead
    grid = sequences * cdiv(length, RUN), cdiv(columns // 3 // head_dim, heads), 3
    sizes = {"S": length, "N": columns // 3, "DIM": head_dim, "TAPS": weight.shape[1], "HEADS": heads, "WIDTH": width}
    return grid, {**sizes, "LEAD": lead, "RUN": RUN, "num_warps": min(heads * width // 128, 8)}


class ConvolveHeads(torch.autograd.Function):
    """Takes `convolved_heads`' arguments after the back end, and then the epsilon of a length. It saves only those."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, documents: Tensor | None, head_dim: int, past: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        grid, sizes = _tiling(x, past, weight, head_dim)
        reads = {"X": x, "PAST": past, "WEIGHT": weight, "DOCUMENTS": documents}
        writes = {name: x.new_empty(*x.shape[:2], sizes["N"] // head_dim, head_dim) for name in "QKV"}
        launch("convolve_heads", grid, reads, writes, eps=eps, **sizes)
        ctx.save_for_backward(x, past, weight, documents)
        ctx.eps = eps
        return tuple(writes.values())

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, past, weight, documents = ctx.saved_tensors
        grid, sizes = _tiling(x, past, weight, q_grad.shape[3])
        x_grad, shares = x.new_empty(x.shape), weight.new_empty(grid[0], *weight.T.shape)
        past_grad = None if past is None else past.new_empty(past.shape)
        reads = {"X": x, "PAST": past, "WEIGHT": weight, "DOCUMENTS": documents}
        reads |= {"Q_GRAD": q_grad, "K_GRAD": k_grad, "V_GRAD": v_grad}
        writes = {"X_GRAD": x_grad, "PAST_GRAD": past_grad, "SHARES": shares}
        launch("convolve_heads_backward", grid, reads, writes, eps=ctx.eps, **sizes)
        return x_grad, shares.sum(0).T, None, None, past_grad, None
