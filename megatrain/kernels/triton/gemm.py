"""The grouped GEMMs, in blockwise FP8 or in plain BF16 or FP32. A dense GEMM is the case of one group.

`gemm` is forward and dgrad, `weight_gradient` is wgrad, and `packed_gemm` is forward on MXFP4 weights.

Operands arrive by TMA, or through pointers on older GPUs and for odd shapes. A program makes a 128 x 128 tile of the
result, or if WIDE two of them: the pair shares one operand's loads, which takes a quarter off the traffic from L2.
In FP8, each step of 128 along the sum starts a new tensor-core sum, which is scaled and added into FP32.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _place(tile, down, across):
    """A tile's (row, column). Tiles go down bands of 8, so that the programs that run together share operands in L2."""
    band, within = tile // (8 * across), tile % (8 * across)
    height = tl.minimum(down - band * 8, 8)
    return band * 8 + within % height, within // height


@triton.jit
def _pointers(X, row, column, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers and mask of a block of the matrix X [rows, columns]."""
    down, across = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (row + down < rows) & (column + across < columns)
    return X + (tl.cast(row, tl.int64) * columns + column) + (down * columns + across), inside


@triton.jit
def _fetch(X, row, column, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr):
    """A block of the matrix X [rows, columns], with zeros beyond its edge."""
    if TMA:
        return X.load([row, column])
    else:
        pointers, inside = _pointers(X, row, column, rows, columns, HEIGHT, WIDTH)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def _weight_scale(B_SCALES, expert, n, k, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    """The scale of the weight's block at step k of column n. A column beyond the edge gets the last one's."""
    down: tl.constexpr = (N + 127) // 128
    across: tl.constexpr = (K + 127) // 128
    block = tl.minimum(n, down - 1)
    return tl.load(B_SCALES + expert * (down * across) + (k * down + block if TRANSPOSED else block * across + k))


@triton.jit
def _step(
    total, a, a_scale, B, B_SCALES, expert, n, k,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Adds step k of the sum to the tile in column n.

    What a partial block reads of the next expert meets zeros in `a`, or lands beyond the result's edge.
    """
    STEP: tl.constexpr = a.shape[1]
    if TRANSPOSED and B_SCALES is None:
        b = _fetch(B, expert * K + k * STEP, n * 128, E * K, N, STEP, 128, TMA)
    else:
        b = tl.trans(_fetch(B, expert * N + n * 128, k * STEP, E * N, K, 128, STEP, TMA))
    if B_SCALES is None:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        scale = _weight_scale(B_SCALES, expert, n, k, N, K, TRANSPOSED)
        return total + tl.dot(a, b) * (a_scale * scale)[:, None]


@triton.jit
def _store_result(total, OUT, m, n, M, N: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        OUT.store([m * 128, n * 128], total.to(OUT.dtype))
    else:
        pointers, inside = _pointers(OUT, m * 128, n * 128, M, N, 128, 128)
        tl.store(pointers, total.to(OUT.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["M"])
def gemm(
    A, A_SCALES, B, B_SCALES, EXPERT_OF_TILE, END, OUT, M, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TRANSPOSED: tl.constexpr, STEP: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """OUT [M, N] = A [M, K] @ B[expert].T for B [E * N, K]. Each program stays resident and takes tile after tile.

    TRANSPOSED is dgrad: B's scales, or B itself if it has none, are then stored as [E * K, N].
    """
    rows = M if END is None else tl.load(END).to(tl.int32)
    down = (rows + 127) // 128
    across: tl.constexpr = (N + 255) // 256 if WIDE else (N + 127) // 128
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0)):
        m, n = _place(tile, down, across)
        n *= 2 if WIDE else 1
        expert = 0 if EXPERT_OF_TILE is None else tl.load(EXPERT_OF_TILE + m).to(tl.int32)
        left, right = tl.zeros((128, 128), tl.float32), tl.zeros((128, 128), tl.float32)
        scale_rows = tl.minimum(m * 128 + tl.arange(0, 128), M - 1)
        for k in tl.range((K + STEP - 1) // STEP, num_stages=STAGES):
            a = _fetch(A, m * 128, k * STEP, M, K, 128, STEP, TMA)
            a_scale = 1.0 if A_SCALES is None else tl.load(A_SCALES + tl.cast(k, tl.int64) * M + scale_rows)
            left = _step(left, a, a_scale, B, B_SCALES, expert, n, k, E, N, K, TRANSPOSED, TMA)
            if WIDE:
                right = _step(right, a, a_scale, B, B_SCALES, expert, n + 1, k, E, N, K, TRANSPOSED, TMA)
        _store_result(left, OUT, m, n, M, N, TMA)
        if WIDE:
            _store_result(right, OUT, m, n + 1, M, N, TMA)


@triton.jit
def _column_scales(SCALES, k, tile, N: tl.constexpr):
    columns = tile * 128 + tl.arange(0, 128)
    pointers = SCALES + tl.cast(k, tl.int64) * N + columns
    return tl.load(pointers) if N % 256 == 0 else tl.load(pointers, columns < N, 0.0)  # masks take registers


@triton.jit
def _gradient_step(total, A, A_SCALES, b, b_scale, m, k, tokens, M: tl.constexpr, TMA: tl.constexpr):
    """Adds step k of the sum over tokens to the tile in row m."""
    STEP: tl.constexpr = b.shape[0]
    if A_SCALES is None:
        return tl.dot(
            tl.trans(_fetch(A, k * STEP, m * 128, tokens, M, STEP, 128, TMA)), b, total, input_precision="ieee"
        )
    else:
        scale = _column_scales(A_SCALES, k, m, M)
        a = _fetch(A, m * 128, k * 128, M, tokens, 128, 128, TMA)
        return total + tl.dot(a, tl.trans(b)) * scale[:, None] * b_scale[None, :]


@triton.jit
def _store_gradient(total, OUT, m, n, M: tl.constexpr, N: tl.constexpr, ACCUMULATE: tl.constexpr):
    pointers, inside = _pointers(OUT, m * 128, n * 128, M, N, 128, 128)
    if ACCUMULATE:  # each element has one writer, so this is deterministic; L2 adds, and the program need not wait
        tl.atomic_add(pointers, total, inside, sem="relaxed")
    else:
        tl.store(pointers, total, inside)


@triton.jit
def steps_of(group, groups, STARTS, tokens, STEP: tl.constexpr):
    """The first step of an expert's sum over tokens, and the step after its last; or those of one of equal parts."""
    if STARTS is None:
        steps = tokens // STEP
        return group * steps // groups, (group + 1) * steps // groups
    else:
        return tl.load(STARTS + group).to(tl.int32) // STEP, tl.load(STARTS + group + 1).to(tl.int32) // STEP


@triton.jit
def sum_over_tokens(
    upper, lower, A, A_SCALES, B, B_SCALES, start, stop, tokens, m, n, M: tl.constexpr, N: tl.constexpr,
    STEP: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Adds the steps from `start` to `stop` to wgrad's tile (m, n), and if WIDE to the one below it."""
    for k in tl.range(start, stop, num_stages=STAGES):
        if B_SCALES is None:
            b, b_scale = _fetch(B, k * STEP, n * 128, tokens, N, STEP, 128, TMA), 1.0
        else:
            b = _fetch(B, n * 128, k * 128, N, tokens, 128, 128, TMA)
            b_scale = _column_scales(B_SCALES, k, n, N)
        upper = _gradient_step(upper, A, A_SCALES, b, b_scale, m, k, tokens, M, TMA)
        if WIDE:
            lower = _gradient_step(lower, A, A_SCALES, b, b_scale, m + 1, k, tokens, M, TMA)
    return upper, lower


@triton.jit
def weight_gradient(
    A, A_SCALES, B, B_SCALES, STARTS, OUT, tokens, M: tl.constexpr, N: tl.constexpr,
    ACCUMULATE: tl.constexpr, STEP: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """FP32 OUT[expert] [M, N] = A @ B.T over the expert's tokens, for column tiles A [M, tokens] and B [N, tokens].

    Without scales the operands are stored as [tokens, M] and [tokens, N]. WIDE tiles lie one above the other here,
    because they then share the column scales, which take 32 registers. Without STARTS, the grid's second axis cuts the
    tokens into equal parts, and each part has a matrix of its own in OUT, as if it were an expert.
    """
    expert = tl.program_id(1)
    m, n = _place(tl.program_id(0), (M + 255) // 256 if WIDE else (M + 127) // 128, (N + 127) // 128)
    m *= 2 if WIDE else 1
    start, stop = steps_of(expert, tl.num_programs(1), STARTS, tokens, STEP)
    upper, lower = tl.zeros((128, 128), tl.float32), tl.zeros((128, 128), tl.float32)
    upper, lower = sum_over_tokens(
        upper, lower, A, A_SCALES, B, B_SCALES, start, stop, tokens, m, n, M, N, STEP, WIDE, STAGES, TMA
    )
    OUT += expert.to(tl.int64) * M * N
    _store_gradient(upper, OUT, m, n, M, N, ACCUMULATE)
    if WIDE:
        _store_gradient(lower, OUT, m + 1, n, M, N, ACCUMULATE)


@triton.jit(do_not_specialize=["parts"])
def sum_parts(BY_PART, OUT, parts, size, ACCUMULATE: tl.constexpr, WIDTH: tl.constexpr):
    """Writes or adds to OUT [size] the sum of BY_PART [parts, size], taken from the first part to the last."""
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    inside = places < size
    total = tl.zeros((WIDTH,), tl.float32)
    for part in tl.range(parts, num_stages=4):
        total += tl.load(BY_PART + tl.cast(part, tl.int64) * size + places, inside, 0.0)
    if ACCUMULATE:
        total += tl.load(OUT + places, inside, 0.0)
    tl.store(OUT + places, total, inside)


@triton.jit(do_not_specialize=["M"])
def packed_gemm(
    A, A_SCALES, B, B_SCALES, EXPERT_OF_TILE, END, OUT, M, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """`gemm` for MXFP4 weights B [E * N, K/2], B_SCALES [E * N, K/32], unpacked in registers. BF16 is exact."""
    dtype: tl.constexpr = OUT.dtype.element_ty
    row, column = tl.program_id(0) * 128, tl.program_id(1) * WIDTH
    first = column
    if END is not None:
        if row >= tl.load(END):
            return
        first += tl.load(EXPERT_OF_TILE + tl.program_id(0)).to(tl.int32) * N
    total, rows = tl.zeros((128, WIDTH), tl.float32), row + tl.arange(0, 128)[:, None]
    for k in range((K + 127) // 128):
        pairs = _fetch(B, first, k * 64, E * N, (K + 1) // 2, WIDTH, 64, False).to(tl.int32)
        codes = tl.join(pairs & 15, (pairs >> 4) & 15).reshape(WIDTH, 4, 32)
        # Moved into an FP16, an E2M1 code reads as its value / 2^14.
        b = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384
        exponent = _fetch(B_SCALES, first, k * 4, E * N, (K + 31) // 32, WIDTH, 4, False).to(tl.int32)
        b = (b * (exponent << 23).to(tl.float32, bitcast=True)[:, :, None]).reshape(WIDTH, 128).to(dtype)
        a = _fetch(A, row, k * 128, M, K, 128, 128, False).to(dtype)
        part = tl.dot(a, tl.trans(b), input_precision="ieee")
        total += part if A_SCALES is None else part * tl.load(A_SCALES + tl.cast(k, tl.int64) * M + rows, rows < M, 0.0)
    pointers, inside = _pointers(OUT, row, column, M, N, 128, WIDTH)
    tl.store(pointers, total.to(dtype), inside)
