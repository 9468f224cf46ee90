"""The kernel that finds the largest values in a range of each row.

Two cheap passes over the row leave a few candidates: of 131,072 random values, under 3,000 for the largest 2,048. A
radix select then finds the k-th largest among those, a byte at a time, and a last pass writes the columns.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _ranks(ROW, columns, present):
    """Integers that order as these FP32 values do, and are equal for 0 and -0. An absent one is below all others."""
    bits = tl.load(ROW + columns, present, 0.0).to(tl.int32, bitcast=True)
    return tl.where(present, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), -(2**31))


@triton.jit
def _list_candidates(ROW, CANDIDATES, first, stop, K, LANES: tl.constexpr, BLOCK: tl.constexpr):
    """Writes, in order, columns among which are the K largest and all that tie with those. Returns their number.

    Each of the LANES takes the maximum of its share of the row. A bound that K of those reach, K values reach.
    """
    maxima = tl.full((LANES,), -(2**31), tl.int32)
    for start in range(first, stop, LANES):
        columns = start + tl.arange(0, LANES)
        maxima = tl.maximum(maxima, _ranks(ROW, columns, columns < stop))
    bound = -(2**19)  # its upper 20 bits, found by bisection
    for bit in range(20):
        higher = bound + (2**19 >> bit)
        bound = tl.where(tl.sum((maxima >> 12 >= higher).to(tl.int32), 0) >= K, higher, bound)
    count = 0
    for start in range(first, stop, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        kept = (columns < stop) & (_ranks(ROW, columns, columns < stop) >> 12 >= bound)
        tl.store(CANDIDATES + count + tl.cumsum(kept.to(tl.int32), 0) - 1, columns, kept)
        count += tl.sum(kept.to(tl.int32), 0)
    tl.debug_barrier()  # other threads read what this one wrote
    return count


@triton.jit(do_not_specialize=["L", "K", "offset"])
def top_k(VALUES, FIRST, STOP, CANDIDATES, OUT, L, K, offset, LANES: tl.constexpr, BLOCK: tl.constexpr):
    """OUT [rows, K]: the columns of the K largest in VALUES[row, FIRST[row]:STOP[row]], ascending and plus `offset`.

    Ties go to the last column. Where the range is shorter than K, the rest of OUT's row is not written.
    CANDIDATES is scratch, as large as VALUES [rows, L]. Along the grid's second axis lie equal groups of rows, and each
    numbers its columns on from the group before.
    """
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    offset += tl.program_id(1) * L
    ROW, CANDIDATES = VALUES + row * L, CANDIDATES + row * L
    count = _list_candidates(ROW, CANDIDATES, tl.load(FIRST + row), tl.load(STOP + row), K, LANES, BLOCK)
    bins = tl.arange(0, 256)
    # Of the values whose leading bytes are `threshold`, there are `tied`, and `wanted` are still to be taken.
    wanted, tied, threshold = tl.minimum(count, K), 0, 0
    for byte in range(4):
        base = tl.where(byte == 0, -128, threshold << 8)
        counts = tl.zeros((256,), tl.int32)
        for start in range(0, count, BLOCK):
            present = start + tl.arange(0, BLOCK) < count
            columns = tl.load(CANDIDATES + start + tl.arange(0, BLOCK), present, 0)
            digits = (_ranks(ROW, columns, present) >> (24 - 8 * byte)) - base
            counts += tl.histogram(digits & 255, 256, present & (digits >= 0) & (digits < 256))
        at_least = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts
        digit = tl.sum((at_least >= wanted).to(tl.int32), 0) - 1
        wanted -= tl.sum(tl.where(bins > digit, counts, 0), 0)
        tied, threshold = tl.sum(tl.where(bins == digit, counts, 0), 0), base + digit

    larger, ties = 0, wanted - tied  # counted so far; the ties that are left out count as below zero
    for start in range(0, count, BLOCK):
        present = start + tl.arange(0, BLOCK) < count
        columns = tl.load(CANDIDATES + start + tl.arange(0, BLOCK), present, 0)
        ranks = _ranks(ROW, columns, present)
        is_larger, is_tie = ranks > threshold, present & (ranks == threshold)
        flags = is_larger.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # one scan counts both kinds
        so_far, in_block = tl.cumsum(flags, 0), tl.sum(flags, 0)
        ties_so_far = ties + (so_far >> 16)
        places = larger + (so_far & 0xFFFF) + tl.maximum(ties_so_far, 0) - 1
        tl.store(OUT + row * K + places, columns + offset, is_larger | (is_tie & (ties_so_far > 0)))
        larger, ties = larger + (in_block & 0xFFFF), ties + (in_block >> 16)
