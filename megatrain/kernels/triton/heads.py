"""The kernels that make latent attention's rotated heads from its projections, and their backward passes.

A program takes TOKENS tokens, and their H heads HEADS at a time, so its blocks are [TOKENS, HEADS, channels]. WIDTH is
a power of two that covers a head's plain channels and its values, and PAIRS one that covers its rotary pairs.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _load(X, present, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """COUNT channels from each pointer of X [tokens, heads, 1], followed by zeros up to WIDTH."""
    channels = tl.arange(0, WIDTH)[None, None, :]
    return tl.load(X + channels, present & (channels < COUNT), 0.0)


@triton.jit
def _store(X, x, present, COUNT: tl.constexpr):
    channels = tl.arange(0, x.shape[2])[None, None, :]
    tl.store(X + channels, x.to(X.dtype.element_ty), present & (channels < COUNT))


@triton.jit
def _load_pairs(X, present, ROPE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The first and the second channel of each rotary pair, in FP32."""
    if INTERLEAVED:
        x = _load(X, present, ROPE, 2 * PAIRS).to(tl.float32)
        first, second = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], PAIRS, 2)))
    else:
        first = _load(X, present, ROPE // 2, PAIRS).to(tl.float32)
        second = _load(X + ROPE // 2, present, ROPE // 2, PAIRS).to(tl.float32)
    return first, second


@triton.jit
def _store_turned(X, a, b, cos, sin, present, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Rotates the pairs (a, b), and stores them."""
    first, second = a * cos - b * sin, b * cos + a * sin
    if INTERLEAVED:
        _store(X, tl.reshape(tl.join(first, second), (a.shape[0], a.shape[1], 2 * a.shape[2])), present, ROPE)
    else:
        _store(X, first, present, ROPE // 2)
        _store(X + ROPE // 2, second, present, ROPE // 2)


@triton.jit
def _tokens(COS, SIN, T, ROPE: tl.constexpr, PAIRS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's tokens [TOKENS, 1, 1], which of them exist, and their angles' cosines and sines."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    cos = _load(COS + tokens * (ROPE // 2), tokens < T, ROPE // 2, PAIRS)
    sin = _load(SIN + tokens * (ROPE // 2), tokens < T, ROPE // 2, PAIRS)
    return tokens, tokens < T, cos, sin


@triton.jit(do_not_specialize=["T", "H"])
def assemble_heads(
    KV, K_ROPE, COS, SIN, Q, K, V, T, H, K_ROPE_PITCH: tl.constexpr,
    NOPE: tl.constexpr, ROPE: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Rotates Q [T, H, NOPE + ROPE] in place. K is KV's first NOPE channels and the rotated K_ROPE; V is the rest."""
    tokens, is_token, cos, sin = _tokens(COS, SIN, T, ROPE, PAIRS, TOKENS)
    key_a, key_b = _load_pairs(K_ROPE + tokens * K_ROPE_PITCH, is_token, ROPE, PAIRS, INTERLEAVED)
    for first in range(0, H, HEADS):
        heads = first + tl.arange(0, HEADS)[None, :, None]
        rows, present = tokens * H + heads, is_token & (heads < H)
        q_rope, k, kv = Q + rows * (NOPE + ROPE) + NOPE, K + rows * (NOPE + ROPE), KV + rows * (NOPE + V_DIM)
        a, b = _load_pairs(q_rope, present, ROPE, PAIRS, INTERLEAVED)
        k_nope, v = _load(kv, present, NOPE, WIDTH), _load(kv + NOPE, present, V_DIM, WIDTH)
        tl.debug_barrier()  # a thread overwrites channels of Q that other threads read
        _store_turned(q_rope, a, b, cos, sin, present, ROPE, False)
        _store(k, k_nope, present, NOPE)
        _store_turned(k + NOPE, key_a, key_b, cos, sin, present, ROPE, False)
        _store(V + rows * V_WIDTH, v, present, V_WIDTH)


@triton.jit(do_not_specialize=["T", "H"])
def assemble_heads_backward(
    K_GRAD, V_GRAD, COS, SIN, Q_GRAD, KV_GRAD, K_ROPE_GRAD, T, H,
    NOPE: tl.constexpr, ROPE: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Rotates Q_GRAD back in place, joins KV_GRAD, and sums the shared rotary key's gradient over the heads in FP32."""
    tokens, is_token, cos, sin = _tokens(COS, SIN, T, ROPE, PAIRS, TOKENS)
    key_a, key_b = tl.zeros((TOKENS, HEADS, PAIRS), tl.float32), tl.zeros((TOKENS, HEADS, PAIRS), tl.float32)
    for first in range(0, H, HEADS):
        heads = first + tl.arange(0, HEADS)[None, :, None]
        rows, present = tokens * H + heads, is_token & (heads < H)
        q_rope, k = Q_GRAD + rows * (NOPE + ROPE) + NOPE, K_GRAD + rows * (NOPE + ROPE)
        a, b = _load_pairs(q_rope, present, ROPE, PAIRS, False)
        k_a, k_b = _load_pairs(k + NOPE, present, ROPE, PAIRS, False)
        k_nope, v = _load(k, present, NOPE, WIDTH), _load(V_GRAD + rows * V_WIDTH, present, V_DIM, WIDTH)
        tl.debug_barrier()  # a thread overwrites channels of Q_GRAD that other threads read
        _store_turned(q_rope, a, b, cos, -sin, present, ROPE, INTERLEAVED)
        kv = KV_GRAD + rows * (NOPE + V_DIM)
        _store(kv, k_nope, present, NOPE)
        _store(kv + NOPE, v, present, V_DIM)
        key_a += k_a
        key_b += k_b
    a, b = tl.sum(key_a, 1, keep_dims=True), tl.sum(key_b, 1, keep_dims=True)
    _store_turned(K_ROPE_GRAD + tokens * ROPE, a, b, cos, -sin, is_token, ROPE, INTERLEAVED)
