"""Makes the random inputs on which the kernels for RoPE and the assembly of attention's heads are checked and timed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.rotation import Rotation


class HeadShape(NamedTuple):
    """The sizes of latent attention's heads."""

    heads: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    interleaved: bool
    latent_width: int
    """Of the projection whose last channels are the rotary key."""


DEEPSEEK_HEADS = HeadShape(heads=8, nope_dim=128, rope_dim=64, v_dim=128, interleaved=True, latent_width=2112)


def head_cases(kernels: TorchKernels, device: torch.device, tokens: int, shape: HeadShape) -> Iterator[Case]:
    """Each pass, with the queries that it changes in place among its results."""
    random, _ = random_inputs(kernels, device)
    heads, nope_dim, rope_dim, v_dim, interleaved, latent_width = shape
    q, k_grad = (random(tokens, heads, nope_dim + rope_dim) for _ in range(2))
    kv, v_grad = random(tokens, heads, nope_dim + v_dim), random(tokens, heads, v_dim)
    k_rope = random(tokens, latent_width)[:, -rope_dim:]
    angle = random(tokens, 1, rope_dim // 2, dtype=torch.float32)
    rotation = Rotation(angle.cos(), angle.sin(), interleaved)

    def forward(k: TorchKernels, q: Tensor) -> tuple[Tensor, ...]:
        return q, *k.assemble_heads(q, kv, k_rope, rotation, v_dim)

    def backward(k: TorchKernels, q_grad: Tensor) -> tuple[Tensor, ...]:
        return q_grad, *k.assemble_heads_backward(q_grad, k_grad, v_grad, rotation, v_dim)

    moved = 2 * q[..., nope_dim:].nbytes + kv.nbytes + k_grad.nbytes + v_grad.nbytes
    case = Case("assemble_heads", kernels, lambda k: forward(k, q.clone()), tolerance_of(kernels), 0, moved)
    yield replace(case, timed_call=lambda k: forward(k, q))
    case = replace(case, name="assemble_heads_backward", call=lambda k: backward(k, q.clone()))
    yield replace(case, timed_call=lambda k: backward(k, q))
