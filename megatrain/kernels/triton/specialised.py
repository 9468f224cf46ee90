"""Hopper's blockwise FP8 GEMMs with specialised warps, in Gluon. They have never run on hardware.

They compute what `gemm.py` does, on the same operands. There, all warps pass a barrier together at each step, so the
tensor cores idle while a partial sum is scaled. Here a program has three partitions that only meet at a ring of STAGES
buffers: a *loader* of one warp, which issues TMA copies, and two *consumers* of four warps. Each consumer has two
64 x 128 blocks of the result, and scales a partial sum while the other one multiplies.

All three walk the same tiles and steps, and count the steps over all tiles. Step `count` uses stage `count % STAGES`,
on lap `count // STAGES`. Each stage has two barriers, and each of those completes one phase on every lap:

    full     completes when the loader has announced the stage's bytes and TMA has written them; consumers wait for it
    empty    completes when both consumers have finished with the stage; the loader waits for it on the next lap

A wait names a phase by its parity, and a new barrier counts as having just completed an odd one. So the loader does not
wait on its first lap.

TMA reads zeros beyond a tensor's edge, counts them among its bytes, and writes nothing there. Scales are fetched as
runs of a flat vector, so a run can take in the next step's. Those meet only rows or columns that are not stored.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megatrain.kernels.triton.gemm import _place, _weight_scale, steps_of

BLOCKS_BY_KERNEL = {
    "specialised_gemm": {"A": [64, 128], "A_SCALES": [64], "B": [128, 128], "OUT": [64, 128]},
    "specialised_weight_gradient": {"A": [64, 128], "A_SCALES": [256], "B": [128, 128], "B_SCALES": [128]},
}
"""The arguments that are TMA descriptors, with the block that one copy moves."""

STAGES = gl.constexpr(4)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
"""How a consumer's four warps hold a 64 x 128 block of FP32 sums."""
_DOWN, _ACROSS = gl.constexpr(gl.SliceLayout(1, _SUMS.value)), gl.constexpr(gl.SliceLayout(0, _SUMS.value))

# Triton has renamed these three.
_sync_partition = getattr(gl, "barrier", None) or gl.thread_barrier
_copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def descriptor(x: Tensor, block: list[int]) -> TensorDescriptor:
    """A contiguous tensor as a vector or a matrix for TMA. Matrices are swizzled, as the tensor cores read them."""
    swizzle = 128 if len(block) == 2 else 0
    layout = gl.NVMMASharedLayout(swizzle, 8 * x.element_size(), rank=len(block))
    return TensorDescriptor.from_tensor(torch.flatten(x, 0, -len(block)), block, layout)


# The ring


@gluon.jit
def _buffers(X, PER_STAGE: gl.constexpr):
    """Shared memory for PER_STAGE blocks of the descriptor X in each stage."""
    return gl.allocate_shared_memory(X.dtype, [STAGES * PER_STAGE] + X.block_type.shape, X.layout)  # noqa: RUF005


@gluon.jit
def _open_ring():
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    return full, empty


@gluon.jit
def _close_ring(full, empty):
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(stage))
        mbarrier.invalidate(empty.index(stage))


@gluon.jit
def _claim(full, empty, count, BYTES: gl.constexpr):
    """The loader's stage for this step, once it is free, and the barrier on which copies of BYTES must end."""
    stage = count % STAGES
    mbarrier.wait(empty.index(stage), (count // STAGES + 1) % 2)
    hopper.fence_async_shared()  # the scales were read by ordinary loads, which are not ordered with TMA's writes
    mbarrier.expect(full.index(stage), BYTES)
    return stage, full.index(stage)


@gluon.jit
def _receive(full, count):
    """A consumer's stage for this step, once it is loaded."""
    stage = count % STAGES
    mbarrier.wait(full.index(stage), count // STAGES % 2)
    return stage


@gluon.jit
def _release(empty, stage):
    """Lets the loader overwrite a stage, as far as this consumer goes."""
    _sync_partition()  # one thread arrives for all four warps
    mbarrier.arrive(empty.index(stage))


@gluon.jit
def _start_product(a, b, registers):
    """Starts a @ b.T. Its result takes the place of `registers`, which keeps ptxas from setting aside more."""
    return hopper.warpgroup_mma(a, b.permute((1, 0)), registers, use_acc=False, is_async=True)


@gluon.jit
def _finish_product(product):
    return hopper.warpgroup_mma_wait(0, deps=(product,))


@gluon.jit
def _zeros():
    return gl.zeros((64, 128), gl.float32, _SUMS)


# Forward and dgrad: a tile is 128 x 256, of which each consumer has 64 rows


@gluon.jit
def _gemm_tile(tile, down, EXPERT_OF_TILE, N: gl.constexpr):
    """A tile's row and first column, in blocks of 128, and its expert."""
    m, n = _place(tile, down, (N + 255) // 256)
    expert = 0 if EXPERT_OF_TILE is None else gl.load(EXPERT_OF_TILE + m).to(gl.int32)
    return m, 2 * n, expert


@gluon.jit
def _load_gemm(A, A_SCALES, B, EXPERT_OF_TILE, ring, down, scale_pitch, N: gl.constexpr, K: gl.constexpr):
    full, empty, a, a_scales, b = ring
    count = 0
    for tile in range(gl.program_id(0), down * ((N + 255) // 256), gl.num_programs(0)):
        m, n, expert = _gemm_tile(tile, down, EXPERT_OF_TILE, N)
        for k in range((K + 127) // 128):
            stage, loaded = _claim(full, empty, count, 2 * (64 * 128 + 64 * 4 + 128 * 128))
            for half in gl.static_range(2):
                row, place = m * 128 + half * 64, 2 * stage + half
                _copy_in(A, [row, k * 128], loaded, a.index(place))
                _copy_in(A_SCALES, [k * scale_pitch + row], loaded, a_scales.index(place))
                _copy_in(B, [expert * N + (n + half) * 128, k * 128], loaded, b.index(place))
            count += 1


@gluon.jit
def _store_block(total, OUT, out, row, column):
    """Sends a block to OUT by way of the consumer's buffer `out`."""
    tma.store_wait(0)  # the block before has left the buffer, but only the threads that sent it know so
    _sync_partition()
    out.store(total.to(OUT.dtype))
    hopper.fence_async_shared()
    _sync_partition()
    _copy_out(OUT, [row, column], out)


@gluon.jit
def _consume_gemm(
    B_SCALES, EXPERT_OF_TILE, OUT, ring, out, down,
    N: gl.constexpr, K: gl.constexpr, TRANSPOSED: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    full, empty, a, a_scales, b = ring
    count = 0
    for tile in range(gl.program_id(0), down * ((N + 255) // 256), gl.num_programs(0)):
        m, n, expert = _gemm_tile(tile, down, EXPERT_OF_TILE, N)
        left, right = _zeros(), _zeros()
        for k in range((K + 127) // 128):
            left_scale = _weight_scale(B_SCALES, expert, n, k, N, K, TRANSPOSED)
            right_scale = _weight_scale(B_SCALES, expert, n + 1, k, N, K, TRANSPOSED)
            stage = _receive(full, count)
            rows = a.index(2 * stage + HALF)
            product = _start_product(rows, b.index(2 * stage), _zeros())
            scale = a_scales.index(2 * stage + HALF).load(_DOWN)
            part = _finish_product(product)
            left += part * (scale * left_scale)[:, None]
            part = _finish_product(_start_product(rows, b.index(2 * stage + 1), part))
            _release(empty, stage)
            right += part * (scale * right_scale)[:, None]
            count += 1
        _store_block(left, OUT, out.index(HALF), m * 128 + HALF * 64, n * 128)
        _store_block(right, OUT, out.index(HALF), m * 128 + HALF * 64, n * 128 + 128)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "scale_pitch"])
def specialised_gemm(
    A, A_SCALES, B, B_SCALES, EXPERT_OF_TILE, END, OUT, M, scale_pitch,
    N: gl.constexpr, K: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """As `gemm.gemm`, but with A_SCALES [K/128, scale_pitch], whose rows must start on 16 bytes."""
    rows = M if END is None else gl.load(END).to(gl.int32)
    down = (rows + 127) // 128
    out = gl.allocate_shared_memory(OUT.dtype, [2, 64, 128], OUT.layout)
    full, empty = _open_ring()
    ring = full, empty, _buffers(A, 2), _buffers(A_SCALES, 2), _buffers(B, 2)
    gl.warp_specialize(
        [
            (_consume_gemm, (B_SCALES, EXPERT_OF_TILE, OUT, ring, out, down, N, K, TRANSPOSED, 0)),
            (_consume_gemm, (B_SCALES, EXPERT_OF_TILE, OUT, ring, out, down, N, K, TRANSPOSED, 1)),
            (_load_gemm, (A, A_SCALES, B, EXPERT_OF_TILE, ring, down, scale_pitch, N, K)),
        ],
        [4, 1],  # the warps of all but the first partition
        [232, 40],  # and their registers; the first gets the rest, 232
    )
    _close_ring(full, empty)


# wgrad: a tile is 256 x 128, of which each consumer has 128 rows, since its two blocks then share the column scales


@gluon.jit
def _gradient_tile(tile, STARTS, groups, tokens, M: gl.constexpr, N: gl.constexpr):
    """A tile's expert or part of the tokens, its first row and column, and the steps of its sum."""
    down: gl.constexpr = (M + 255) // 256
    across: gl.constexpr = (N + 127) // 128
    group = tile // (down * across)
    m, n = _place(tile % (down * across), down, across)
    start, stop = steps_of(group, groups, STARTS, tokens, 128)
    return group, m * 256, n * 128, start, stop


@gluon.jit
def _load_gradient(A, A_SCALES, B, B_SCALES, STARTS, ring, tiles, groups, tokens, M: gl.constexpr, N: gl.constexpr):
    full, empty, a, a_scales, b, b_scales = ring
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        _, row, column, start, stop = _gradient_tile(tile, STARTS, groups, tokens, M, N)
        for k in range(start, stop):
            stage, loaded = _claim(full, empty, count, (256 + 128) * (128 + 4))
            _copy_in(B, [column, k * 128], loaded, b.index(stage))
            _copy_in(B_SCALES, [k * N + column], loaded, b_scales.index(stage))
            _copy_in(A_SCALES, [k * M + row], loaded, a_scales.index(stage))
            for block in gl.static_range(4):
                _copy_in(A, [row + block * 64, k * 128], loaded, a.index(4 * stage + block))
            count += 1


@gluon.jit
def _store_gradient(total, OUT, row, column, M: gl.constexpr, N: gl.constexpr, ACCUMULATE: gl.constexpr):
    down, across = gl.arange(0, 64, _DOWN)[:, None], gl.arange(0, 128, _ACROSS)[None, :]
    pointers = OUT + (row.to(gl.int64) * N + column) + (down * N + across)
    inside = row + down < M
    if N % 128 != 0:
        inside = inside & (column + across < N)
    if ACCUMULATE:  # each element has one writer, so this is deterministic
        gl.atomic_add(pointers, total, inside, sem="relaxed")
    else:
        gl.store(pointers, total, inside)


@gluon.jit
def _consume_gradient(
    STARTS, OUT, ring, tiles, groups, tokens,
    M: gl.constexpr, N: gl.constexpr, ACCUMULATE: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    full, empty, a, a_scales, b, b_scales = ring
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        group, row, column, start, stop = _gradient_tile(tile, STARTS, groups, tokens, M, N)
        upper, lower = _zeros(), _zeros()
        for _ in range(start, stop):
            stage = _receive(full, count)
            place = 4 * stage + 2 * HALF
            product = _start_product(a.index(place), b.index(stage), _zeros())
            column_scale = b_scales.index(stage).load(_ACROSS)[None, :]
            row_scale = a_scales.index(stage).slice(HALF * 128, 64).load(_DOWN)[:, None]
            part = _finish_product(product)
            upper += part * row_scale * column_scale
            product = _start_product(a.index(place + 1), b.index(stage), part)
            row_scale = a_scales.index(stage).slice(HALF * 128 + 64, 64).load(_DOWN)[:, None]
            part = _finish_product(product)
            _release(empty, stage)
            lower += part * row_scale * column_scale
            count += 1
        matrix = OUT + group.to(gl.int64) * M * N
        _store_gradient(upper, matrix, row + HALF * 128, column, M, N, ACCUMULATE)
        _store_gradient(lower, matrix, row + HALF * 128 + 64, column, M, N, ACCUMULATE)


@gluon.jit(do_not_specialize=["groups", "tokens"])
def specialised_weight_gradient(
    A, A_SCALES, B, B_SCALES, STARTS, OUT, groups, tokens, M: gl.constexpr, N: gl.constexpr, ACCUMULATE: gl.constexpr
):
    """As `gemm.weight_gradient`, for OUT [groups, M, N]. Programs stay resident, so loading goes on between tiles."""
    tiles = groups * ((M + 255) // 256 * ((N + 127) // 128))
    full, empty = _open_ring()
    ring = full, empty, _buffers(A, 4), _buffers(A_SCALES, 1), _buffers(B, 1), _buffers(B_SCALES, 1)
    gl.warp_specialize(
        [
            (_consume_gradient, (STARTS, OUT, ring, tiles, groups, tokens, M, N, ACCUMULATE, 0)),
            (_consume_gradient, (STARTS, OUT, ring, tiles, groups, tokens, M, N, ACCUMULATE, 1)),
            (_load_gradient, (A, A_SCALES, B, B_SCALES, STARTS, ring, tiles, groups, tokens, M, N)),
        ],
        [4, 1],
        [240, 24],
    )
    _close_ring(full, empty)
