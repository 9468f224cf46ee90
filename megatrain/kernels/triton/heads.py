"""The kernels that make attention's rotated heads from its projections, and their backward passes.

A program of `assemble_heads` takes TOKENS tokens, and their H heads HEADS at a time, so its blocks are [TOKENS, HEADS,
channels]. WIDTH is a power of two that covers a head's plain channels and its values, and PAIRS one that covers its
rotary pairs. A program of `split_heads` takes one head of TOKENS tokens, as a block [TOKENS, WIDTH].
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


@triton.jit
def _one_head(T, H, G, D: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    """This program's head among the H + 2G, its tokens [TOKENS, 1], its channels [1, WIDTH], and which exist.

    Neighbouring programs have the same tokens, and so find those tokens' angles in the cache.
    """
    head, block = tl.program_id(0) % (H + 2 * G), tl.program_id(0) // (H + 2 * G)
    tokens, channels = block.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, WIDTH)[None, :]
    return head, tokens, channels, (tokens < T) & (channels < D)


@triton.jit
def _turns(COS, SIN, tokens, channels, present, ROPE: tl.constexpr):
    """Each channel's partner in the rotation, and the factors on the channel and on its partner."""
    is_first, is_rotary = channels < ROPE // 2, channels < ROPE
    partners = tl.where(is_first, channels + ROPE // 2, tl.where(is_rotary, channels - ROPE // 2, channels))
    angles = tokens * (ROPE // 2) + tl.where(is_first, channels, channels - ROPE // 2)
    cos, sin = tl.load(COS + angles, present & is_rotary, 1.0), tl.load(SIN + angles, present & is_rotary, 0.0)
    return partners, cos, tl.where(is_first, -sin, sin)


@triton.jit
def _biased(X, BIAS, head, channels, present, D: tl.constexpr):
    x = tl.load(X + channels, present, 0.0).to(tl.float32)
    if BIAS is not None:
        x += tl.load(BIAS + head * D + channels, channels < D, 0.0)
    return x


@triton.jit
def _mean(x, GIVEN, tokens, T, is_key, D: tl.constexpr):
    """The mean over the head, unless GIVEN [T, 2] has the means over all queries and over all keys."""
    if GIVEN is not None:
        mean = tl.load(GIVEN + 2 * tokens + is_key.to(tl.int32), tokens < T, 0.0)
    else:
        mean = tl.sum(x, 1, keep_dims=True) / D
    return mean


@triton.jit(do_not_specialize=["T", "H", "G"])
def split_heads(
    QKV, BIAS, GAIN, MEAN_SQUARES, COS, SIN, Q, K, V, T, H, G, eps,
    D: tl.constexpr, ROPE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Q [T, H, D], K and V [T, G, D] from QKV [T, H + 2G, D]: biased, and but for V normalised and rotated."""
    head, tokens, channels, present = _one_head(T, H, G, D, TOKENS, WIDTH)
    rows = QKV + (tokens * (H + 2 * G) + head) * D
    x = _biased(rows, BIAS, head, channels, present, D)
    if head >= H + G:
        tl.store(V + (tokens * G + head - H - G) * D + channels, x.to(V.dtype.element_ty), present)
    else:
        partners, cos, sin = _turns(COS, SIN, tokens, channels, present, ROPE)
        own, partner = x, _biased(rows, BIAS, head, partners, present, D)
        if GAIN is not None:
            inverse_rms = tl.rsqrt(_mean(x * x, MEAN_SQUARES, tokens, T, head >= H, D) + eps)
            own = own * inverse_rms * tl.load(GAIN + head * D + channels, channels < D, 0.0)
            partner = partner * inverse_rms * tl.load(GAIN + head * D + partners, channels < D, 0.0)
        out = (own * cos + partner * sin).to(Q.dtype.element_ty)
        if head < H:
            tl.store(Q + (tokens * H + head) * D + channels, out, present)
        else:
            tl.store(K + (tokens * G + head - H) * D + channels, out, present)


@triton.jit(do_not_specialize=["T", "H", "G"])
def split_heads_backward(
    Q_GRAD, K_GRAD, V_GRAD, QKV, BIAS, GAIN, MEAN_SQUARES, MEAN_PRODUCTS, COS, SIN, QKV_GRAD, BIAS_GRAD, GAIN_GRAD,
    T, H, G, eps, D: tl.constexpr, ROPE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """QKV_GRAD, and each block of tokens' part of BIAS_GRAD [blocks, H + 2G, D] and of GAIN_GRAD [blocks, H + G, D]."""
    head, tokens, channels, present = _one_head(T, H, G, D, TOKENS, WIDTH)
    offsets, block = (tokens * (H + 2 * G) + head) * D, tl.program_id(0).to(tl.int64) // (H + 2 * G)
    if head >= H + G:
        grad = tl.load(V_GRAD + (tokens * G + head - H - G) * D + channels, present, 0.0).to(tl.float32)
    else:
        if head < H:  # noqa: SIM108
            rows = Q_GRAD + (tokens * H + head) * D
        else:
            rows = K_GRAD + (tokens * G + head - H) * D
        partners, cos, sin = _turns(COS, SIN, tokens, channels, present, ROPE)
        own, partner = tl.load(rows + channels, present, 0.0), tl.load(rows + partners, present, 0.0)
        grad = own.to(tl.float32) * cos - partner.to(tl.float32) * sin
        if GAIN is not None:
            x = _biased(QKV + offsets, BIAS, head, channels, present, D)
            inverse_rms = tl.rsqrt(_mean(x * x, MEAN_SQUARES, tokens, T, head >= H, D) + eps)
            unit = x * inverse_rms
            gain_grad = tl.sum(grad * unit, 0, keep_dims=True)
            tl.store(GAIN_GRAD + (block * (H + G) + head) * D + channels, gain_grad, channels < D)
            grad *= tl.load(GAIN + head * D + channels, channels < D, 0.0)
            grad = (grad - unit * _mean(grad * unit, MEAN_PRODUCTS, tokens, T, head >= H, D)) * inverse_rms
    tl.store(QKV_GRAD + offsets + channels, grad.to(QKV_GRAD.dtype.element_ty), present)
    if BIAS is not None:
        tl.store(BIAS_GRAD + (block * (H + 2 * G) + head) * D + channels, tl.sum(grad, 0, keep_dims=True), channels < D)
