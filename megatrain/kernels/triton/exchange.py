"""The kernels around the experts' all-to-all. `definitions/exchange.py` says what they compute.

Their inputs may be fields of a message, so each comes with the distance between its rows, as NAME_PITCH, and where
needed with that between its columns, as NAME_STEP. No two programs write to one place.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from megatrain.kernels.definitions import exchange

_NODE_VISITS, _CHOICES = tl.constexpr(exchange.NODE_VISITS), tl.constexpr(exchange.CHOICES)
_RANK_VISITS = tl.constexpr(exchange.RANK_VISITS)


@triton.jit
def _choices(start, T, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """A block of slots from token `start` on: its tokens [HEIGHT, 1], its choices [1, WIDTH], and its mask."""
    tokens, choices = start + tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    return tokens.to(tl.int64), choices, (tokens < T) & (choices < TOP_K)


@triton.jit
def _among(ids, first, count):
    """1 where an id is one of the `count` from `first` on, and 0 elsewhere."""
    return ((ids >= first) & (ids < first + count)).to(tl.int32)


@triton.jit(do_not_specialize=["T", "experts", "node_size"])
def count_visits(IDS, OUT, T, experts, node_size, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """One program for each rank, which has so many `experts`. It reads all of IDS [T, TOP_K]."""
    rank = tl.program_id(0)
    place = rank % node_size
    node_visits, rank_visits = tl.zeros((HEIGHT,), tl.int32), tl.zeros((HEIGHT,), tl.int32)
    rank_choices = tl.zeros((HEIGHT,), tl.int32)
    for start in range(0, T, HEIGHT):
        tokens, choices, inside = _choices(start, T, TOP_K, HEIGHT, WIDTH)
        ids = tl.load(IDS + tokens * TOP_K + choices, inside, -1).to(tl.int32)
        on_rank = _among(ids, rank * experts, experts)
        node_visits += tl.max(_among(ids, (rank - place) * experts, node_size * experts), 1)
        rank_visits += tl.max(on_rank, 1)
        rank_choices += tl.sum(on_rank, 1)
    columns = _RANK_VISITS + node_size
    tl.store(OUT + rank * columns + _NODE_VISITS, tl.sum(node_visits, 0))
    tl.store(OUT + rank * columns + _CHOICES, tl.sum(rank_choices, 0))
    total = tl.sum(rank_visits, 0)
    for neighbour in range(rank - place, rank - place + node_size):
        tl.store(OUT + neighbour * columns + _RANK_VISITS + place, total)


@triton.jit(do_not_specialize=["T", "first", "experts", "parts", "IDS_PITCH", "VISITS_PITCH", "VISITS_STEP"])
def place_visits(
    IDS, VISITS, ROW_OF_SLOT, T, first, experts, parts, IDS_PITCH, VISITS_PITCH, VISITS_STEP,
    TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One program for each peer numbers the visits to it. The first also marks the slots that belong to no peer."""
    peer = tl.program_id(0)
    earlier = tl.zeros((HEIGHT,), tl.int32)
    for start in range(0, parts * peer, HEIGHT):
        places = start + tl.arange(0, HEIGHT)
        pointers = VISITS + places % parts * VISITS_PITCH + places // parts * VISITS_STEP
        earlier += tl.load(pointers, places < parts * peer, 0)
    next_row = tl.sum(earlier, 0)
    for start in range(0, T, HEIGHT):
        tokens, choices, inside = _choices(start, T, TOP_K, HEIGHT, WIDTH)
        ids = tl.load(IDS + tokens * IDS_PITCH + choices, inside, -1).to(tl.int32)
        on_peer = _among(ids, first + peer * experts, experts) > 0
        first_choice = tl.min(tl.where(on_peer, choices, WIDTH), 1)
        visits = (first_choice < WIDTH).to(tl.int32)
        rows = next_row + tl.cumsum(visits, 0) - 1
        next_row += tl.sum(visits, 0)
        on_no_peer = _among(ids, first, tl.num_programs(0) * experts) == 0
        row_of_slot = tl.where(choices == first_choice[:, None], rows[:, None], -1)
        tl.store(ROW_OF_SLOT + tokens * TOP_K + choices, row_of_slot, inside & (on_peer | (on_no_peer & (peer == 0))))


@triton.jit
def _copy_to_rows(
    X, OUT, ROW_OF_SLOT, T, pitch, step, column,
    N: tl.constexpr, ROW_BYTES: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Reads WIDTH columns of this program's tokens in X [T, N], and writes them to each of their rows in OUT."""
    out_pitch: tl.constexpr = ROW_BYTES * 8 // OUT.dtype.element_ty.primitive_bitwidth
    tokens = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
    columns = column + tl.arange(0, WIDTH)[None, :]
    x = tl.load(X + tokens * pitch + columns * step, (tokens < T) & (columns < N)).to(OUT.dtype.element_ty)
    for choice in range(TOP_K):
        rows = tl.load(ROW_OF_SLOT + tokens * TOP_K + choice, tokens < T, -1)
        tl.store(OUT + rows * out_pitch + columns, x, (rows >= 0) & (columns < N))


@triton.jit
def _copy_narrow_field(
    X, OUT, ROW_OF_SLOT, T, pitch, step,
    N: tl.constexpr, ROW_BYTES: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    if X is not None:
        for column in range(0, N, 32):
            _copy_to_rows(X, OUT, ROW_OF_SLOT, T, pitch, step, column, N, ROW_BYTES, TOP_K, HEIGHT, 32)


@triton.jit(do_not_specialize=["T", "B_PITCH", "B_STEP", "C_PITCH", "C_STEP", "D_PITCH", "D_STEP"])
def pack(
    A, B, C, D, ROW_OF_SLOT, A_OUT, B_OUT, C_OUT, D_OUT, T, B_PITCH, B_STEP, C_PITCH, C_STEP, D_PITCH, D_STEP,
    A_PITCH: tl.constexpr, A_N: tl.constexpr, B_N: tl.constexpr, C_N: tl.constexpr, D_N: tl.constexpr,
    ROW_BYTES: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Copies one wide field, A, and up to three narrow ones into a message. Each token is read once.

    A program takes HEIGHT tokens and WIDTH columns of A. One that has A's first column also takes the narrow fields.
    """
    column = tl.program_id(1) * WIDTH
    _copy_to_rows(A, A_OUT, ROW_OF_SLOT, T, A_PITCH, 1, column, A_N, ROW_BYTES, TOP_K, HEIGHT, WIDTH)
    if column == 0:
        _copy_narrow_field(B, B_OUT, ROW_OF_SLOT, T, B_PITCH, B_STEP, B_N, ROW_BYTES, TOP_K, HEIGHT)
        _copy_narrow_field(C, C_OUT, ROW_OF_SLOT, T, C_PITCH, C_STEP, C_N, ROW_BYTES, TOP_K, HEIGHT)
        _copy_narrow_field(D, D_OUT, ROW_OF_SLOT, T, D_PITCH, D_STEP, D_N, ROW_BYTES, TOP_K, HEIGHT)


@triton.jit(do_not_specialize=["T", "first", "experts", "IDS_PITCH", "WEIGHTS_PITCH"])
def own_choices(
    IDS, WEIGHTS, OWN_IDS, OWN_WEIGHTS, T, first, experts, IDS_PITCH, WEIGHTS_PITCH,
    TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Takes HEIGHT tokens' ids and routing weights out of a message."""
    tokens, choices, inside = _choices(tl.program_id(0) * HEIGHT, T, TOP_K, HEIGHT, WIDTH)
    ids = tl.load(IDS + tokens * IDS_PITCH + choices, inside, -1)
    weights = tl.load(WEIGHTS + tokens * WEIGHTS_PITCH + choices, inside, 0.0)
    tl.store(OWN_IDS + tokens * TOP_K + choices, tl.where(_among(ids, first, experts) > 0, ids - first, -1), inside)
    tl.store(OWN_WEIGHTS + tokens * TOP_K + choices, weights, inside)
