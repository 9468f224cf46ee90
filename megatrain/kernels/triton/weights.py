"""Kernels for a cluster's weights: transposing gathered codes for dgrad, and one wgrad over several micro-batches."""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from megatrain.kernels.triton.gemm import _place, _pointers, _store_gradient, steps_of, sum_over_tokens


@triton.jit
def transpose_codes(CODES, TRANSPOSED, M: tl.constexpr, N: tl.constexpr):
    """From bytes CODES [E, M, N] to TRANSPOSED [E, N, M], a block of 128 x 128 in each program."""
    across: tl.constexpr = (N + 127) // 128
    row, column = tl.program_id(0) // across * 128, tl.program_id(0) % across * 128
    first = tl.program_id(1).to(tl.int64) * M * N
    source, inside = _pointers(CODES + first, row, column, M, N, 128, 128)
    codes = tl.load(source, inside, 0)
    target, inside = _pointers(TRANSPOSED + first, column, row, N, M, 128, 128)
    tl.store(target, tl.trans(codes), inside)


@triton.jit
def _add_part(
    upper, lower, A, A_SCALES, B, B_SCALES, STARTS, tokens, is_given, m, n, M: tl.constexpr, N: tl.constexpr,
    STEP: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Adds the products of one micro-batch's rows for this program's expert, unless the part is only a filler."""
    start, stop = steps_of(tl.program_id(1), tl.num_programs(1), STARTS, tokens, STEP)
    stop = tl.where(is_given, stop, start)
    # This adds 0. The compiler cannot know that, or it would keep offsets from one part to the next, and spill them.
    m, n = m + (start >> 31), n + (start >> 31)
    return sum_over_tokens(
        upper, lower, A, A_SCALES, B, B_SCALES, start, stop, tokens, m, n, M, N, STEP, WIDE, STAGES, TMA
    )


@triton.jit(do_not_specialize=["parts"])
def merged_weight_gradient(
    A0, A_SCALES0, B0, B_SCALES0, STARTS0, tokens0, A1, A_SCALES1, B1, B_SCALES1, STARTS1, tokens1,
    A2, A_SCALES2, B2, B_SCALES2, STARTS2, tokens2, A3, A_SCALES3, B3, B_SCALES3, STARTS3, tokens3,
    OUT, parts, M: tl.constexpr, N: tl.constexpr,
    STEP: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Adds to OUT [E, M, N] what `weight_gradient` would for each of the first `parts` sets of operands.

    The sum stays in registers from one part to the next, so OUT is read and written once. Each part is read where its
    backward left it. The other sets are fillers, which spare a compilation for each number of parts.
    """
    m, n = _place(tl.program_id(0), (M + 255) // 256 if WIDE else (M + 127) // 128, (N + 127) // 128)
    m *= 2 if WIDE else 1
    upper, lower = tl.zeros((128, 128), tl.float32), tl.zeros((128, 128), tl.float32)
    upper, lower = _add_part(
        upper, lower, A0, A_SCALES0, B0, B_SCALES0, STARTS0, tokens0, parts > 0, m, n, M, N, STEP, WIDE, STAGES, TMA
    )
    upper, lower = _add_part(
        upper, lower, A1, A_SCALES1, B1, B_SCALES1, STARTS1, tokens1, parts > 1, m, n, M, N, STEP, WIDE, STAGES, TMA
    )
    upper, lower = _add_part(
        upper, lower, A2, A_SCALES2, B2, B_SCALES2, STARTS2, tokens2, parts > 2, m, n, M, N, STEP, WIDE, STAGES, TMA
    )
    upper, lower = _add_part(
        upper, lower, A3, A_SCALES3, B3, B_SCALES3, STARTS3, tokens3, parts > 3, m, n, M, N, STEP, WIDE, STAGES, TMA
    )
    OUT += tl.program_id(1).to(tl.int64) * M * N
    _store_gradient(upper, OUT, m, n, M, N, True)
    if WIDE:
        _store_gradient(lower, OUT, m + 1, n, M, N, True)
