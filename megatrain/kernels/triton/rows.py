"""The kernels that sum along or across whole rows: RMSNorm's backward, the experts' combine, and cross-entropy.

Every sum has a fixed order, so results repeat bit for bit.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["M"])
def norm_backward(
    GRAD, X, GAIN, RSTD, X_GRAD, GAIN_GRAD, M, N: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr
):
    """HEIGHT rows of X's gradient, and their part of the gain's in GAIN_GRAD [programs, N]."""
    program, columns = tl.program_id(0), tl.arange(0, WIDTH)
    inside = columns < N
    gain = tl.load(GAIN + columns, inside, 0.0)
    gain_grad = tl.zeros((WIDTH,), tl.float32)
    for row in tl.range(program * HEIGHT, tl.minimum(program * HEIGHT + HEIGHT, M), num_stages=2):
        first, rstd = tl.cast(row, tl.int64) * N, tl.load(RSTD + row)
        unit = tl.load(X + first + columns, inside, 0.0).to(tl.float32) * rstd
        grad = tl.load(GRAD + first + columns, inside, 0.0).to(tl.float32)
        gain_grad += grad * unit
        grad *= gain
        x_grad = (grad - unit * (tl.sum(grad * unit, 0) / N)) * rstd
        tl.store(X_GRAD + first + columns, x_grad.to(X_GRAD.dtype.element_ty), inside)
    tl.store(GAIN_GRAD + program.to(tl.int64) * N + columns, gain_grad, inside)


@triton.jit
def combine(Y, ROW_OF_SLOT, OUT, N: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    """Each token fetches and sums its own rows, so no two programs write to one place."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(ROW_OF_SLOT + token * TOP_K + choice)
        total += tl.load(Y + row * N + columns, (row >= 0) & (columns < N), 0.0).to(tl.float32)
    tl.store(OUT + token * N + columns, total.to(OUT.dtype.element_ty), columns < N)


@triton.jit
def softmax_stats(LOGITS, TARGETS, STATS, N: tl.constexpr, WIDTH: tl.constexpr):
    """An online softmax over one row: the running sum is rescaled whenever the running maximum grows."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(TARGETS + row).to(tl.int32)
    found = tl.load(LOGITS + row * N + target, target >= 0, float("-inf"))
    rival = tl.full((), float("-inf"), tl.float32)
    top, total = found, tl.zeros((WIDTH,), tl.float32)
    for start in tl.range(0, N, WIDTH, num_stages=3):
        columns = start + tl.arange(0, WIDTH)
        logits = tl.load(LOGITS + row * N + columns, columns < N, float("-inf"))
        rival = tl.maximum(rival, tl.max(tl.where(columns == target, float("-inf"), logits), 0))
        grown = tl.maximum(top, rival)
        total = total * tl.exp(top - grown) + tl.exp(logits - grown)
        top = grown
    tl.store(STATS + row * 3, found)
    tl.store(STATS + row * 3 + 1, rival)
    tl.store(STATS + row * 3 + 2, tl.sum(total, 0))


@triton.jit
def softmax_gradient(LOGITS, TARGETS, LSE, WEIGHTS, GRAD, N: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH columns of one token's weight * (softmax - one-hot)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    softmax = tl.exp(tl.load(LOGITS + row * N + columns, columns < N, float("-inf")) - tl.load(LSE + row))
    grad = tl.where(columns == tl.load(TARGETS + row), softmax - 1, softmax) * tl.load(WEIGHTS + row)
    tl.store(GRAD + row * N + columns, grad.to(GRAD.dtype.element_ty), columns < N)
