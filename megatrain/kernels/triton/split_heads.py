"""The Triton kernels of `kernels/split_heads.py`, and their launches.

A program takes one head of TOKENS tokens, as a block [TOKENS, WIDTH]. WIDTH is a power of two that covers the head.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megatrain.kernels.rotation import Rotation
from megatrain.kernels.triton.backend.linear import _next_power_of_two
from megatrain.kernels.triton.launch import add_layer_kernels, launch

_VALUES = 4096
"""Of one program."""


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


add_layer_kernels(split_heads, split_heads_backward)


def launch_split_heads(
    qkv: Tensor, heads: int, rotation: Rotation, bias: Tensor | None, norm: Sequence[Any] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values. `norm` has the fields of a `HeadNorm`."""
    gain, eps, mean_squares, _ = norm or (None, 0.0, None, None)
    tokens, all_heads, size = qkv.shape
    groups = (all_heads - heads) // 2
    q, k, v = (qkv.new_empty(tokens, count, size) for count in (heads, groups, groups))
    blocks, numbers = _tiling(q, groups, rotation)
    reads = {"QKV": qkv, "BIAS": bias, "COS": rotation.cos, "SIN": rotation.sin}
    reads |= {"GAIN": gain, "MEAN_SQUARES": mean_squares}
    launch("split_heads", (blocks * all_heads,), reads, {"Q": q, "K": k, "V": v}, eps=eps, **numbers)
    return q, k, v


def launch_split_heads_backward(
    grads: Sequence[Tensor], qkv: Tensor | None, rotation: Rotation, bias: Tensor | None, norm: Sequence[Any] | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of qkv, of the bias and of the gain."""
    (q_grad, k_grad, v_grad), (gain, eps, mean_squares, mean_products) = grads, norm or (None, 0.0, None, None)
    (tokens, heads, size), groups = q_grad.shape, k_grad.shape[1]
    blocks, numbers = _tiling(q_grad, groups, rotation)
    qkv_grad = q_grad.new_empty(tokens, heads + 2 * groups, size)
    bias_grad, gain_grad = (None if x is None else x.new_empty(blocks, *x.shape) for x in (bias, gain))
    reads = {"Q_GRAD": q_grad, "K_GRAD": k_grad, "V_GRAD": v_grad, "BIAS": bias}
    reads |= {"COS": rotation.cos, "SIN": rotation.sin}
    if gain is not None:
        reads |= {"QKV": qkv, "GAIN": gain, "MEAN_SQUARES": mean_squares, "MEAN_PRODUCTS": mean_products}
    writes = {"QKV_GRAD": qkv_grad, "BIAS_GRAD": bias_grad, "GAIN_GRAD": gain_grad}
    launch("split_heads_backward", (blocks * qkv_grad.shape[1],), reads, writes, eps=eps, **numbers)
    bias_grad, gain_grad = (None if parts is None else parts.sum(0) for parts in (bias_grad, gain_grad))
    return qkv_grad, bias_grad, gain_grad


def _tiling(q: Tensor, groups: int, rotation: Rotation) -> tuple[int, dict[str, int]]:
    """The number of blocks of tokens, and the numbers that both kernels take."""
    tokens, heads, size = q.shape
    width = _next_power_of_two(size)
    block = max(1, _VALUES // width)
    shape = {"T": tokens, "H": heads, "G": groups, "D": size, "ROPE": 2 * rotation.cos.shape[2]}
    return (tokens + block - 1) // block, shape | {"TOKENS": block, "WIDTH": width, "num_warps": 8}
