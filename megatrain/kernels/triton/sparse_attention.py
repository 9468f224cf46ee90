"""The Triton kernels of sparse attention, and their launches. `kernels/sparse_attention.py` defines the operations.

Each query has keys of its own, so its heads are the rows of a small GEMM whose other operand is gathered. A query's
output [128, 512] in FP32 is all of a multiprocessor's registers, so attention takes two such GEMMs and not one fused
loop. The logits pass through memory between them, for one run of queries at a time. They are less than half the bytes
of the gathered keys, and give the indexer its target without a third GEMM.

Many queries select the same key, and atomic sums of its gradient would differ from run to run. So each slot's share is
written as a row, and `add_rows` sums each key's rows in a fixed order.

In the kernels a query has H heads of W channels, and K slots. K is padded to whole tiles with empty slots, and USED
counts a query's slots up to the last that holds a key; tiles after that are skipped.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from megatrain.kernels.gemm_variant import Gpu
from megatrain.kernels.matmul import matmul
from megatrain.kernels.triton.hadamard import hadamard
from megatrain.kernels.triton.launch import add_layer_kernels, launch
from megatrain.kernels.triton.top_k import top_k
from megatrain.recipes import FP8_TILES
from megatrain.spec.sizes import TILE

NARROWEST_DOT = 16
HOPPERS_SHARED_MEMORY = Gpu.shared_memory


@triton.jit
def _rows(X, rows, present, channels, WIDTH: tl.constexpr):
    """These channels of these rows of X [·, WIDTH], with zeros for what is not there."""
    pointers = X + rows.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    return tl.load(pointers, present[:, None] & (channels < WIDTH)[None, :], 0.0)


@triton.jit
def _store_rows(X, x, rows, present, channels, WIDTH: tl.constexpr):
    pointers = X + rows.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tl.store(pointers, x.to(X.dtype.element_ty), present[:, None] & (channels < WIDTH)[None, :])


@triton.jit
def _program(parts, H: tl.constexpr, HEADS: tl.constexpr):
    """This program's query, block of heads and one of `parts`. A query's programs are neighbours, and so share L2."""
    blocks, program = (H + HEADS - 1) // HEADS, tl.program_id(0)
    return (program // parts // blocks).to(tl.int64), program // parts % blocks, program % parts


@triton.jit(do_not_specialize=["T", "L"])
def index_scores(
    Q, KEYS, KEY_SCALES, HEAD_WEIGHTS, FIRST, STOP, SCORES, T, L, H: tl.constexpr, W: tl.constexpr,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """SCORES of QUERIES queries and up to SPAN keys. Only those between FIRST and STOP are sure to be written.

    Each sequence has T queries and L keys. The keys are the GEMM's rows, so the sum over a query's heads stays inside
    a warp.
    """
    queries_before, keys_before = tl.program_id(2).to(tl.int64) * T, tl.program_id(2).to(tl.int64) * L
    Q, HEAD_WEIGHTS, KEYS = Q + queries_before * H * W, HEAD_WEIGHTS + queries_before * H, KEYS + keys_before * W
    FIRST, STOP, SCORES = FIRST + queries_before, STOP + queries_before, SCORES + queries_before * L
    origin, span = tl.program_id(0) * QUERIES, tl.program_id(1) * SPAN
    queries = origin + tl.arange(0, QUERIES)
    first = tl.maximum(tl.min(tl.load(FIRST + queries, queries < T, L), 0), span)
    stop = tl.minimum(tl.max(tl.load(STOP + queries, queries < T, 0), 0), span + SPAN)
    if first >= stop:
        return
    pairs, channels = tl.arange(0, QUERIES * HEADS), tl.arange(0, CHANNELS)
    query, head = origin + pairs // HEADS, pairs % HEADS
    rows, present = query * H + head, (query < T) & (head < H)
    q, weights = _rows(Q, rows, present, channels, W), tl.load(HEAD_WEIGHTS + rows, present, 0.0)
    for start in tl.range(first, stop, STEP, num_stages=3):
        keys = start + tl.arange(0, STEP)
        dots = tl.dot(_rows(KEYS, keys, keys < stop, channels, W), tl.trans(q), input_precision="ieee")
        scores = tl.sum(tl.reshape(tl.maximum(dots, 0.0) * weights[None, :], (STEP, QUERIES, HEADS)), 2)
        if KEY_SCALES is not None:
            scores *= tl.load(KEY_SCALES + keys_before + keys, keys < stop, 0.0)[:, None]
        pointers = SCORES + queries[None, :].to(tl.int64) * L + keys[:, None]
        tl.store(pointers, scores, (keys < stop)[:, None] & (queries < T)[None, :])


@triton.jit(do_not_specialize=["stop"])
def selected_logits(
    Q, KEYS, SELECTION, USED, LOGITS, LARGEST, LOG_SUMS, K, stop, scale, H: tl.constexpr, W: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One tile of LOGITS [T, H, K], and its rows' maxima and log-sum-exps, [T, H, tiles]."""
    query, block, tile = _program(K // SLOTS, H, HEADS)
    if tile * SLOTS >= tl.load(USED + query):
        return
    heads, slots = block * HEADS + tl.arange(0, HEADS), tile * SLOTS + tl.arange(0, SLOTS)
    rows, ids = query * H + heads, tl.load(SELECTION + query * K + slots)
    dots = tl.zeros((HEADS, SLOTS), tl.float32)
    for start in range(0, stop, STEP):  # to W; unrolled, this loop would run out of registers
        channels = start + tl.arange(0, STEP)
        keys = tl.trans(_rows(KEYS, ids, ids >= 0, channels, W))
        dots = tl.dot(_rows(Q, rows, heads < H, channels, W), keys, dots, input_precision="ieee")
    logits = dots * scale + tl.where(ids >= 0, 0.0, float("-inf"))[None, :]
    tl.store(LOGITS + query * H * K + (heads[:, None] * K + slots[None, :]), logits, (heads < H)[:, None])
    largest = tl.max(logits, 1)
    shift = tl.where(largest == float("-inf"), 0.0, largest)
    log_sums = shift + tl.log(tl.sum(tl.exp(logits - shift[:, None]), 1))
    tl.store(LARGEST + rows * (K // SLOTS) + tile, largest, heads < H)
    tl.store(LOG_SUMS + rows * (K // SLOTS) + tile, log_sums, heads < H)


@triton.jit
def weighted_keys(
    WEIGHTS, LOG_SUMS, KEYS, SELECTION, USED, OUT, PROBABILITIES, K, H: tl.constexpr, W: tl.constexpr, V: tl.constexpr,
    HEIGHT: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """OUT [T, H, V]: the first H rows of WEIGHTS [T, HEIGHT, K] times the selected keys' first V channels.

    With LOG_SUMS [T, H] the weights are logits, and PROBABILITIES [T, blocks, K] gets each block of heads' sums.
    """
    query, block, part = _program((V + CHANNELS - 1) // CHANNELS, H, HEADS)
    heads, channels = block * HEADS + tl.arange(0, HEADS), part * CHANNELS + tl.arange(0, CHANNELS)
    if LOG_SUMS is not None:
        log_sums = tl.load(LOG_SUMS + query * H + heads, heads < H, float("inf"))
        PROBABILITIES += (query * ((H + HEADS - 1) // HEADS) + block) * K
    WEIGHTS += query * HEIGHT * K
    total = tl.zeros((HEADS, CHANNELS), tl.float32)
    for step in tl.range(0, tl.cdiv(tl.load(USED + query), STEP), num_stages=DEPTH):
        slots = step * STEP + tl.arange(0, STEP)
        ids = tl.load(SELECTION + query * K + slots)
        weights = tl.load(WEIGHTS + heads[:, None] * K + slots[None, :], (heads < H)[:, None], 0.0)
        if LOG_SUMS is not None:
            weights = tl.exp(weights - log_sums[:, None])
            if part == 0:
                tl.store(PROBABILITIES + slots, tl.sum(weights, 0))
        keys = _rows(KEYS, ids, ids >= 0, channels, W)
        total = tl.dot(weights.to(keys.dtype), keys, total, input_precision="ieee")
    _store_rows(OUT, total, query * H + heads, heads < H, channels, V)


@triton.jit(do_not_specialize=["M"])
def row_dots(A, B, OUT, M, V: tl.constexpr, HEIGHT: tl.constexpr, CHANNELS: tl.constexpr):
    """OUT [M] in FP32: the dot product of each row of A [M, V] with that of B."""
    rows, channels = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, CHANNELS)
    a, b = _rows(A, rows, rows < M, channels, V), _rows(B, rows, rows < M, channels, V)
    tl.store(OUT + rows, tl.sum(a.to(tl.float32) * b.to(tl.float32), 1), rows < M)


@triton.jit(do_not_specialize=["stop"])
def logit_gradients(
    Q, GRAD, KEYS, SELECTION, USED, LOG_SUMS, MEANS, BOTH, K, stop, scale,
    H: tl.constexpr, W: tl.constexpr, V: tl.constexpr, HEADS: tl.constexpr, SLOTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One tile of BOTH [T, 2H, K]: each head's gradient of q·k, and below those each head's probabilities.

    GRAD [T, H, V] is the output's gradient, and MEANS [T, H] its dot product with the output. `stop` is V, as a
    number that the compiler does not know, since unrolling that loop would spill.
    """
    query, block, tile = _program(K // SLOTS, H, HEADS)
    if tile * SLOTS >= tl.load(USED + query):
        return
    heads, slots = block * HEADS + tl.arange(0, HEADS), tile * SLOTS + tl.arange(0, SLOTS)
    rows, ids = query * H + heads, tl.load(SELECTION + query * K + slots)
    dots, p_grad = tl.zeros((HEADS, SLOTS), tl.float32), tl.zeros((HEADS, SLOTS), tl.float32)
    for start in range(0, stop, STEP):
        channels = start + tl.arange(0, STEP)
        keys = tl.trans(_rows(KEYS, ids, ids >= 0, channels, W))
        dots = tl.dot(_rows(Q, rows, heads < H, channels, W), keys, dots, input_precision="ieee")
        p_grad = tl.dot(_rows(GRAD, rows, heads < H, channels, V), keys, p_grad, input_precision="ieee")
    for start in range((V + STEP - 1) // STEP * STEP, W, STEP):  # the channels that are no values
        channels = start + tl.arange(0, STEP)
        keys = tl.trans(_rows(KEYS, ids, ids >= 0, channels, W))
        dots = tl.dot(_rows(Q, rows, heads < H, channels, W), keys, dots, input_precision="ieee")
    log_sums, means = tl.load(LOG_SUMS + rows, heads < H, 0.0), tl.load(MEANS + rows, heads < H, 0.0)
    p = tl.where((ids >= 0)[None, :], tl.exp(dots * scale - log_sums[:, None]), 0.0)
    pointers = BOTH + query * 2 * H * K + (heads[:, None] * K + slots[None, :])
    tl.store(pointers, (p * (p_grad - means[:, None]) * scale).to(BOTH.dtype.element_ty), (heads < H)[:, None])
    tl.store(pointers + H * K, p.to(BOTH.dtype.element_ty), (heads < H)[:, None])


@triton.jit
def _dots_with_keys(q, KEYS, ids, W: tl.constexpr):
    """The keys `ids`, and their dot products with q's heads."""
    keys = _rows(KEYS, ids, ids >= 0, tl.arange(0, q.shape[1]), W)
    return keys, tl.dot(keys, tl.trans(q), input_precision="ieee")


@triton.jit
def selected_kl(
    Q, KEYS, HEAD_WEIGHTS, SELECTION, USED, TARGETS, COUNTED, SCORES, LOSSES, Q_GRAD, HEAD_WEIGHTS_GRAD, KEY_ROWS, K,
    H: tl.constexpr, W: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One query's KL and its gradients, times COUNTED. KEY_ROWS [T, K, W] gets each slot's share of its key's.

    The first pass writes SCORES [T, K], and finds what normalises them and the TARGETS. The second forms the gradients.
    """
    query = tl.program_id(0).to(tl.int64)
    heads, channels, steps = tl.arange(0, HEADS), tl.arange(0, CHANNELS), tl.cdiv(tl.load(USED + query), STEP)
    rows, slots = query * H + heads, query * K + tl.arange(0, STEP)
    q, weights = _rows(Q, rows, heads < H, channels, W), tl.load(HEAD_WEIGHTS + rows, heads < H, 0.0)
    largest, sums = tl.full((STEP,), -1e30, tl.float32), tl.zeros((STEP,), tl.float32)
    masses = tl.zeros((STEP,), tl.float32)
    for step in range(steps):
        ids = tl.load(SELECTION + slots + step * STEP)
        dots = tl.maximum(_dots_with_keys(q, KEYS, ids, W)[1], 0.0, tl.PropagateNan.ALL)
        scores = tl.where(ids >= 0, tl.sum(dots * weights[None, :], 1), float("-inf"))
        tl.store(SCORES + slots + step * STEP, scores)
        higher = tl.maximum(largest, scores)
        largest, sums = higher, sums * tl.exp(largest - higher) + tl.exp(scores - higher)
        masses += tl.load(TARGETS + slots + step * STEP)
    tl.debug_barrier()  # other threads read the scores that this one wrote
    highest, mass = tl.max(largest, 0), tl.sum(masses, 0)
    log_sum = highest + tl.log(tl.sum(sums * tl.exp(largest - highest), 0))
    counted, mass = tl.where(mass == 0, 0.0, tl.load(COUNTED + query)), tl.where(mass == 0, 1.0, mass)

    # A score is linear in each head's weight times its query, so one gradient, that of this product, gives both.
    product, product_grad = (q.to(tl.float32) * weights[:, None]).to(q.dtype), tl.zeros((HEADS, CHANNELS), tl.float32)
    losses = tl.zeros((STEP,), tl.float32)
    for step in range(steps):
        ids = tl.load(SELECTION + slots + step * STEP)
        keys, dots = _dots_with_keys(q, KEYS, ids, W)
        target = tl.div_rn(tl.load(TARGETS + slots + step * STEP), mass)
        log_p = tl.load(SCORES + slots + step * STEP) - log_sum
        losses += tl.where(target == 0, 0.0, target * (tl.log(target) - log_p))
        passed = tl.where(dots > 0, ((tl.exp(log_p) - target) * counted)[:, None], 0.0).to(keys.dtype)
        product_grad = tl.dot(tl.trans(passed), keys, product_grad, input_precision="ieee")
        key_rows = tl.dot(passed, product, input_precision="ieee")
        _store_rows(KEY_ROWS, key_rows, slots + step * STEP, ids >= 0, channels, W)
    tl.store(LOSSES + query, tl.sum(losses, 0) * counted)
    # Loaded again, so that they take no registers in the loop.
    q, weights = _rows(Q, rows, heads < H, channels, W), tl.load(HEAD_WEIGHTS + rows, heads < H, 0.0)
    tl.store(HEAD_WEIGHTS_GRAD + rows, tl.sum(product_grad * q.to(tl.float32), 1), heads < H)
    _store_rows(Q_GRAD, product_grad * weights[:, None], rows, heads < H, channels, W)


add_layer_kernels(hadamard, index_scores, top_k, selected_logits, weighted_keys, row_dots, logit_gradients, selected_kl)


def _block(size: int, most: int) -> int:
    """The side of a GEMM's tile that covers `size`, if it can within `most`."""
    return min(most, max(NARROWEST_DOT, next_power_of_2(size)))


def _padded(selection: Tensor, tile: int) -> dict[str, Tensor]:
    """SELECTION in whole tiles, and USED."""
    selection = F.pad(selection.int(), (0, -selection.shape[1] % tile), value=-1)
    counts = torch.arange(1, selection.shape[1] + 1, dtype=torch.int32, device=selection.device)
    return {"SELECTION": selection, "USED": counts.where(selection >= 0, 0).amax(1)}


class RotateAndRound(torch.autograd.Function):
    """`block` values share a scale. The matrix is symmetric, so backward is the same launch without rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: int, fp4: bool) -> Tensor:
        size, out = x.shape[-1], x.new_empty(x.shape)
        rows, height = x.numel() // size, cdiv(2048, size)
        sizes = {"M": rows, "LEVELS": size.bit_length() - 1, "HEIGHT": height, "BLOCK": min(block, size), "FP4": fp4}
        launch("hadamard", (cdiv(rows, height),), {"X": x}, {"OUT": out}, factor=size**-0.5, **sizes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return RotateAndRound.apply(grad, 0, False), None, None


def takes_indexer(q: Tensor) -> bool:
    """Whether a program can hold all heads of one of these queries: in BF16, up to DeepSeek's 64 of 128 channels."""
    heads, channels = (_block(size, 1 << 30) for size in q.shape[1:])
    return heads * channels * q.itemsize <= 16384 and max(heads, channels) <= 256


def select(
    gpu: Gpu, q: Tensor, keys: Tensor, weights: Tensor, bounds: list[Tensor], origin: int, in_fp8: bool, out: Tensor
) -> None:
    """Writes the selection of a run, whose first key is row `origin`.

    `bounds` are the ranges' two ends within each sequence's keys, as [sequences, queries of each].
    """
    (tokens, heads, width), (sequences, length) = q.shape, bounds[0].shape
    count, key_scales = len(keys) // sequences, None
    channels = _block(width, 256)
    if in_fp8 and gpu.capability >= 89 and width <= TILE:
        # With powers of two as scales, the codes hold the values as they are. A scale can wait until after ReLU.
        cast = replace(gpu, power_of_two=True).cast
        q_codes, key_codes = (cast(x, FP8_TILES).rows for x in (q.flatten(0, 1), keys))
        assert q_codes is not None and key_codes is not None and q_codes.scale is not None
        weights = weights * q_codes.scale.reshape(tokens, heads)
        q, keys, key_scales, channels = q_codes.data, key_codes.data, key_codes.scale, max(channels, 32)
    head_block, span = _block(heads, 256), 2048
    columns = (32 if q.itemsize == 4 else 128) * TILE // max(channels, TILE)
    queries, step = cdiv(columns, head_block), 16 if q.itemsize == 4 else 64
    scores, ranges = weights.new_empty(tokens, count), {"FIRST": bounds[0], "STOP": bounds[1]}
    reads = {"Q": q, "KEYS": keys, "KEY_SCALES": key_scales, "HEAD_WEIGHTS": weights, **ranges}
    sizes = {"T": length, "L": count, "H": heads, "W": width, "HEADS": head_block, "CHANNELS": channels}
    grid = (cdiv(length, queries), cdiv(count, span), sequences)
    launch("index_scores", grid, reads, {"SCORES": scores}, **sizes, QUERIES=queries, STEP=step, SPAN=span)
    sizes = {"L": count, "K": out.shape[1], "offset": origin, "LANES": 4096, "BLOCK": 1024, "maxnreg": 128}
    writes = {"CANDIDATES": out.new_empty(scores.shape), "OUT": out}
    launch("top_k", (length, sequences), {"VALUES": scores, **ranges}, writes, **sizes)


class _AttentionTiles:
    """The launches of attention's GEMMs for one run of queries, in tiles that suit the GPU."""

    def __init__(self, gpu: Gpu, q: Tensor, keys: Tensor, selection: Tensor) -> None:
        self.tokens, heads, width = q.shape
        # The most rows, columns and depth of a tile. FP32 has no tensor cores, and holds its operands in registers.
        large = (128, 256, 64) if gpu.shared_memory >= HOPPERS_SHARED_MEMORY else (64, 128, 32)
        rows, self.columns, self.depth = (16, 64, 16) if q.itemsize == 4 else large
        self.slots = _block(selection.shape[1], self.columns // 2)
        self.reads = {"KEYS": keys, **_padded(selection, self.slots)}
        self.k, self.blocks = self.reads["SELECTION"].shape[1], cdiv(heads, _block(heads, rows))
        self.sizes = {"K": self.k, "H": heads, "W": width, "HEADS": _block(heads, rows)}
        self.sizes["num_warps"] = 8 if self.sizes["HEADS"] == 128 else 4

    def by_slots(self, name: str, slots: int, reads: dict[str, Any], writes: dict[str, Any], **numbers: float) -> None:
        """Launches a kernel whose programs each take some slots, and sum over the channels."""
        grid, step = (self.tokens * self.blocks * self.k // slots,), _block(self.sizes["W"], self.depth)
        launch(name, grid, self.reads | reads, writes, **self.sizes, **numbers, SLOTS=slots, STEP=step, num_stages=4)

    def weighted_keys(self, weights: Tensor, out: Tensor, log_sums: Tensor | None = None) -> Tensor | None:
        """Writes `out`. With `log_sums` the weights are logits, and it returns the probabilities' sums over heads."""
        width = out.shape[2]
        channels = _block(width, self.columns if width % self.columns == 0 else self.columns // 2)
        sums = None if log_sums is None else log_sums.new_zeros(self.tokens, self.blocks, self.k)
        reads, grid = {"WEIGHTS": weights, "LOG_SUMS": log_sums}, (self.tokens * self.blocks * cdiv(width, channels),)
        sizes = {"V": width, "HEIGHT": weights.shape[1], "CHANNELS": channels, "STEP": min(self.slots, self.depth)}
        writes = {"OUT": out, "PROBABILITIES": sums}
        launch("weighted_keys", grid, self.reads | reads, writes, **self.sizes, **sizes, DEPTH=5)
        return None if sums is None else sums.sum(1)


class AttendByKernels(torch.autograd.Function):
    """Takes `attend`'s arguments, then the back end and the runs of queries. Backward computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        keys: Tensor,
        selection: Tensor,
        sink: Tensor | None,
        width: int,
        scale: float,
        gpu: Gpu,
        runs: Sequence[slice],
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.gpu, ctx.runs, ctx.scale, ctx.keys_dtype = gpu, runs, float(scale), keys.dtype
        keys, out = keys.to(q.dtype).contiguous(), q.new_empty(*q.shape[:2], width)
        probabilities = q.new_empty(selection.shape, dtype=torch.float32)
        largest, log_sums = (probabilities.new_empty(q.shape[:2]) for _ in range(2))
        for rows in runs:
            tiles = _AttentionTiles(gpu, q[rows], keys, selection[rows])
            slots = tiles.columns if tiles.k % tiles.columns == 0 and gpu.capability == 90 else tiles.slots
            logits = log_sums.new_empty(tiles.tokens, q.shape[1], tiles.k)
            maxima, sums = (logits.new_full((*logits.shape[:2], tiles.k // slots), -torch.inf) for _ in range(2))
            writes = {"LOGITS": logits, "LARGEST": maxima, "LOG_SUMS": sums}
            tiles.by_slots("selected_logits", slots, {"Q": q[rows]}, writes, stop=q.shape[2], scale=ctx.scale)
            sums = sums.logsumexp(2) if sink is None else sums.logsumexp(2).logaddexp(sink)
            largest[rows], log_sums[rows] = maxima.amax(2), sums
            found = tiles.weighted_keys(logits, out[rows], sums)
            assert found is not None
            probabilities[rows] = found[:, : selection.shape[1]]
            del logits, writes  # before the next run's are made
        largest = largest.amax(0)
        ctx.save_for_backward(q, keys, selection, sink, out, log_sums)
        ctx.mark_non_differentiable(probabilities, largest)
        return out, probabilities, largest

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, selection, sink, out, log_sums = ctx.saved_tensors
        (_, heads, width), means = out.shape, torch.empty_like(log_sums)
        q_grad, keys_grad = q.new_empty(q.shape), torch.zeros_like(keys, dtype=torch.float32)
        for rows in ctx.runs:
            tiles = _AttentionTiles(ctx.gpu, q[rows], keys, selection[rows])
            g, count, channels = grad[rows].contiguous(), tiles.tokens * heads, next_power_of_2(width)
            sizes = {"M": count, "V": width, "HEIGHT": cdiv(4096, channels), "CHANNELS": channels}
            launch("row_dots", (cdiv(count, sizes["HEIGHT"]),), {"A": g, "B": out[rows]}, {"OUT": means[rows]}, **sizes)
            both = q.new_empty(tiles.tokens, 2 * heads, tiles.k)
            reads = {"Q": q[rows], "GRAD": g, "LOG_SUMS": log_sums[rows], "MEANS": means[rows]}
            tiles.by_slots("logit_gradients", tiles.slots, reads, {"BOTH": both}, V=width, stop=width, scale=ctx.scale)
            tiles.weighted_keys(both, q_grad[rows])
            # As a key and as a value, in one GEMM. The rows of skipped tiles hold anything, and belong to no key.
            g = F.pad(g, (0, q.shape[2] - width)) if width < q.shape[2] else g
            key_rows = matmul(both.mT, torch.cat([q[rows], g], 1))
            ctx.gpu.add_rows(keys_grad, tiles.reads["SELECTION"].flatten(), key_rows.flatten(0, 1))
            del both, key_rows  # before the next run's are made
        sink_grad = None if sink is None else -((sink - log_sums).exp() * means).sum(0)
        return q_grad, keys_grad.to(ctx.keys_dtype), None, sink_grad, None, None, None, None


def indexer_kl(
    gpu: Gpu, inputs: Sequence[Tensor], selection: Tensor, targets: Tensor, counted: Tensor, grads: Sequence[Tensor]
) -> Tensor:
    """One run's loss. `inputs` are its queries, all keys and its head weights; the keys' `grads` are added to."""
    (q, keys, weights), (q_grad, keys_grad, weights_grad) = inputs, grads
    tokens, heads, width = q.shape
    most = 16 if q.itemsize == 4 or gpu.shared_memory < HOPPERS_SHARED_MEMORY else 128 if width <= TILE else 64
    step = _block(selection.shape[1], most)
    slots = _padded(selection, step)
    k = slots["SELECTION"].shape[1]
    losses, key_rows = weights.new_empty(tokens), q.new_empty(tokens * k, width)
    reads = {"Q": q, "KEYS": keys, "HEAD_WEIGHTS": weights, "COUNTED": counted, **slots}
    reads["TARGETS"] = F.pad(targets, (0, k - targets.shape[1]))
    writes = {"LOSSES": losses, "Q_GRAD": q_grad, "HEAD_WEIGHTS_GRAD": weights_grad, "KEY_ROWS": key_rows}
    sizes = {"K": k, "H": heads, "W": width, "HEADS": _block(heads, 256), "CHANNELS": _block(width, 256), "STEP": step}
    writes["SCORES"] = weights.new_empty(tokens, k)
    launch("selected_kl", (tokens,), reads, writes, **sizes, num_warps=8 if step == 128 else 4)
    gpu.add_rows(keys_grad, slots["SELECTION"].flatten(), key_rows)
    return losses.sum()
