"""The GEMMs whose scales Blackwell's tensor cores apply: MXFP8, and blockwise FP8 with scales that are powers of two.

The tensor cores take one E8M0 byte for each row and 32 terms, and keep one FP32 sum from the first term to the last.
`order_scales` first writes both operands' scales in the order that they want, so the quantising kernels need not know
it. `scaled_gemm` is then forward and dgrad, and `scaled_weight_gradient` is wgrad. All operands arrive by TMA.
Where the tensor cores take no scales, `decode_operand` turns MXFP8 into BF16 for the plain GEMMs.

An operand is codes [E, rows, length], summed along the length. Its scales may be stored in any order, so they come
with three strides: to the next expert's, to the next row's, and to the next along the sum.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Mapping

import triton
import triton.language as tl

from megatrain.kernels.triton.gemm import _place, _pointers, _store_gradient, steps_of
from megatrain.kernels.triton.tiles import _decode, _span

STEPS_ORDERED_AT_ONCE = tl.constexpr(8)
"""The steps of 128 terms whose scales one program of `order_scales` writes, for 128 rows."""
STORED_COLUMNS = tl.constexpr(64)
"""A tile's result leaves in strips of this width, which saves enough shared memory for one more stage."""
_E4M3 = tl.constexpr("e4m3")  # the interpreter takes no plain string


def descriptor_blocks(numbers: Mapping[str, float], has_result: bool) -> dict[str, list[int]]:
    """The shape of the block that TMA moves, for each tensor of the two GEMMs."""
    width = int(numbers["WIDTH"])
    codes = {"A": [128, 128], "B": [width, 128]}
    scales = {"A_SCALES": [1, 1, 1, 2, 256], "B_SCALES": [1, width // 128, 1, 2, 256]}
    return codes | scales | ({"OUT": [128, STORED_COLUMNS.value]} if has_result else {})


@triton.jit
def _order(SCALES, OUT, program, rows, length, expert_stride, row_stride, sum_stride, SHARED_ROWS: tl.constexpr):
    """Writes one program's part of OUT [E * rows/128, length/128, 128]: a word of four bytes for each row and step.

    Row r of a tile has word r % 32 * 4 + r // 32. Beyond the edges the bytes are 0, because 255 would spread NaN.
    """
    all_steps, tiles = tl.cdiv(length, 128), tl.cdiv(rows, 128)
    runs = tl.cdiv(all_steps, STEPS_ORDERED_AT_ONCE)
    tile = program // runs
    steps = (program % runs * STEPS_ORDERED_AT_ONCE + tl.arange(0, STEPS_ORDERED_AT_ONCE)[:, None]).to(tl.int64)
    words = tl.arange(0, 128)[None, :]
    row = tile % tiles * 128 + words % 4 * 32 + words // 4
    SCALES += (tile // tiles).to(tl.int64) * expert_stride + (row // SHARED_ROWS).to(tl.int64) * row_stride
    if _span(SCALES.dtype) == 128:  # a power of two is its exponent's byte, which serves the whole step
        scale = tl.load(SCALES + steps * sum_stride, (row < rows) & (steps < all_steps), 0.0)
        word = (scale.to(tl.uint32, bitcast=True) >> 23 & 255) * 0x01010101
    else:
        word = tl.zeros((STEPS_ORDERED_AT_ONCE, 128), tl.uint32)
        for quarter in tl.static_range(4):
            blocks = steps * 4 + quarter
            byte = tl.load(SCALES + blocks * sum_stride, (row < rows) & (blocks * 32 < length), 0)
            word |= byte.to(tl.uint32) << 8 * quarter
    OUT += (tile.to(tl.int64) * all_steps + steps) * 128 + words
    tl.store(OUT, word.to(tl.int32, bitcast=True), steps < all_steps)


@triton.jit(
    do_not_specialize=[
        "a_programs", "a_rows", "a_sum_stride", "b_rows", "b_expert_stride", "b_row_stride", "b_sum_stride", "length"
    ]
)  # fmt: skip
def order_scales(
    A_SCALES, B_SCALES, A_ORDERED, B_ORDERED, a_programs, a_rows, a_sum_stride,
    b_rows, b_expert_stride, b_row_stride, b_sum_stride, length, B_SHARED_ROWS: tl.constexpr,
):  # fmt: skip
    """The scales of a GEMM's two operands, in the tensor cores' order. Only B can be a weight."""
    program = tl.program_id(0)
    if program < a_programs:
        _order(A_SCALES, A_ORDERED, program, a_rows, length, 0, 1, a_sum_stride, 1)
    else:
        program -= a_programs
        _order(B_SCALES, B_ORDERED, program, b_rows, length, b_expert_stride, b_row_stride, b_sum_stride, B_SHARED_ROWS)


@triton.jit
def _scales(SCALES, tile, step, ROWS: tl.constexpr):
    """One step's bytes [ROWS, 4]. On sm_100 the compiler recognises this shuffle, and moves nothing for it."""
    ordered = SCALES.load([0, tile, step, 0, 0]).reshape(ROWS // 128, 1, 32, 4, 4)
    return ordered.trans(0, 3, 2, 1, 4).reshape(ROWS, 4)


@triton.jit
def _add_step(total, A, A_SCALES, B, B_SCALES, a_tile, b_row, b_tile, step):
    """Adds 128 terms to a tile. TMA gives zeros past the end of the sum."""
    a_scales, b_scales = _scales(A_SCALES, a_tile, step, 128), _scales(B_SCALES, b_tile, step, total.shape[1])
    a, b = A.load([a_tile * 128, step * 128]), B.load([b_row, step * 128])
    return tl.dot_scaled(a, a_scales, _E4M3, tl.trans(b), b_scales, _E4M3, total)


@triton.jit
def _halves(x):
    """The left and the right half of a tile."""
    return x.reshape(128, 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _store_strips(x, OUT, row, column):
    if x.shape[1] == STORED_COLUMNS:
        OUT.store([row, column], x.to(OUT.dtype))
    else:
        left, right = _halves(x)
        _store_strips(left, OUT, row, column)
        _store_strips(right, OUT, row, column + left.shape[1])


@triton.jit(do_not_specialize=["M"])
def scaled_gemm(
    A, A_SCALES, B, B_SCALES, EXPERT_OF_TILE, END, OUT, M, N: tl.constexpr, K: tl.constexpr,
    WIDTH: tl.constexpr, SPECIALIZED: tl.constexpr,
):  # fmt: skip
    """OUT [M, N] = A [M, K] @ B[expert].T for B [E * N, K], in tiles of 128 x WIDTH. Programs stay resident.

    If SPECIALIZED, loads, products and stores each have warps of their own, and the loads run on into the next tile.
    What a partial tile reads of the next expert lands beyond the result's edge.
    """
    rows = M if END is None else tl.load(END).to(tl.int32)
    down = (rows + 127) // 128
    across: tl.constexpr = (N + WIDTH - 1) // WIDTH
    for tile in tl.range(
        tl.program_id(0),
        down * across,
        tl.num_programs(0),
        warp_specialize=SPECIALIZED == 1,
        flatten=SPECIALIZED == 1,
        disallow_acc_multi_buffer=WIDTH == 256,  # two such sums would leave no tensor memory for the scales
    ):
        m, n = _place(tile, down, across)
        expert = 0 if EXPERT_OF_TILE is None else tl.load(EXPERT_OF_TILE + m).to(tl.int32)
        b_row, b_tile = expert * N + n * WIDTH, expert * ((N + 127) // 128) + n * (WIDTH // 128)
        total = tl.zeros((128, WIDTH), tl.float32)
        for step in range((K + 127) // 128):
            total = _add_step(total, A, A_SCALES, B, B_SCALES, m, b_row, b_tile, step)
        _store_strips(total, OUT, m * 128, n * WIDTH)


@triton.jit
def scaled_weight_gradient(
    A, A_SCALES, B, B_SCALES, STARTS, OUT, tokens, M: tl.constexpr, N: tl.constexpr,
    ACCUMULATE: tl.constexpr, WIDTH: tl.constexpr, SPECIALIZED: tl.constexpr,
):  # fmt: skip
    """FP32 OUT[expert] [M, N] = A @ B.T over the expert's tokens, for A [M, tokens] and B [N, tokens].

    A program makes one tile of 128 x WIDTH. Without STARTS, the grid's second axis cuts the tokens into equal parts.
    """
    expert = tl.program_id(1)
    m, n = _place(tl.program_id(0), (M + 127) // 128, (N + WIDTH - 1) // WIDTH)
    n *= WIDTH // 128
    start, stop = steps_of(expert, tl.num_programs(1), STARTS, tokens, 128)
    total = tl.zeros((128, WIDTH), tl.float32)
    for step in tl.range(start, stop, warp_specialize=SPECIALIZED == 1):
        total = _add_step(total, A, A_SCALES, B, B_SCALES, m, n * 128, n, step)
    OUT += expert.to(tl.int64) * M * N
    if WIDTH == 128:
        _store_gradient(total, OUT, m, n, M, N, ACCUMULATE)
    else:
        left, right = _halves(total)
        _store_gradient(left, OUT, m, n, M, N, ACCUMULATE)
        _store_gradient(right, OUT, m, n + 1, M, N, ACCUMULATE)


@triton.jit(do_not_specialize=["expert_stride", "row_stride", "sum_stride"])
def decode_operand(CODES, SCALES, OUT, rows, length, expert_stride, row_stride, sum_stride, TRANSPOSE: tl.constexpr):
    """The values of MXFP8 CODES [E, rows, length], as OUT of that shape, or if TRANSPOSE as [E, length, rows]."""
    across, expert = tl.cdiv(length, 128), tl.program_id(1).to(tl.int64)
    row, column = tl.program_id(0) // across * 128, tl.program_id(0) % across * 128
    down, blocks = row + tl.arange(0, 128)[:, None], column // 32 + tl.arange(0, 4)[None, :]
    SCALES += expert * expert_stride + down.to(tl.int64) * row_stride + blocks.to(tl.int64) * sum_stride
    scales = tl.load(SCALES, (down < rows) & (blocks * 32 < length), 0)
    first = expert * rows * length
    pointers, inside = _pointers(CODES + first, row, column, rows, length, 128, 128)
    values = _decode(tl.load(pointers, inside, 0.0), scales).to(OUT.dtype.element_ty)
    if TRANSPOSE:
        pointers, inside = _pointers(OUT + first, column, row, length, rows, 128, 128)
        tl.store(pointers, tl.trans(values), inside)
    else:
        pointers, inside = _pointers(OUT + first, row, column, rows, length, 128, 128)
        tl.store(pointers, values, inside)
