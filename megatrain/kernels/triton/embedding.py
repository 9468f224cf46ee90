"""The kernels of the token embedding. They convert as they go, so the tokens' rows never exist in FP32."""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def look_up(TABLE, IDS, OUT, V: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH columns of one token's row. An id outside the table gives NaN, so that the guard skips the step."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(IDS + token).to(tl.int64)
    values = tl.load(TABLE + row * N + columns, (row >= 0) & (row < V) & (columns < N), float("nan"))
    tl.store(OUT + token * N + columns, values.to(OUT.dtype.element_ty), columns < N)


@triton.jit(do_not_specialize=["M"])
def add_rows(
    ROWS, IDS, ORDER, PLACES, TABLE, M, V: tl.constexpr, N: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Adds ROWS [M, N] to TABLE. IDS is sorted, and ORDER has the row that each of its entries belongs to.

    The program at the start of a run of equal ids adds up the whole run, HEIGHT rows at a time, and is its one writer.
    There is a program for each entry; or, given PLACES [V], where each id would start in IDS, one for each id.
    """
    place, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if PLACES is not None:
        place = tl.load(PLACES + place)
        place = tl.where(tl.load(IDS + place, place < M, -1) == tl.program_id(0), place, M)
    row = tl.load(IDS + place, place < M, -1).to(tl.int64)
    if (row < 0) | (row >= V) | (tl.load(IDS + place - 1, place > 0, -1) == row):
        return
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    while tl.load(IDS + place, place < M, -1) == row:
        places = place + tl.arange(0, HEIGHT)[:, None]
        in_run = tl.load(IDS + places, places < M, -1) == row
        pointers = ROWS + tl.load(ORDER + places, in_run, 0) * N + columns[None, :]
        total += tl.load(pointers, in_run & (columns[None, :] < N), 0.0).to(tl.float32)
        place += HEIGHT
    out = TABLE + row * N + columns
    tl.store(out, tl.load(out, columns < N, 0.0) + tl.sum(total, 0), columns < N)
