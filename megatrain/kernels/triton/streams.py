"""The Triton kernels that weight and sum a token's streams, and their launches. `kernels/streams.py` defines them.

A program takes one token, so every sum has a fixed order. Its N streams of D channels are a block [SPAN, WIDTH], where
SPAN is a power of two that covers N, and a loop takes WIDTH channels at a time. A kernel that passes over a token
twice finds it in the cache the second time. The gates are a block [SPAN, 1], or [SPAN, SPAN] for the matrix.

The gates' projection is a torch GEMM. As in the router's, BF16 streams meet an FP32 weight as two BF16 terms.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain.kernels.matmul import matmul_into
from megatrain.kernels.triton.backend.linear import _next_power_of_two
from megatrain.kernels.triton.backend.routing import _ceil_div, _split
from megatrain.kernels.triton.launch import add_layer_kernels, launch
from megatrain.kernels.triton.routing import _terms

_POOLED_AT_ONCE = 8  # tokens that share a row of the query's gradient


@triton.jit
def _load(X, stream, columns, N: tl.constexpr, D: tl.constexpr):
    """These channels of one stream, or of a column of streams, from a token's row at X. In FP32."""
    return tl.load(X + stream * D + columns, (stream < N) & (columns < D), 0.0).to(tl.float32)


@triton.jit
def _store(X, x, stream, columns, N: tl.constexpr, D: tl.constexpr):
    tl.store(X + stream * D + columns, x.to(X.dtype.element_ty), (stream < N) & (columns < D))


@triton.jit
def _column(matrix, j):
    return tl.sum(tl.where(tl.arange(0, matrix.shape[1])[None, :] == j, matrix, 0.0), 1, keep_dims=True)


@triton.jit
def _project(PRODUCTS, PROJECTED, BASE, scale, rstd, gates, present, G: tl.constexpr, IN_TERMS: tl.constexpr):
    """The logits of these gates. Their projections are stored for backward."""
    product = tl.load(PRODUCTS + gates, present, 0.0)
    if IN_TERMS:
        product += tl.load(PRODUCTS + G + gates, present, 0.0)
    tl.store(PROJECTED + gates, product * rstd, present)
    return product * rstd * scale + tl.load(BASE + gates, present, 0.0)


@triton.jit
def _row_softmax(logits, present):
    logits = tl.where(present, logits, -3e38)
    shares = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return tl.where(present, shares / tl.sum(shares, 1, keep_dims=True), 0.0)


@triton.jit(do_not_specialize=["rounds"])
def gate_streams(
    STREAMS, PRODUCTS, BASE, SCALE, X, MIXED, POST, PROJECTED, RSTD, MATRIX, DIVISORS, rounds, eps, norm_eps,
    N: tl.constexpr, D: tl.constexpr, G: tl.constexpr, IN_TERMS: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """All of the operation but its GEMM, whose result is PRODUCTS [T, G], or [T, 2·G] for a weight IN_TERMS."""
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    i, j = tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    STREAMS += token * N * D
    PRODUCTS += token * G * (1 + IN_TERMS)
    PROJECTED += token * G
    squares = tl.zeros((SPAN, WIDTH), tl.float32)
    for first in range(0, D, WIDTH):
        values = _load(STREAMS, i, first + channels, N, D)
        squares += values * values
    rstd = 1 / tl.sqrt_rn(tl.sum(squares) / (N * D) + norm_eps)
    tl.store(RSTD + token, rstd)

    pre = tl.sigmoid(_project(PRODUCTS, PROJECTED, BASE, tl.load(SCALE), rstd, i, i < N, G, IN_TERMS)) + eps
    if MIXED is not None:
        logits = _project(PRODUCTS, PROJECTED, BASE, tl.load(SCALE + 1), rstd, N + i, i < N, G, IN_TERMS)
        tl.store(POST + token * N + i, 2 * tl.sigmoid(logits), i < N)
        present, cells = (i < N) & (j < N), i * N + j
        square = _project(PRODUCTS, PROJECTED, BASE, tl.load(SCALE + 2), rstd, 2 * N + cells, present, G, IN_TERMS)
        matrix = tl.where(present, _row_softmax(square, present) + eps, 0.0)
        DIVISORS += token * (2 * rounds - 1) * N
        for turn in range(rounds):
            if turn > 0:
                by_row = tl.sum(matrix, 1, keep_dims=True) + eps
                tl.store(DIVISORS + (2 * turn - 1) * N + i, by_row, i < N)
                matrix /= by_row
            by_column = tl.sum(matrix, 0, keep_dims=True) + eps
            tl.store(DIVISORS + 2 * turn * N + j, by_column, j < N)
            matrix /= by_column
        tl.store(MATRIX + token * N * N + cells, matrix, present)

    for first in range(0, D, WIDTH):
        columns = first + channels
        values = _load(STREAMS, i, columns, N, D)
        _store(X + token * D, tl.sum(pre * values, 0, keep_dims=True), 0, columns, 1, D)
        if MIXED is not None:
            for stream in tl.static_range(N):
                mixed = tl.sum(_column(matrix, stream) * values, 0, keep_dims=True)
                _store(MIXED + token * N * D, mixed, stream, columns, N, D)


@triton.jit
def _logits(PROJECTED, BASE, scale, gates, present):
    return tl.load(PROJECTED + gates, present, 0.0) * scale + tl.load(BASE + gates, present, 0.0)


@triton.jit
def _through_logits(
    grad, PROJECTED, SCALE, PRODUCT_GRAD, SMALL_GRADS, rstd, sort, gates, present,
    G: tl.constexpr, IN_TERMS: tl.constexpr,
):  # fmt: skip
    """Stores the gradients that follow from that of one sort of logits, and returns their part of the norm's."""
    scale, grad = tl.load(SCALE + sort), tl.where(present, grad, 0.0)
    scale_grad = tl.sum(grad * tl.load(PROJECTED + gates, present, 0.0))
    tl.store(SMALL_GRADS + gates, grad, present)
    tl.store(SMALL_GRADS + G + sort, scale_grad)
    if IN_TERMS:
        high, low = _terms(grad * scale * rstd)
        tl.store(PRODUCT_GRAD + gates, high, present)
        tl.store(PRODUCT_GRAD + G + gates, high, present)
        tl.store(PRODUCT_GRAD + 2 * G + gates, low, present)
    else:
        tl.store(PRODUCT_GRAD + gates, grad * scale * rstd, present)
    return scale_grad * scale


@triton.jit(do_not_specialize=["rounds"])
def gate_streams_backward(
    X_GRAD, MIXED_GRAD, POST_GRAD, STREAMS, BASE, SCALE, PROJECTED, RSTD, MATRIX, DIVISORS,
    GRAD, PRODUCT_GRAD, SMALL_GRADS, rounds, eps,
    N: tl.constexpr, D: tl.constexpr, G: tl.constexpr, IN_TERMS: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """GRAD is the streams' gradient but for the GEMM's part. SMALL_GRADS [T, G + sorts] are the base's and scales'."""
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    i, j = tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    STREAMS += token * N * D
    X_GRAD += token * D
    PROJECTED += token * G
    PRODUCT_GRAD += token * G * (1 + 2 * IN_TERMS)
    SMALL_GRADS += token * (G + (1 if MIXED_GRAD is None else 3))
    pre_grad, matrix_grad = tl.zeros((SPAN, 1), tl.float32), tl.zeros((SPAN, SPAN), tl.float32)
    for first in range(0, D, WIDTH):
        columns = first + channels
        values = _load(STREAMS, i, columns, N, D)
        pre_grad += tl.sum(values * _load(X_GRAD, 0, columns, 1, D), 1, keep_dims=True)
        if MIXED_GRAD is not None:
            for stream in tl.static_range(N):
                dots = tl.sum(values * _load(MIXED_GRAD + token * N * D, stream, columns, N, D), 1, keep_dims=True)
                matrix_grad += tl.where(j == stream, dots, 0.0)

    rstd, pre = tl.load(RSTD + token), tl.sigmoid(_logits(PROJECTED, BASE, tl.load(SCALE), i, i < N))
    pre_grad *= pre * (1 - pre)
    total = _through_logits(pre_grad, PROJECTED, SCALE, PRODUCT_GRAD, SMALL_GRADS, rstd, 0, i, i < N, G, IN_TERMS)
    if MIXED_GRAD is not None:
        post = tl.sigmoid(_logits(PROJECTED, BASE, tl.load(SCALE + 1), N + i, i < N))
        post_grad = 2 * post * (1 - post) * tl.load(POST_GRAD + token * N + i, i < N, 0.0)
        total += _through_logits(
            post_grad, PROJECTED, SCALE, PRODUCT_GRAD, SMALL_GRADS, rstd, 1, N + i, i < N, G, IN_TERMS
        )
        present, cells = (i < N) & (j < N), i * N + j
        matrix = tl.load(MATRIX + token * N * N + cells, present, 0.0)
        undone = matrix
        DIVISORS += token * (2 * rounds - 1) * N
        for back in range(rounds):
            turn = rounds - 1 - back
            by_column = tl.load(DIVISORS + 2 * turn * N + j, j < N, 1.0)
            matrix_grad = (matrix_grad - tl.sum(matrix_grad * undone, 0, keep_dims=True)) / by_column
            undone *= by_column
            if turn > 0:
                by_row = tl.load(DIVISORS + (2 * turn - 1) * N + i, i < N, 1.0)
                matrix_grad = (matrix_grad - tl.sum(matrix_grad * undone, 1, keep_dims=True)) / by_row
                undone *= by_row
        shares = _row_softmax(_logits(PROJECTED, BASE, tl.load(SCALE + 2), 2 * N + cells, present), present)
        matrix_grad = shares * (matrix_grad - tl.sum(matrix_grad * shares, 1, keep_dims=True))
        total += _through_logits(
            matrix_grad, PROJECTED, SCALE, PRODUCT_GRAD, SMALL_GRADS, rstd, 2, 2 * N + cells, present, G, IN_TERMS
        )

    through_norm = total * rstd * rstd / (N * D)
    for first in range(0, D, WIDTH):
        columns = first + channels
        grad = (pre + eps) * _load(X_GRAD, 0, columns, 1, D) - through_norm * _load(STREAMS, i, columns, N, D)
        if MIXED_GRAD is not None:
            for stream in tl.static_range(N):
                grad += _column(matrix, stream) * _load(MIXED_GRAD + token * N * D, stream, columns, N, D)
        _store(GRAD + token * N * D, grad, i, columns, N, D)


@triton.jit
def _update(FIRST, SECOND, token, columns, D: tl.constexpr):
    update = _load(FIRST + token * D, 0, columns, 1, D)
    if SECOND is not None:
        update += _load(SECOND + token * D, 0, columns, 1, D)
    return update


@triton.jit
def add_to_streams(
    STREAMS, WEIGHTS, FIRST, SECOND, OUT, SUMS,
    N: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """OUT = STREAMS + WEIGHTS ⊗ (FIRST + SECOND), and each token's sum of it."""
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[:, None]
    weights, sums = tl.load(WEIGHTS + token * N + i, i < N, 0.0), tl.zeros((SPAN, WIDTH), tl.float32)
    for first in range(0, D, WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        total = _load(STREAMS + token * N * D, i, columns, N, D) + weights * _update(FIRST, SECOND, token, columns, D)
        _store(OUT + token * N * D, total, i, columns, N, D)
        sums += total.to(OUT.dtype.element_ty).to(tl.float32)
    tl.store(SUMS + token, tl.sum(sums))


@triton.jit
def add_to_streams_backward(
    GRAD, WEIGHTS, FIRST, SECOND, WEIGHTS_GRAD, UPDATE_GRAD,
    N: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[:, None]
    weights, products = tl.load(WEIGHTS + token * N + i, i < N, 0.0), tl.zeros((SPAN, WIDTH), tl.float32)
    for first in range(0, D, WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        grad = _load(GRAD + token * N * D, i, columns, N, D)
        products += grad * _update(FIRST, SECOND, token, columns, D)
        _store(UPDATE_GRAD + token * D, tl.sum(weights * grad, 0, keep_dims=True), 0, columns, 1, D)
    tl.store(WEIGHTS_GRAD + token * N + i, tl.sum(products, 1, keep_dims=True), i < N)


# In the two kernels of pooling, WIDTH covers all D channels, and the loop takes a token's vectors one at a time.


@triton.jit
def _vector(LAST, OTHERS, token, place, others, D: tl.constexpr):
    """Where a token's vector begins: one of so many `others`, or after those the last."""
    start = LAST + token * D
    if OTHERS is not None:  # noqa: SIM102  (the first test is made in compiling)
        if place < others:
            start = OTHERS + (token * others + place) * D
    return start


@triton.jit(do_not_specialize=["others"])
def pool_streams(LAST, OTHERS, QUERY, OUT, STATISTICS, others, eps, D: tl.constexpr, WIDTH: tl.constexpr):
    """It reads each vector once, and rescales the sum whenever it meets a higher score."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    query, pooled = _load(QUERY, 0, columns, 1, D), tl.zeros((WIDTH,), tl.float32)
    highest, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    STATISTICS += token * 2 * (others + 1)
    for place in range(others + 1):
        values = _load(_vector(LAST, OTHERS, token, place, others, D), 0, columns, 1, D)
        rstd = 1 / tl.sqrt_rn(tl.sum(values * values) / D + eps)
        score = tl.sum(values * query) * rstd
        tl.store(STATISTICS + place, score)
        tl.store(STATISTICS + others + 1 + place, rstd)
        higher = tl.maximum(highest, score)
        shrink, share = tl.exp(highest - higher), tl.exp(score - higher)
        pooled, total, highest = pooled * shrink + share * values, total * shrink + share, higher
    _store(OUT + token * D, pooled / total, 0, columns, 1, D)


@triton.jit
def _pooled_gradient(X, GIVEN, OUT, at, grad, query, columns, share, product_grad, through_norm, D: tl.constexpr):
    """Stores the gradient of the vector that begins `at`, and returns its part of the query's."""
    values = _load(X + at, 0, columns, 1, D)
    total = share * grad + product_grad * query - through_norm * values
    if GIVEN is not None:
        total += _load(GIVEN + at, 0, columns, 1, D)
    _store(OUT + at, total, 0, columns, 1, D)
    return product_grad * values


@triton.jit
def _item(vector, place):
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == place, vector, 0.0))


@triton.jit(do_not_specialize=["T", "others"])
def pool_streams_backward(
    GRAD, LAST, OTHERS, QUERY, STATISTICS, GIVEN_LAST, GIVEN_OTHERS, LAST_GRAD, OTHERS_GRAD, QUERY_GRAD, T, others,
    D: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    """The gradients of HEIGHT tokens' vectors, and their part of the query's in QUERY_GRAD [programs, D]."""
    program, columns, places = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, SPAN)
    query, query_grad = _load(QUERY, 0, columns, 1, D), tl.zeros((WIDTH,), tl.float32)
    for token in range(program * HEIGHT, tl.minimum(program * HEIGHT + HEIGHT, T)):
        grad, dots = _load(GRAD + token * D, 0, columns, 1, D), tl.zeros((SPAN,), tl.float32)
        for place in range(others + 1):
            dot = tl.sum(grad * _load(_vector(LAST, OTHERS, token, place, others, D), 0, columns, 1, D))
            dots = tl.where(places == place, dot, dots)
        statistics, present = STATISTICS + token * 2 * (others + 1) + places, places <= others
        scores, rstd = tl.load(statistics, present, -3e38), tl.load(statistics + others + 1, present, 0.0)
        shares = tl.exp(scores - tl.max(scores))
        shares /= tl.sum(shares)
        product_grads = shares * (dots - tl.sum(dots * shares)) * rstd
        through_norm = product_grads * scores * rstd / D
        if OTHERS is not None:
            for place in range(others):
                query_grad += _pooled_gradient(
                    OTHERS, GIVEN_OTHERS, OTHERS_GRAD, (token * others + place) * D, grad, query, columns,
                    _item(shares, place), _item(product_grads, place), _item(through_norm, place), D,
                )  # fmt: skip
        query_grad += _pooled_gradient(
            LAST, GIVEN_LAST, LAST_GRAD, token * D, grad, query, columns,
            _item(shares, others), _item(product_grads, others), _item(through_norm, others), D,
        )  # fmt: skip
    _store(QUERY_GRAD + program * D, query_grad, 0, columns, 1, D)


add_layer_kernels(
    gate_streams, gate_streams_backward, add_to_streams, add_to_streams_backward, pool_streams, pool_streams_backward
)


def launch_gate_streams(streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: Sequence[Any]) -> Any:
    """The fields of a `Gated`, from those of a `GateRule`."""
    (tokens, width), gates, (n, rounds, eps, norm_eps) = streams.shape, weight.shape[0], rule
    if in_terms := streams.dtype == torch.bfloat16:
        products = matmul_into(weight.new_empty(tokens, 2 * gates), streams, _split(weight)[: 2 * gates].T)
    else:
        products = streams @ weight.T
    mixes, new = gates > n, weight.new_empty
    out = (
        streams.new_empty(tokens, width // n),
        streams.new_empty(tokens, width) if mixes else None,
        new(tokens, n) if mixes else None,
        new(tokens, gates),
        new(tokens, 1),
        new(tokens, n, n) if mixes else None,
        new(tokens, 2 * rounds - 1, n) if mixes else None,
    )
    reads = {"STREAMS": streams, "PRODUCTS": products, "BASE": base, "SCALE": scale}
    writes = dict(zip(("X", "MIXED", "POST", "PROJECTED", "RSTD", "MATRIX", "DIVISORS"), out, strict=True))
    numbers = {"rounds": rounds, "eps": eps, "norm_eps": norm_eps, "G": gates, "IN_TERMS": in_terms}
    launch("gate_streams", (tokens,), reads, writes, **numbers, **_blocks(n, width))
    return out


def launch_gate_streams_backward(grads: Sequence[Any], saved: Sequence[Any], rule: Sequence[Any]) -> Any:
    """The gradients of the streams, the weight, the base and the scales."""
    (x_grad, mixed_grad, post_grad), (n, rounds, eps, _) = grads, rule
    streams, weight, base, scale, projected, rstd, matrix, divisors = saved
    (tokens, width), gates, in_terms = streams.shape, weight.shape[0], streams.dtype == torch.bfloat16
    grad, product_grad = streams.new_empty(tokens, width), streams.new_empty(tokens, gates * (3 if in_terms else 1))
    small_grads = weight.new_empty(tokens, gates + scale.shape[0])
    reads = {"X_GRAD": x_grad, "MIXED_GRAD": mixed_grad, "POST_GRAD": post_grad, "STREAMS": streams, "BASE": base}
    reads |= {"SCALE": scale, "PROJECTED": projected, "RSTD": rstd, "MATRIX": matrix, "DIVISORS": divisors}
    writes = {"GRAD": grad, "PRODUCT_GRAD": product_grad, "SMALL_GRADS": small_grads}
    numbers = {"rounds": rounds, "eps": eps, "G": gates, "IN_TERMS": in_terms}
    launch("gate_streams_backward", (tokens,), reads, writes, **numbers, **_blocks(n, width))
    base_grad, scale_grad = small_grads[:, :gates].sum(0), small_grads[:, gates:].sum(0)
    grad = matmul_into(grad, product_grad, _split(weight) if in_terms else weight, accumulate=True)
    if not in_terms:
        return grad, product_grad.T @ streams, base_grad, scale_grad
    by_term = matmul_into(weight.new_empty(2 * gates, width), product_grad[:, gates:].T, streams)
    return grad, by_term[:gates] + by_term[gates:], base_grad, scale_grad


def launch_add_to_streams(
    streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The new streams, and each token's sum of them."""
    tokens, width = streams.shape
    total, sums = streams.new_empty(tokens, width), weights.new_empty(tokens)
    reads = {"STREAMS": streams, "WEIGHTS": weights, "FIRST": first, "SECOND": second}
    launch("add_to_streams", (tokens,), reads, {"OUT": total, "SUMS": sums}, **_blocks(weights.shape[1], width))
    return total, sums


def launch_add_to_streams_backward(
    grad: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the weights, and of either addend."""
    (tokens, width), n = grad.shape, weights.shape[1]
    weights_grad, update_grad = weights.new_empty(tokens, n), first.new_empty(first.shape)
    reads = {"GRAD": grad, "WEIGHTS": weights, "FIRST": first, "SECOND": second}
    writes = {"WEIGHTS_GRAD": weights_grad, "UPDATE_GRAD": update_grad}
    launch("add_to_streams_backward", (tokens,), reads, writes, **_blocks(n, width))
    return weights_grad, update_grad


def launch_pool_streams(last: Tensor, others: Tensor | None, query: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The pooled vector, and the statistics for backward."""
    (tokens, width), numbers = last.shape, _whole_rows(last, others)
    pooled, statistics = last.new_empty(tokens, width), query.new_empty(tokens, 2, numbers["others"] + 1)
    reads, writes = {"LAST": last, "OTHERS": others, "QUERY": query}, {"OUT": pooled, "STATISTICS": statistics}
    if others is None:  # Triton 3.6 would spill. Elsewhere the higher limit would leave room for fewer programs.
        numbers["maxnreg"] = 128
    launch("pool_streams", (tokens,), reads, writes, eps=eps, **numbers)
    return pooled, statistics


def launch_pool_streams_backward(given: Sequence[Any], saved: Sequence[Any]) -> Any:
    """The gradients of `last`, `others` and the query."""
    (grad, last_grad, others_grad), (last, others, query, statistics) = given, saved
    (tokens, width), numbers = last.shape, _whole_rows(last, others)
    programs = _ceil_div(tokens, _POOLED_AT_ONCE)
    grads = last.new_empty(last.shape), None if others is None else others.new_empty(others.shape)
    query_grad_by_program = query.new_empty(programs, width)
    reads = {"GRAD": grad, "LAST": last, "OTHERS": others, "QUERY": query, "STATISTICS": statistics}
    reads |= {"GIVEN_LAST": last_grad, "GIVEN_OTHERS": others_grad}
    writes = {"LAST_GRAD": grads[0], "OTHERS_GRAD": grads[1], "QUERY_GRAD": query_grad_by_program}
    numbers |= {"T": tokens, "SPAN": max(16, _next_power_of_two(numbers["others"] + 1)), "HEIGHT": _POOLED_AT_ONCE}
    launch("pool_streams_backward", (programs,), reads, writes, **numbers)
    return *grads, query_grad_by_program.sum(0)


def _blocks(n: int, width: int) -> dict[str, int]:
    """For rows of n streams. Each thread gets 8 channels of every stream, so sums over streams stay in a thread."""
    channels = min(1024, _next_power_of_two(width // n))
    return {"N": n, "D": width // n, "SPAN": _next_power_of_two(n), "WIDTH": channels, "num_warps": 4}


def _whole_rows(last: Tensor, others: Tensor | None) -> dict[str, int]:
    width, block = last.shape[1], _next_power_of_two(last.shape[1])
    count = 0 if others is None else others.shape[1] // width
    return {"others": count, "D": width, "WIDTH": block, "num_warps": min(16, max(1, block // 256))}
