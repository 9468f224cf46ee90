"""The kernels of the cross-entropy, on a chunk of FP32 logits.

`cross_entropy` holds a token's whole row in registers, and so reads the logits once. A longer row, or one that is
spread over several ranks, takes two passes: `softmax_stats`, then `softmax_gradient`.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def cross_entropy(LOGITS, TARGETS, WEIGHTS, Z_WEIGHT, SCORES, GRAD, N: tl.constexpr, WIDTH: tl.constexpr):
    """One token's scores and, if GRAD is given, its logits' gradient. WIDTH is at least N."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    target = tl.load(TARGETS + row).to(tl.int32)
    found = tl.load(LOGITS + row * N + target, target >= 0, float("-inf"))
    logits = tl.load(LOGITS + row * N + columns, columns < N, float("-inf"))
    rival = tl.max(tl.where(columns == target, float("-inf"), logits), 0)
    top = tl.maximum(found, rival)
    powers = tl.exp(logits - top)
    total = tl.sum(powers, 0)
    lse = top + tl.log(total)
    tl.store(SCORES + row * 3, tl.where(target >= 0, lse - found, 0.0))
    tl.store(SCORES + row * 3 + 1, tl.where(found > rival, 1.0, 0.0))
    tl.store(SCORES + row * 3 + 2, tl.where(target >= 0, lse * lse, 0.0))
    if GRAD is not None:
        weight = tl.load(WEIGHTS + row)
        grad = powers * (_softmax_weight(weight, lse, Z_WEIGHT) / total)
        grad = tl.where(columns == target, grad - weight, grad)
        tl.store(GRAD + row * N + columns, grad.to(GRAD.dtype.element_ty), columns < N)


@triton.jit
def softmax_stats(LOGITS, TARGETS, STATS, N: tl.constexpr, WIDTH: tl.constexpr):
    """An online softmax over one row: the running sum is rescaled whenever the running maximum grows."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(TARGETS + row).to(tl.int32)
    found = tl.load(LOGITS + row * N + target, target >= 0, float("-inf"))
    rival = tl.full((), float("-inf"), tl.float32)
    top, total = found, tl.zeros((WIDTH,), tl.float32)
    for start in tl.range(0, N, WIDTH, num_stages=3):
        columns = start + tl.arange(0, WIDTH)
        logits = tl.load(LOGITS + row * N + columns, columns < N, float("-inf"))
        rival = tl.maximum(rival, tl.max(tl.where(columns == target, float("-inf"), logits), 0))
        grown = tl.maximum(top, rival)
        total = total * tl.exp(top - grown) + tl.exp(logits - grown)
        top = grown
    tl.store(STATS + row * 3, found)
    tl.store(STATS + row * 3 + 1, rival)
    tl.store(STATS + row * 3 + 2, tl.sum(total, 0))


@triton.jit
def softmax_gradient(LOGITS, TARGETS, LSE, WEIGHTS, Z_WEIGHT, GRAD, N: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH columns of one token's gradient."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    lse, weight = tl.load(LSE + row), tl.load(WEIGHTS + row)
    softmax = tl.exp(tl.load(LOGITS + row * N + columns, columns < N, float("-inf")) - lse)
    grad = softmax * _softmax_weight(weight, lse, Z_WEIGHT)
    grad = tl.where(columns == tl.load(TARGETS + row), grad - weight, grad)
    tl.store(GRAD + row * N + columns, grad.to(GRAD.dtype.element_ty), columns < N)


@triton.jit
def _softmax_weight(weight, lse, Z_WEIGHT):
    """The factor of a token's softmax in its gradient. The z-loss, lse², has the gradient 2 * lse * softmax."""
    return weight * (1 + 2 * tl.load(Z_WEIGHT) * lse)
