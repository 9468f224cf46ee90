"""The kernels that end in quantisation: casts, the permutation of tokens, RMSNorm and SwiGLU.

Each reads its input once, and writes every tiling that is wanted.

A pointer that is None switches its part off. Tensors are contiguous. Row tiles are codes [M, N] with scales
[N/128, M]; column tiles are codes [N, M rounded up] with scales [M/128, N]. So a GEMM finds its codes contiguous
along the sum, and the scales of one step side by side. Without scales, plain values are written.

The type of a pointer to scales says the format. FP32 scales have a tile of 128 values each, as above. Bytes are MXFP8's
E8M0, with four times as many scales, each for 32 values. Only the helpers here know the difference.

Counts of rows vary from pass to pass, so no kernel is specialised on them: each new kind would be a compilation.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from megatrain.kernels.triton.activations import marked_for_saving, of_gate, of_up
from megatrain.quant import formats, mxfp4, mxfp8

POWER_OF_TWO, THROUGH_FP16 = tl.constexpr(1), tl.constexpr(2)
"""The flags of a kernel's ROUNDING: scales are powers of two; this GPU makes FP8 by way of FP16."""

_ROUND_UP = tl.constexpr(formats.ROUND_UP["e4m3"])
_EXPONENT = tl.constexpr(formats.EXPONENT_BITS)
_SMALLEST_AMAX = tl.constexpr(0x04E00000)  # the bits of 448 * 2^-126
_INFINITE, _NAN = tl.constexpr(mxfp8.INFINITE), tl.constexpr(mxfp8.NAN)
_SMALLEST_E8M0 = tl.constexpr(1 << 22)  # the bits of 2^-127, which is subnormal
_FP4_ROUND_UP = tl.constexpr(formats.ROUND_UP["e2m1"])
_FP4_SMALLEST_AMAX = tl.constexpr(0x01C00000)  # 6 * 2^-126
_HEADROOM, _SPAN = tl.constexpr(mxfp4.HEADROOM << 23), tl.constexpr(mxfp4.SPAN << 23)


@triton.constexpr_function
def _span(pointer_type):
    """How many values share one of the scales that such a pointer leads to."""
    return 32 if pointer_type.element_ty.is_uint8() else 128


@triton.jit
def _abs_bits(x):
    """|x| as an integer. It orders like the float, but its maximum keeps a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _encode(x, amax_bits, ROUNDING: tl.constexpr):
    """The E4M3 codes of x and their scale, from the bits of its tile's amax. As `quant.formats.scale_for`."""
    bits = tl.maximum(amax_bits, _SMALLEST_AMAX)
    if POWER_OF_TWO & ROUNDING:
        bits = (bits + _ROUND_UP) & _EXPONENT
        scale = bits.to(tl.float32, bitcast=True)
        x = x * (0x7F000000 - bits).to(tl.float32, bitcast=True)
    else:
        scale = tl.div_rn(bits.to(tl.float32, bitcast=True), 448.0)
        x = tl.div_rn(x, scale)
    return _to_e4m3(x, ROUNDING), tl.where(amax_bits < _EXPONENT, scale, float("nan"))


@triton.jit
def _encode_microscaled(x, AXIS: tl.constexpr, ROUNDING: tl.constexpr):
    """The E4M3 codes of x, and a byte for each block along AXIS. As `quant.mxfp8`."""
    amax_bits = tl.max(_abs_bits(x), AXIS, keep_dims=True)
    scale = tl.maximum((amax_bits + _ROUND_UP) >> 23, 0)
    scale = tl.where(amax_bits < _EXPONENT, scale, tl.where(amax_bits == _EXPONENT, _INFINITE, _NAN))
    multiplier = tl.maximum((254 - scale) << 23, _SMALLEST_E8M0).to(tl.float32, bitcast=True)
    multiplier = tl.where(scale == 0, 1.0, tl.where(scale == _NAN, float("nan"), multiplier))
    return _to_e4m3(x * multiplier, ROUNDING), scale.to(tl.uint8)


@triton.jit
def _to_e4m3(x, ROUNDING: tl.constexpr):
    if THROUGH_FP16 & ROUNDING:
        # Triton truncates to FP16 and then rounds, so a value just above a tie would round as the tie does. Setting
        # FP16's last bit whenever a lower one is set (a sticky bit) keeps it above.
        bits = x.to(tl.int32, bitcast=True)
        x = (bits | ((bits & 0x1FFF) != 0).to(tl.int32) << 13).to(tl.float32, bitcast=True)
    return x.to(tl.float8e4nv)


@triton.jit
def _encode_rows(x, SCALES, ROUNDING: tl.constexpr):
    """The codes of x [height, 128] in row tiles, and their scales [height, 128 / span]."""
    if _span(SCALES.dtype) == 128:
        return _encode(x, tl.max(_abs_bits(x), 1, keep_dims=True), ROUNDING)
    else:
        codes, scale = _encode_microscaled(x.reshape(x.shape[0], 4, 32), 2, ROUNDING)
        return codes.reshape(x.shape[0], 128), scale.reshape(x.shape[0], 4)


@triton.jit
def _encode_columns(x, SCALES, ROUNDING: tl.constexpr):
    """The codes of x [height, 128] in column tiles, and their scales [height / span, 128]."""
    if _span(SCALES.dtype) == 128:
        tl.static_assert(x.shape[0] == 128)
        return _encode(x, tl.max(_abs_bits(x), 0, keep_dims=True), ROUNDING)
    else:
        codes, scale = _encode_microscaled(x.reshape(x.shape[0] // 32, 32, 128), 1, ROUNDING)
        return codes.reshape(x.shape[0], 128), scale.reshape(x.shape[0] // 32, 128)


@triton.jit
def _decode(codes, scales):
    """The FP32 values of row tiles [height, 128] with scales [height, 128 / span]."""
    if scales.dtype == tl.uint8:
        factor = tl.where(scales == _NAN, float("nan"), (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True))
        blocks = codes.to(tl.float32).reshape(codes.shape[0], 4, 32)
        return (blocks * factor[:, :, None]).reshape(codes.shape[0], 128)  # byte 0 has only zeros to scale
    else:
        return codes.to(tl.float32) * scales


@triton.jit
def _block(X, row, column, M, N: tl.constexpr, HEIGHT: tl.constexpr, PITCH=None):
    """Pointers and mask of HEIGHT x 128 elements. Only the block's corner needs 64 bits.

    PITCH is the distance between rows, if X is some columns of a wider matrix.
    """
    pitch = N if PITCH is None else PITCH
    down, across = tl.arange(0, HEIGHT)[:, None], tl.arange(0, 128)[None, :]
    inside = row + down < M
    if N % 128 != 0:
        inside = inside & (column + across < N)
    return X + (tl.cast(row, tl.int64) * pitch + column) + (down * pitch + across), inside


@triton.jit
def _scales_of_rows(SCALES, rows, present, column, M, N: tl.constexpr):
    """Pointers and mask of the scales for 128 columns of any `rows` [height, 1], in row tiles [M, N]."""
    if _span(SCALES.dtype) == 128:
        return SCALES + tl.cast(column // 128, tl.int64) * M + rows, present
    else:
        blocks = column // 32 + tl.arange(0, 4)[None, :]
        return SCALES + blocks.to(tl.int64) * M + rows, present & (blocks * 32 < N)


@triton.jit
def _row_scales(SCALES, row, column, M, N: tl.constexpr, HEIGHT: tl.constexpr):
    """The same for HEIGHT rows in order."""
    rows = row + tl.arange(0, HEIGHT)[:, None]
    return _scales_of_rows(SCALES, rows, rows < M, column, M, N)


@triton.jit
def _load(X, SCALES, row, column, M, N: tl.constexpr, HEIGHT: tl.constexpr, PITCH=None):
    """A block's FP32 values, decoded if X has row scales."""
    pointers, inside = _block(X, row, column, M, N, HEIGHT, PITCH)
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    if SCALES is not None:
        scales, present = _row_scales(SCALES, row, column, M, N, HEIGHT)
        x = _decode(x, tl.load(scales, present, 0))
    return x


@triton.jit
def _store_rows(x, OUT, SCALES, row, column, M, N: tl.constexpr, ROUNDING: tl.constexpr):
    if OUT is not None:
        if SCALES is not None:
            x, scale = _encode_rows(x, SCALES, ROUNDING)
            scales, present = _row_scales(SCALES, row, column, M, N, x.shape[0])
            tl.store(scales, scale, present)
        pointers, inside = _block(OUT, row, column, M, N, x.shape[0])
        tl.store(pointers, x.to(OUT.dtype.element_ty), inside)


@triton.jit
def _store_columns(x, OUT, SCALES, row, column, M, N: tl.constexpr, ROUNDING: tl.constexpr):
    if OUT is not None:
        codes, scale = _encode_columns(x, SCALES, ROUNDING)
        down, across = tl.arange(0, x.shape[0])[:, None], tl.arange(0, 128)[None, :]
        height, inside = (M + 127) // 128 * 128, column + across < N
        scales = SCALES + tl.cast(row // _span(SCALES.dtype), tl.int64) * N + column
        tl.store(scales + (tl.arange(0, scale.shape[0])[:, None] * N + across), scale, inside)
        tl.store(OUT + (tl.cast(column, tl.int64) * height + row) + (across * height + down), codes, inside)


@triton.jit
def _corner(block, N: tl.constexpr, HEIGHT: tl.constexpr):
    """The first row and column of a block of HEIGHT x 128. Blocks are numbered row by row."""
    across: tl.constexpr = (N + 127) // 128
    return block // across * HEIGHT, block % across * 128


@triton.jit
def _is_spare(row, END):
    """Whether this row is past the last expert's, where nothing needs to be written."""
    if END is None:
        return False
    else:
        return row >= tl.load(END)


@triton.jit(do_not_specialize=["M"])
def cast(
    X, X_SCALES, GAIN, RSTD, ROWS, ROW_SCALES, COLUMNS, COLUMN_SCALES, M, X_PITCH,
    N: tl.constexpr, ROUNDING: tl.constexpr,
):  # fmt: skip
    """Row and column tiles of X [M, N], which is first decoded if it has scales, or normalised if GAIN is given."""
    row, column = _corner(tl.program_id(0), N, 128)
    x = _load(X, X_SCALES, row, column, M, N, 128, X_PITCH)
    if GAIN is not None:
        rows, columns = row + tl.arange(0, 128)[:, None], column + tl.arange(0, 128)[None, :]
        x = x * tl.load(RSTD + rows, rows < M, 0.0) * tl.load(GAIN + columns, columns < N, 0.0)
        x = x.to(X.dtype.element_ty).to(tl.float32)
    _store_rows(x, ROWS, ROW_SCALES, row, column, M, N, ROUNDING)
    _store_columns(x, COLUMNS, COLUMN_SCALES, row, column, M, N, ROUNDING)


@triton.jit(do_not_specialize=["M", "X_SCALES_PITCH"])
def gather(
    X, X_SCALES, SLOTS, END, ROWS, ROW_SCALES, COLUMNS, COLUMN_SCALES, M, X_SCALES_PITCH,
    X_SCALES_STEP: tl.constexpr, X_PITCH: tl.constexpr, N: tl.constexpr, TOP_K: tl.constexpr, ROUNDING: tl.constexpr,
):  # fmt: skip
    """Sorts the row tiles X [T, N] by expert. Row tiles move as they are; column tiles are made from their values.

    X and its scales are read by stride, so they may lie side by side in a message from other ranks.
    """
    row, column = _corner(tl.program_id(0), N, 128)
    if _is_spare(row, END):
        return
    slots, columns = tl.load(SLOTS + row + tl.arange(0, 128)[:, None]), column + tl.arange(0, 128)[None, :]
    tokens = (tl.maximum(slots, 0).to(tl.int32) // TOP_K).to(tl.int64)
    x = tl.load(X + tokens * X_PITCH + columns, (slots >= 0) & (columns < N), 0.0)
    _store_rows(x, ROWS, None, row, column, M, N, ROUNDING)
    scales, present = _scales_of_rows(X_SCALES, tokens * X_SCALES_STEP, slots >= 0, column, X_SCALES_PITCH, N)
    scale = tl.load(scales, present, 1)
    if ROW_SCALES is not None:
        scales, present = _row_scales(ROW_SCALES, row, column, M, N, 128)
        tl.store(scales, scale, present)
    _store_columns(_decode(x, scale), COLUMNS, COLUMN_SCALES, row, column, M, N, ROUNDING)


@triton.jit(do_not_specialize=["M", "T", "X_SCALES_PITCH"])
def scatter(
    X, X_SCALES, ROW_OF_SLOT, STARTS, COUNTS, ROWS, ROW_SCALES, M, T, X_SCALES_PITCH,
    X_SCALES_STEP: tl.constexpr, X_PITCH: tl.constexpr, N: tl.constexpr, TOP_K: tl.constexpr
):  # fmt: skip
    """`gather` when only row tiles are wanted: reads each token once. The last programs zero each expert's padding."""
    row, column = _corner(tl.program_id(0), N, 128)
    down, columns = tl.arange(0, 128)[:, None], column + tl.arange(0, 128)[None, :]
    tokens = (row + down).to(tl.int64)
    x, scale = tl.load(X + tokens * X_PITCH + columns, (row + down < T) & (columns < N), 0.0), 1.0
    if X_SCALES is not None:
        sources, readable = _scales_of_rows(X_SCALES, tokens * X_SCALES_STEP, row + down < T, column, X_SCALES_PITCH, N)
        scale = tl.load(sources, readable, 1)
    expert = row // 128 - (T + 127) // 128
    for choice in range(TOP_K if expert < 0 else 1):
        if expert < 0:
            to = tl.load(ROW_OF_SLOT + (row + down) * TOP_K + choice, row + down < T, -1)
        else:
            to = tl.load(STARTS + expert) + tl.load(COUNTS + expert) + down
            to = tl.where(to < tl.load(STARTS + expert + 1), to, -1)
        tl.store(ROWS + to * N + columns, x, (to >= 0) & (columns < N))
        if X_SCALES is not None:
            scales, present = _scales_of_rows(ROW_SCALES, to, to >= 0, column, M, N)
            tl.store(scales, scale, present)


@triton.jit
def _encode_through_fp4(w):
    """Rounds a block to MXFP4, and gives those values as E4M3 codes and a scale. Scales are handled as their bits."""
    w = w.reshape(128, 4, 32)
    amax = tl.max(_abs_bits(w), 2, keep_dims=True)
    top = tl.max(tl.max(tl.max(amax, 2), 1), 0)
    largest = (tl.maximum(top, _FP4_SMALLEST_AMAX) + _FP4_ROUND_UP) & _EXPONENT
    own = tl.maximum((tl.maximum(amax, _FP4_SMALLEST_AMAX) + _FP4_ROUND_UP) & _EXPONENT, largest - _SPAN)
    shared = tl.maximum(largest - _HEADROOM, 1 << 23)
    w *= (0x7F000000 - own).to(tl.float32, bitcast=True)
    # A sum with 1.5 * 2^22 times the value's power of two (at least 1) keeps one bit of its mantissa.
    large = (tl.maximum(_abs_bits(w) & _EXPONENT, 0x3F800000) + (45 << 22)).to(tl.float32, bitcast=True)
    codes = (w + large - large) * (0x3F800000 + (own - shared)).to(tl.float32, bitcast=True)
    scale = tl.where(top < _EXPONENT, shared.to(tl.float32, bitcast=True), float("nan"))
    return codes.reshape(128, 128).to(tl.float8e4nv), scale


@triton.jit
def _store_experts_scales(scales, OUT, row, column, M: tl.constexpr, N: tl.constexpr):
    """Writes a block of `scales` into this program's expert of OUT [E, M, N]."""
    rows, columns = row + tl.arange(0, scales.shape[0])[:, None], column + tl.arange(0, scales.shape[1])[None, :]
    tl.store(OUT + tl.program_id(1).to(tl.int64) * M * N + (rows * N + columns), scales, (rows < M) & (columns < N))


@triton.jit
def cast_weight(
    W, CODES, TRANSPOSED, SCALES, COLUMN_SCALES,
    M: tl.constexpr, N: tl.constexpr, FP4: tl.constexpr, ROUNDING: tl.constexpr,
):  # fmt: skip
    """W [E, M, N] as CODES [E, M, N] and TRANSPOSED [E, N, M], whose 128 x 128 blocks share SCALES [E, M/128, N/128].

    In MXFP8 each is quantised from W by itself, with SCALES [E, M, N/32] and COLUMN_SCALES [E, M/32, N].
    """
    row, column = _corner(tl.program_id(0), N, 128)
    first = tl.program_id(1).to(tl.int64) * M * N
    w = _load(W + first, None, row, column, M, N, 128)
    if _span(SCALES.dtype) == 32:
        codes, scale = _encode_rows(w, SCALES, ROUNDING)
        _store_experts_scales(scale, SCALES, row, column // 32, M, (N + 31) // 32)
    else:
        if FP4:
            codes, scale = _encode_through_fp4(w)
        else:
            codes, scale = _encode(w, tl.max(tl.max(_abs_bits(w), 1), 0), ROUNDING)
        tl.store(SCALES + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), scale)
    _store_rows(codes, CODES + first, None, row, column, M, N, ROUNDING)
    if COLUMN_SCALES is not None:
        codes, scale = _encode_columns(w, COLUMN_SCALES, ROUNDING)
        _store_experts_scales(scale, COLUMN_SCALES, row // 32, column, (M + 31) // 32, N)
    if TRANSPOSED is not None:
        _store_rows(tl.trans(codes), TRANSPOSED + first, None, column, row, N, M, ROUNDING)


@triton.jit(do_not_specialize=["M"])
def norm(
    X, UPDATE, GAIN, TOTAL, ROWS, ROW_SCALES, RSTD, M, X_PITCH, eps,
    N: tl.constexpr, TILES: tl.constexpr, ROUNDING: tl.constexpr,
):  # fmt: skip
    """One row of RMSNorm(X), held as [TILES, 128]. With UPDATE, it is the norm of TOTAL = X + UPDATE."""
    row, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)[:, None]
    columns = tiles * 128 + tl.arange(0, 128)[None, :]
    x = tl.load(X + row * X_PITCH + columns, columns < N, 0.0).to(tl.float32)
    if UPDATE is not None:
        x += tl.load(UPDATE + row * N + columns, columns < N, 0.0).to(tl.float32)
        total = x.to(TOTAL.dtype.element_ty)
        tl.store(TOTAL + row * N + columns, total, columns < N)
        x = total.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / N + tl.cast(eps, tl.float32))
    tl.store(RSTD + row, rstd)
    y = (x * rstd * tl.load(GAIN + columns, columns < N, 0.0)).to(X.dtype.element_ty)
    if ROW_SCALES is not None:
        y, scale = _encode_rows(y.to(tl.float32), ROW_SCALES, ROUNDING)
        blocks = tiles * scale.shape[1] + tl.arange(0, scale.shape[1])[None, :]
        tl.store(ROW_SCALES + blocks.to(tl.int64) * M + row, scale, blocks * _span(ROW_SCALES.dtype) < N)
    tl.store(ROWS + row * N + columns, y, columns < N)


@triton.jit
def _load_halves(H, SCALES, row, column, M, N: tl.constexpr, HEIGHT: tl.constexpr):
    """A block of gate and the same block of up, from H [M, 2N]. With SCALES, 128 divides N."""
    gate = _load(H, SCALES, row, column, M, 2 * N, HEIGHT)
    up = _load(H, SCALES, row, column + N, M, 2 * N, HEIGHT)
    if N % 128 != 0:
        inside = column + tl.arange(0, 128)[None, :] < N
        gate, up = tl.where(inside, gate, 0.0), tl.where(inside, up, 0.0)
    return gate, up


@triton.jit(do_not_specialize=["M"])
def swiglu(
    H, ROUTING_WEIGHTS, SLOTS, END, ROWS, ROW_SCALES, KEPT, KEPT_SCALES, M,
    N: tl.constexpr, HEIGHT: tl.constexpr, ROUNDING: tl.constexpr,
    FORM: tl.constexpr, GATE_BOUND: tl.constexpr, UP_BOUND: tl.constexpr,
):  # fmt: skip
    """Row tiles of activation(H) * routing weight, and of H itself for backward (only if 128 divides N)."""
    row, column = _corner(tl.program_id(0), N, HEIGHT)
    if _is_spare(row, END):
        return
    gate, up = _load_halves(H, None, row, column, M, N, HEIGHT)
    hidden = of_gate(gate, FORM, GATE_BOUND, None)[0] * of_up(up, FORM, UP_BOUND, None)[0]
    if ROUTING_WEIGHTS is not None:
        slots = tl.load(SLOTS + row + tl.arange(0, HEIGHT)[:, None])
        hidden *= tl.load(ROUTING_WEIGHTS + slots, slots >= 0, 0.0)
    _store_rows(hidden, ROWS, ROW_SCALES, row, column, M, N, ROUNDING)
    gate, up = marked_for_saving(gate, up, FORM, GATE_BOUND)
    _store_rows(gate, KEPT, KEPT_SCALES, row, column, M, 2 * N, ROUNDING)
    _store_rows(up, KEPT, KEPT_SCALES, row, column + N, M, 2 * N, ROUNDING)


@triton.jit(do_not_specialize=["M", "slot_count"])
def swiglu_backward(
    GRAD, H, H_SCALES, ROUTING_WEIGHTS, SLOTS, END,
    ROWS, ROW_SCALES, COLUMNS, COLUMN_SCALES, HIDDEN, HIDDEN_SCALES, ROUTING_GRAD, M, slot_count,
    N: tl.constexpr, HEIGHT: tl.constexpr, PARTS: tl.constexpr, ROUNDING: tl.constexpr,
    FORM: tl.constexpr, GATE_BOUND: tl.constexpr, UP_BOUND: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Both tilings of H's gradient, column tiles of the recomputed output, and ROUTING_GRAD [N/128, slots] to sum.

    HEIGHT must hold whole column tiles, and three such results do not fit in registers. With 3 PARTS, three
    neighbouring programs make one each, and share their loads through L2. With scales, 128 divides N.
    """
    row, column = _corner(tl.program_id(0) // PARTS, N, HEIGHT)
    if _is_spare(row, END):
        return
    for part in tl.static_range(3):
        if PARTS == 1 or tl.program_id(0) % 3 == part:
            gate, up = _load_halves(H, H_SCALES, row, column, M, N, HEIGHT)
            grad = _load(GRAD, None, row, column, M, N, HEIGHT)
            # Each part loads these for itself, which saves the registers that would hold them.
            slots = 0 if SLOTS is None else tl.load(SLOTS + row + tl.arange(0, HEIGHT)[:, None])
            weight = 1.0 if ROUTING_WEIGHTS is None else tl.load(ROUTING_WEIGHTS + slots, slots >= 0, 0.0)
            gate, gate_slope = of_gate(gate, FORM, GATE_BOUND, EDGE)
            up, up_slope = of_up(up, FORM, UP_BOUND, EDGE)
            if part == 2:
                hidden = gate * up * weight
                if ROW_SCALES is None:
                    _store_rows(hidden, HIDDEN, None, row, column, M, N, ROUNDING)
                else:
                    _store_columns(hidden, HIDDEN, HIDDEN_SCALES, row, column, M, N, ROUNDING)
            else:
                x = grad * gate if part == 1 else grad * up * gate_slope
                if part == 1 and ROUTING_WEIGHTS is not None:
                    partial = ROUTING_GRAD + tl.cast(column // 128, tl.int64) * slot_count + slots
                    tl.store(partial, tl.sum(x * up, 1, keep_dims=True), slots >= 0)
                x *= weight * up_slope if part == 1 else weight
                if ROW_SCALES is None:
                    pointers, inside = _block(ROWS, row, column, M, 2 * N, HEIGHT)
                    inside = inside & (column + tl.arange(0, 128)[None, :] < N)
                    tl.store(pointers + part * N, x.to(ROWS.dtype.element_ty), inside)
                else:
                    _store_rows(x, ROWS, ROW_SCALES, row, column + part * N, M, 2 * N, ROUNDING)
                    _store_columns(x, COLUMNS, COLUMN_SCALES, row, column + part * N, M, 2 * N, ROUNDING)
