"""The kernels that normalise, rotate and group attention's heads, and their backward pass.

A program takes ROWS heads of DIM channels, as PAIRS adjacent pairs. Those before the last ROPE channels do not turn.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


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
