"""Launches the kernels that rotate and assemble attention's heads, for `definitions/heads.py`."""

from torch import Tensor

from megatrain.kernels.definitions.heads import HeadNorm
from megatrain.kernels.rotation import Rotation
from megatrain.kernels.triton.backend.linear import LinearLaunches, _next_power_of_two
from megatrain.kernels.triton.launch import launch

_TOKENS = 4
"""Of one program of `assemble_heads`."""
_VALUES = 4096
"""Of one program of `split_heads`."""


class HeadLaunches(LinearLaunches):
    """One launch each way."""

    def assemble_heads(
        self, q: Tensor, kv: Tensor, k_rope: Tensor, rotation: Rotation, v_width: int
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, qk_dim = q.shape
        k, v = q.new_empty(q.shape), q.new_empty(tokens, heads, v_width)
        reads = {"KV": kv, "K_ROPE": k_rope, "COS": rotation.cos, "SIN": rotation.sin}
        sizes = _sizes(q, rotation, kv.shape[2] - (qk_dim - k_rope.shape[1]), v_width)
        launch("assemble_heads", _grid(tokens), reads, {"Q": q, "K": k, "V": v}, **sizes)
        return k, v

    def assemble_heads_backward(
        self, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, rotation: Rotation, v_dim: int
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, v_width = v_grad.shape
        sizes = _sizes(q_grad, rotation, v_dim, v_width)
        kv_grad = k_grad.new_empty(tokens, heads, sizes["NOPE"] + v_dim)
        k_rope_grad = k_grad.new_empty(tokens, sizes["ROPE"])
        reads = {"K_GRAD": k_grad, "V_GRAD": v_grad, "COS": rotation.cos, "SIN": rotation.sin}
        writes = {"Q_GRAD": q_grad, "KV_GRAD": kv_grad, "K_ROPE_GRAD": k_rope_grad}
        launch("assemble_heads_backward", _grid(tokens), reads, writes, **sizes)
        return kv_grad, k_rope_grad

    def split_heads(
        self, qkv: Tensor, heads: int, rotation: Rotation, bias: Tensor | None, norm: HeadNorm | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, all_heads, size = qkv.shape
        groups = (all_heads - heads) // 2
        q, k, v = (qkv.new_empty(tokens, count, size) for count in (heads, groups, groups))
        blocks, reads, numbers = _split_arguments(q, groups, rotation, bias, norm)
        launch("split_heads", (blocks * all_heads,), {"QKV": qkv, **reads}, {"Q": q, "K": k, "V": v}, **numbers)
        return q, k, v

    def split_heads_backward(
        self,
        grads: tuple[Tensor, Tensor, Tensor],
        qkv: Tensor | None,
        rotation: Rotation,
        bias: Tensor | None,
        norm: HeadNorm | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        q_grad, k_grad, v_grad = grads
        (tokens, heads, size), groups = q_grad.shape, k_grad.shape[1]
        blocks, reads, numbers = _split_arguments(q_grad, groups, rotation, bias, norm)
        qkv_grad = q_grad.new_empty(tokens, heads + 2 * groups, size)
        bias_grad = None if bias is None else bias.new_empty(blocks, *bias.shape)
        gain_grad = None if norm is None else norm.gain.new_empty(blocks, *norm.gain.shape)
        reads |= {"Q_GRAD": q_grad, "K_GRAD": k_grad, "V_GRAD": v_grad}
        if norm is not None:
            reads |= {"QKV": qkv, "MEAN_PRODUCTS": norm.mean_products}
        writes = {"QKV_GRAD": qkv_grad, "BIAS_GRAD": bias_grad, "GAIN_GRAD": gain_grad}
        launch("split_heads_backward", (blocks * qkv_grad.shape[1],), reads, writes, **numbers)
        bias_grad, gain_grad = (None if parts is None else parts.sum(0) for parts in (bias_grad, gain_grad))
        return qkv_grad, bias_grad, gain_grad


def _split_arguments(
    q: Tensor, groups: int, rotation: Rotation, bias: Tensor | None, norm: HeadNorm | None
) -> tuple[int, dict[str, Tensor | None], dict[str, float]]:
    """What both passes of `split_heads` take: the number of blocks of tokens, tensors to read, and numbers."""
    tokens, heads, size = q.shape
    width = _next_power_of_two(size)
    block = max(1, _VALUES // width)
    reads = {"BIAS": bias, "COS": rotation.cos, "SIN": rotation.sin}
    if norm is not None:
        reads |= {"GAIN": norm.gain, "MEAN_SQUARES": norm.mean_squares}
    shape = {"T": tokens, "H": heads, "G": groups, "D": size, "ROPE": 2 * rotation.cos.shape[2]}
    numbers = {**shape, "eps": 0.0 if norm is None else norm.eps, "TOKENS": block, "WIDTH": width, "num_warps": 8}
    return (tokens + block - 1) // block, reads, numbers


def _grid(tokens: int) -> tuple[int]:
    return ((tokens + _TOKENS - 1) // _TOKENS,)


def _sizes(q: Tensor, rotation: Rotation, v_dim: int, v_width: int) -> dict[str, int]:
    """The numbers that both passes of `assemble_heads` take. A block has about 4096 values, whatever a head's size."""
    tokens, heads, qk_dim = q.shape
    pairs = rotation.cos.shape[2]
    nope_dim = qk_dim - 2 * pairs
    width = _next_power_of_two(max(nope_dim, v_width))
    shape = {"T": tokens, "H": heads, "NOPE": nope_dim, "ROPE": 2 * pairs, "V_DIM": v_dim, "V_WIDTH": v_width}
    heads_at_once = min(8, max(1, 1024 // width))
    block = {"TOKENS": _TOKENS, "HEADS": heads_at_once, "WIDTH": width, "PAIRS": _next_power_of_two(pairs)}
    return {**shape, **block, "INTERLEAVED": rotation.interleaved, "num_warps": 8}
