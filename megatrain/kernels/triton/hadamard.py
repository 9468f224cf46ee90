"""The kernel that rotates rows by a Hadamard matrix, and rounds them to the values that FP8 or MXFP4 can hold.

It makes no codes, so it needs no FP8 hardware.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from megatrain.kernels.triton.tiles import _EXPONENT, _FP4_ROUND_UP, _ROUND_UP, _abs_bits


@triton.jit(do_not_specialize=["M"])
def hadamard(
    X, OUT, M, factor, LEVELS: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr, FP4: tl.constexpr
):  # fmt: skip
    """OUT = factor·X·H for X [M, 2^LEVELS]. If BLOCK is not 0, so many values share a scale, and are rounded."""
    N: tl.constexpr = 1 << LEVELS
    rows = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    places = rows * N + tl.arange(0, N)[None, :]
    x = tl.load(X + places, rows < M, 0.0).to(tl.float32)
    for _ in tl.static_range(LEVELS):  # each level pairs neighbours, and moves that bit of the column to the top
        a, b = tl.split(tl.reshape(x, (HEIGHT, N // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), (HEIGHT, N))
    x *= factor
    if BLOCK:
        x = tl.reshape(x, (HEIGHT, N // BLOCK, BLOCK))
        amax = tl.max(_abs_bits(x), 2, keep_dims=True)
        scale = tl.maximum((amax + (_FP4_ROUND_UP if FP4 else _ROUND_UP)) & _EXPONENT, 1 << 23)
        x *= (0x7F000000 - scale).to(tl.float32, bitcast=True)
        # Adding this leaves FP32 room for only the format's mantissa, as in `emulation.py`.
        power = (_abs_bits(x) & _EXPONENT).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 1.0) * (1.5 * 2**22) if FP4 else tl.maximum(power, 1 / 64) * (1.5 * 2**20)
        x = ((x + large) - large) * tl.where(amax < _EXPONENT, scale.to(tl.float32, bitcast=True), float("nan"))
        x = tl.reshape(x, (HEIGHT, N))
    tl.store(OUT + places, x.to(OUT.dtype.element_ty), rows < M)
