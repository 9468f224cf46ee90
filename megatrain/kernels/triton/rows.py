"""The kernels that sum along or across whole rows: RMSNorm's backward, the residual sum, and the experts' sums.

Every sum has a fixed order, so results repeat bit for bit.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _add_rounded(total, MORE, first, columns, inside):
    """total plus a row of MORE, rounded as MORE is."""
    if MORE is not None:
        total += tl.load(MORE + first + columns, inside, 0.0).to(tl.float32)
        total = total.to(MORE.dtype.element_ty).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["M"])
def norm_backward(
    GRAD, SECOND_GRAD, THIRD_GRAD, X, GAIN, RSTD, RESIDUAL_GRAD, X_GRAD, GAIN_GRAD, M, GRAD_PITCH,
    N: tl.constexpr, X_PITCH: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """HEIGHT rows of X's gradient, and their part of the gain's in GAIN_GRAD [programs, N]."""
    program, columns = tl.program_id(0), tl.arange(0, WIDTH)
    inside = columns < N
    gain = tl.load(GAIN + columns, inside, 0.0)
    gain_grad = tl.zeros((WIDTH,), tl.float32)
    for row in tl.range(program * HEIGHT, tl.minimum(program * HEIGHT + HEIGHT, M), num_stages=1 + PREFETCH):
        first, rstd = tl.cast(row, tl.int64) * N, tl.load(RSTD + row)
        unit = tl.load(X + tl.cast(row, tl.int64) * X_PITCH + columns, inside, 0.0).to(tl.float32) * rstd
        grad = tl.load(GRAD + tl.cast(row, tl.int64) * GRAD_PITCH + columns, inside, 0.0).to(tl.float32)
        grad = _add_rounded(grad, SECOND_GRAD, first, columns, inside)
        grad = _add_rounded(grad, THIRD_GRAD, first, columns, inside)
        gain_grad += grad * unit
        grad *= gain
        x_grad = (grad - unit * (tl.sum(grad * unit, 0) / N)) * rstd
        if RESIDUAL_GRAD is not None:
            x_grad = x_grad.to(X_GRAD.dtype.element_ty).to(tl.float32)
            x_grad += tl.load(RESIDUAL_GRAD + first + columns, inside, 0.0).to(tl.float32)
        tl.store(X_GRAD + first + columns, x_grad.to(X_GRAD.dtype.element_ty), inside)
    tl.store(GAIN_GRAD + program.to(tl.int64) * N + columns, gain_grad, inside)


@triton.jit(do_not_specialize=["M"])
def add_residual(X, FIRST, SECOND, OUT, SUMS, M, N: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH elements of X + (FIRST + SECOND), and their sum."""
    program = tl.program_id(0)
    places = program.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    inside = places < tl.cast(M, tl.int64) * N
    update = tl.load(FIRST + places, inside, 0.0).to(tl.float32) + tl.load(SECOND + places, inside, 0.0).to(tl.float32)
    update = update.to(OUT.dtype.element_ty).to(tl.float32)
    total = (tl.load(X + places, inside, 0.0).to(tl.float32) + update).to(OUT.dtype.element_ty)
    tl.store(OUT + places, total, inside)
    tl.store(SUMS + program, tl.sum(total.to(tl.float32), 0))


@triton.jit
def combine(Y, ROW_OF_SLOT, OUT, N: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    """Each token fetches and sums its own rows, so no two programs write to one place."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(ROW_OF_SLOT + token * TOP_K + choice)
        total += tl.load(Y + row * N + columns, (row >= 0) & (columns < N), 0.0).to(tl.float32)
    tl.store(OUT + token * N + columns, total.to(OUT.dtype.element_ty), columns < N)


@triton.jit(do_not_specialize=["slot_count"])
def sum_by_slot(BY_TILE, ROW_OF_SLOT, OUT, slot_count, TILES: tl.constexpr, WIDTH: tl.constexpr):
    """Adds up BY_TILE [TILES, slots], in which nothing was written for a slot that has no row. Its sum is 0."""
    slots = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    has_row = tl.load(ROW_OF_SLOT + slots, slots < slot_count, -1) >= 0
    total, pointers = tl.zeros((WIDTH,), tl.float32), BY_TILE + slots
    for _ in tl.static_range(TILES):
        total += tl.load(pointers, has_row, 0.0)
        pointers += slot_count
    tl.store(OUT + slots, total, slots < slot_count)
