"""The router's kernels: from logits to experts and routing weights and back, and the sort of slots by expert.

`definitions/routing.py` says what they compute, and what segments and parts are. A program of the router has one part:
HEIGHT tokens of one segment, with all their experts. Every sum has a fixed order, and no kernel uses an atomic.

The router's GEMMs run on BF16 tensor cores. So an FP32 operand is written as two BF16 *terms*, its rounded value and
what rounding left over, whose sum has 16 significant bits or more.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from megatrain.kernels.definitions import routing

_TINY = tl.constexpr(routing.TINY)
SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")
"""A kernel's SCORING is a place in this list."""
_SIGMOID, _SOFTMAX = tl.constexpr(0), tl.constexpr(1)
_NAN_KEY, _LOWEST_KEY = tl.constexpr(0x7FFFFFFF), tl.constexpr(-0x7FFFFFFF)  # the lowest is below that of -inf


@triton.jit
def _terms(x):
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def split_weight(W, TERMS, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """TERMS [3, SIZE]: the high term of W, its low term, and the high term again."""
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    high, low = _terms(tl.load(W + at, at < SIZE, 0.0))
    tl.store(TERMS + at, high, at < SIZE)
    tl.store(TERMS + at + SIZE, low, at < SIZE)
    tl.store(TERMS + at + SIZE + SIZE, high, at < SIZE)


@triton.jit
def _flip_negatives(bits):
    """Between a float's bits and its key, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(x):
    """An integer that orders as the float x does, with every NaN on top."""
    return tl.where(x != x, _NAN_KEY, _flip_negatives(x.to(tl.int32, bitcast=True)))


@triton.jit
def _ranks(keys, COUNT: tl.constexpr):
    """For keys [rows, columns]: 0, 1, ... at each row's COUNT largest, and -1 elsewhere. A tie goes to the left."""
    columns = tl.arange(0, keys.shape[1])[None, :]
    ranks = tl.full(keys.shape, -1, tl.int32)
    for rank in range(COUNT):
        is_top = keys == tl.max(keys, 1, keep_dims=True)
        taken = columns == tl.min(tl.where(is_top, columns, keys.shape[1]), 1, keep_dims=True)
        ranks = tl.where(taken, rank, ranks)
        keys = tl.where(taken, _LOWEST_KEY, keys)
    return ranks


@triton.jit
def _within_open_groups(keys, GROUPS: tl.constexpr, SPAN: tl.constexpr, OPEN: tl.constexpr, RANKED_BY: tl.constexpr):
    """Gives the key of -inf to the experts outside each row's OPEN best groups. A group takes up SPAN columns."""
    height: tl.constexpr = keys.shape[0]
    width: tl.constexpr = keys.shape[1]
    groups = keys.reshape(height, width // SPAN, SPAN)
    ratings = tl.max(groups, 2)
    if RANKED_BY == 2:
        is_top = groups == ratings[:, :, None]
        second = tl.where(tl.sum(is_top.to(tl.int32), 2) > 1, ratings, tl.max(tl.where(is_top, _LOWEST_KEY, groups), 2))
        best = _flip_negatives(ratings).to(tl.float32, bitcast=True)
        ratings = _key(best + _flip_negatives(second).to(tl.float32, bitcast=True))
    is_open = _ranks(tl.where(tl.arange(0, width // SPAN)[None, :] < GROUPS, ratings, _LOWEST_KEY), OPEN) >= 0
    closed = tl.minimum(groups, _key(tl.full((), float("-inf"), tl.float32)))
    return tl.where(is_open[:, :, None], groups, closed).reshape(height, width)


@triton.jit
def _tokens(segment_length, HEIGHT: tl.constexpr):
    """This program's tokens [HEIGHT, 1], and which of them lie within its segment."""
    program, parts = tl.program_id(0), (segment_length + HEIGHT - 1) // HEIGHT
    places = program % parts * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return (program // parts).to(tl.int64) * segment_length + places, places < segment_length


@triton.jit
def _sqrt_softplus(x):
    """log(1 + small) is corrected by as much as that sum was rounded, so the smallest scores keep their precision."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    log = tl.where(rounded == 0, small, tl.log(1 + small) * small / tl.where(rounded == 0, 1.0, rounded))
    return tl.sqrt_rn(tl.where(x > 0, x, 0.0) + log)


@triton.jit
def _sqrt_softplus_slope(score):
    """(1 − exp(−s²)) / 2s for the score s. Near 0, where the difference would cancel, it is the Taylor series."""
    y = score * score
    series = score * (1 + y * (-1 / 2 + y * (1 / 6 + y * (-1 / 24 + y * (1 / 120 + y * (-1 / 720))))))
    return 0.5 * tl.where(y < 0.25, series, (1 - tl.exp(-y)) / tl.maximum(score, 0.5))


@triton.jit
def _weight(score, total, factor, NORMALISES: tl.constexpr):
    """The routing weight of a chosen expert, where `total` is the sum of its token's chosen scores."""
    return (tl.div_rn(score, total + _TINY) if NORMALISES else score) * tl.cast(factor, tl.float32)


@triton.jit
def _by_expert(IDS, VALUES, tokens, present, experts, TOP_K: tl.constexpr):
    """[tokens, experts]: how often IDS [T, K] has each expert; and the sum of its VALUES [T, K]."""
    times = tl.zeros((tokens.shape[0], experts.shape[1]), tl.float32)
    total = times
    for choice in range(TOP_K):
        is_this = experts == tl.load(IDS + tokens * TOP_K + choice, present, -1).to(tl.int32)
        times += is_this.to(tl.float32)
        total += tl.where(is_this, tl.load(VALUES + tokens * TOP_K + choice, present, 0.0), 0.0)
    return times, total


@triton.jit(do_not_specialize=["segment_length"])
def route(
    LOGITS, BIAS, PADDING, ROUTING_WEIGHTS, EXPERT_IDS, SCORES, SHARES, COUNTS, segment_length, factor,
    E: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr, NORMALISES: tl.constexpr, IN_TERMS: tl.constexpr,
    GROUPS: tl.constexpr, OPEN: tl.constexpr, RANKED_BY: tl.constexpr, BIAS_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Routes one part. LOGITS is [T, E], or if IN_TERMS [T, 2, E]: the products with the weight's two terms."""
    tokens, present = _tokens(segment_length, HEIGHT)
    columns = tl.arange(0, WIDTH)[None, :]
    size: tl.constexpr = E // GROUPS
    if size == SPAN:
        experts, is_expert = columns, columns < E
    else:  # each group is padded to a power of two
        experts = columns // SPAN * size + columns % SPAN
        is_expert = (columns % SPAN < size) & (experts < E)
    inside = present & is_expert

    if IN_TERMS:
        high = LOGITS + tokens * (2 * E) + experts
        logits = tl.load(high, inside, 0.0) + tl.load(high + E, inside, 0.0)
    else:
        logits = tl.load(LOGITS + tokens * E + experts, inside, 0.0)
    logits = tl.where(is_expert, logits, float("-inf"))  # whose score is 0
    if SCORING == _SOFTMAX:
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = tl.div_rn(powers, tl.sum(powers, 1, keep_dims=True))
    elif SCORING == _SIGMOID:
        scores = tl.div_rn(1.0, 1 + tl.exp(-logits))
    else:
        scores = _sqrt_softplus(logits)
    tl.store(SCORES + tokens * E + experts, scores, inside)

    biased = scores + tl.load(BIAS + tokens * BIAS_STRIDE + experts, inside, 0.0)
    keys = tl.where(is_expert, _key(biased), _LOWEST_KEY)
    if GROUPS > 1:
        keys = _within_open_groups(keys, GROUPS, SPAN, OPEN, RANKED_BY)
    ranks = _ranks(keys, TOP_K)
    chosen = present & (ranks >= 0)
    times, total = chosen.to(tl.int32), tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True)
    tl.store(EXPERT_IDS + tokens * TOP_K + ranks, experts.to(tl.int64), chosen)
    tl.store(ROUTING_WEIGHTS + tokens * TOP_K + ranks, _weight(scores, total, factor, NORMALISES), chosen)

    if PADDING is not None:
        real, part = tl.load(PADDING + tokens, present, 1) == 0, tl.program_id(0).to(tl.int64)
        shares = tl.where(real, scores / (tl.sum(scores, 1, keep_dims=True) + _TINY), 0.0)
        tl.store(SHARES + part * E + experts, tl.sum(shares, 0, keep_dims=True), is_expert)
        unbiased = _ranks(tl.where(is_expert, _key(scores), _LOWEST_KEY), TOP_K) >= 0
        counts = COUNTS + part * (2 * E) + experts
        tl.store(counts, tl.sum(tl.where(real, times, 0), 0, keep_dims=True), is_expert)
        tl.store(counts + E, tl.sum((real & unbiased).to(tl.int32), 0, keep_dims=True), is_expert)


@triton.jit
def _through_shares(grad, scores, times):
    """The gradient of `scores`, from that of scores / the sum of their row, in which each counts so many `times`."""
    total = tl.sum(times * scores, 1, keep_dims=True) + _TINY
    return (grad - times * (tl.sum(grad * scores, 1, keep_dims=True) / total)) / total


@triton.jit(do_not_specialize=["segment_length"])
def route_backward(
    ROUTING_GRAD, SHARES_GRAD, PADDING, EXPERT_IDS, SCORES, LOGITS_GRAD, segment_length, factor,
    E: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr, NORMALISES: tl.constexpr, IN_TERMS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One part of the logits' gradient: [T, E], or if IN_TERMS [T, 3, E], its high term twice and then its low term."""
    tokens, present = _tokens(segment_length, HEIGHT)
    experts = tl.arange(0, WIDTH)[None, :]
    inside = present & (experts < E)
    scores = tl.load(SCORES + tokens * E + experts, inside, 0.0)
    times, grad = _by_expert(EXPERT_IDS, ROUTING_GRAD, tokens, present, experts, TOP_K)
    grad *= tl.cast(factor, tl.float32)
    if NORMALISES:
        grad = tl.where(times > 0, _through_shares(grad, tl.where(times > 0, scores, 0.0), times), 0.0)
    if SHARES_GRAD is not None:
        shares_grad = tl.load(SHARES_GRAD + tl.program_id(0).to(tl.int64) * E + experts, experts < E, 0.0)
        grad += tl.where(tl.load(PADDING + tokens, present, 1) == 0, _through_shares(shares_grad, scores, 1.0), 0.0)
    if SCORING == _SOFTMAX:
        grad = scores * (grad - tl.sum(grad * scores, 1, keep_dims=True))
    elif SCORING == _SIGMOID:
        grad = scores * (grad * (1 - scores))
    else:
        grad *= _sqrt_softplus_slope(scores)

    if IN_TERMS:
        high, low = _terms(grad)
        out = LOGITS_GRAD + tokens * (3 * E) + experts
        tl.store(out, high, inside)
        tl.store(out + E, high, inside)
        tl.store(out + 2 * E, low, inside)
    else:
        tl.store(LOGITS_GRAD + tokens * E + experts, grad, inside)


# The sort is a counting sort. Each program has a run of `steps` × HEIGHT slots, in both kernels.


@triton.jit
def _one_hot(EXPERT_IDS, step, steps, slot_count, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The slots [HEIGHT] of one step, and [HEIGHT, WIDTH] with a 1 at each slot's expert."""
    slots = (tl.program_id(0).to(tl.int64) * steps + step) * HEIGHT + tl.arange(0, HEIGHT)
    expert_ids = tl.load(EXPERT_IDS + slots, slots < slot_count, -1).to(tl.int32)
    return slots, (expert_ids[:, None] == tl.arange(0, WIDTH)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["slot_count", "row_count", "steps"])
def count_slots(
    EXPERT_IDS, RUN_COUNTS, SLOT_OF_ROW, slot_count, row_count, steps, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    """RUN_COUNTS [runs, WIDTH]: each expert's slots in each run. It also marks every row as padding."""
    run = tl.program_id(0)
    counts = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for step in range(steps):
        counts += _one_hot(EXPERT_IDS, step, steps, slot_count, HEIGHT, WIDTH)[1]
    tl.store(RUN_COUNTS + run * WIDTH + tl.arange(0, WIDTH), tl.sum(counts, 0))
    for first in range(run * 1024, row_count, tl.num_programs(0) * 1024):
        rows = first + tl.arange(0, 1024)
        tl.store(SLOT_OF_ROW + rows, -1, rows < row_count)


@triton.jit(do_not_specialize=["slot_count", "row_count", "steps"])
def place_slots(
    EXPERT_IDS, RUN_COUNTS, STARTS, COUNTS, SLOT_OF_ROW, ROW_OF_SLOT, EXPERT_OF_TILE, slot_count, row_count, steps,
    E: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Fills in `Groups`. A slot's row is its expert's first, plus the number of that expert's slots before it."""
    run, runs, down, experts = tl.program_id(0), tl.num_programs(0), tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    counts, earlier = tl.zeros((WIDTH,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, runs, HEIGHT):
        others = (first + down)[:, None]
        run_counts = tl.load(RUN_COUNTS + others * WIDTH + experts[None, :], others < runs, 0)
        counts += tl.sum(run_counts, 0)
        earlier += tl.sum(tl.where(others < run, run_counts, 0), 0)
    padded = (counts + 127) // 128 * 128
    ends = tl.cumsum(padded, 0)
    if run == 0:
        tl.store(STARTS, 0)
        tl.store(STARTS + 1 + experts, ends, experts < E)
        tl.store(COUNTS + experts, counts, experts < E)
    for first in range(run * HEIGHT, row_count // 128, runs * HEIGHT):
        tiles = first + down
        passed = tl.sum((ends[None, :] <= tiles[:, None] * 128).to(tl.int32), 1)
        tl.store(EXPERT_OF_TILE + tiles, tl.minimum(passed, E), tiles < row_count // 128)

    next_rows = ends - padded + earlier
    for step in range(steps):
        slots, one_hot = _one_hot(EXPERT_IDS, step, steps, slot_count, HEIGHT, WIDTH)
        rows = tl.sum(one_hot * (next_rows[None, :] + tl.cumsum(one_hot, 0)), 1) - 1  # -1 if it has no expert
        tl.store(ROW_OF_SLOT + slots, rows, slots < slot_count)
        tl.store(SLOT_OF_ROW + rows, slots, (rows >= 0) & (rows < row_count))
        next_rows += tl.sum(one_hot, 0)
