"""Launches the kernels that rotate and assemble attention's heads, for `definitions/heads.py`."""

from torch import Tensor

from megatrain.kernels.rotation import Rotation
from megatrain.kernels.triton.backend.linear import LinearLaunches, _next_power_of_two
from megatrain.kernels.triton.launch import launch

_TOKENS = 4
"""Of one program."""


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
