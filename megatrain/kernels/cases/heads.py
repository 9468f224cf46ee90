"""Makes the random inputs on which the kernels for RoPE and the assembly of attention's heads are checked and timed."""

from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.heads import HeadNorm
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
    split: tuple[int, int] | None = (128, 64)
    """For `split_heads`, unless the model has no use for it: a head's channels, and how many of them are rotated."""


DEEPSEEK_HEADS = HeadShape(heads=8, nope_dim=128, rope_dim=64, v_dim=128, interleaved=True, latent_width=2112)


def head_cases(kernels: TorchKernels, device: torch.device, tokens: int, shape: HeadShape) -> Iterator[Case]:
    """Each pass, with the queries that it changes in place among its results."""
    random, _ = random_inputs(kernels, device)
    heads, nope_dim, rope_dim, v_dim, interleaved, latent_width, split = shape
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
    if split:
        yield from split_cases(kernels, device, tokens, *split)


def split_cases(kernels: TorchKernels, device: torch.device, tokens: int, size: int, rotated: int) -> Iterator[Case]:
    """Each pass of `split_heads`: plain, with a bias and a norm by head, and with a norm over all heads."""
    random, _ = random_inputs(kernels, device)
    heads, groups = 4, 2
    qkv = random(tokens, heads + 2 * groups, size)
    grads = random(tokens, heads, size), random(tokens, groups, size), random(tokens, groups, size)
    shapes = (tokens, 1, rotated // 2), (heads + 2 * groups, size), (heads + groups, size), (tokens, 2)
    angle, bias, gain, means = (random(*shape, dtype=torch.float32) for shape in shapes)
    rotation = Rotation(angle.cos(), angle.sin(), False)
    forms = {
        "": (None, None),
        " (bias, norm by head)": (bias, HeadNorm(gain, 1e-2)),
        " (norm over all heads)": (None, HeadNorm(gain, 1e-2, means.square(), means)),
    }
    for name, options in forms.items():
        forward = methodcaller("split_heads", qkv, heads, rotation, *options)
        backward = methodcaller("split_heads_backward", grads, qkv, rotation, *options)
        yield Case(f"split_heads{name}", kernels, forward, tolerance_of(kernels), 0, 2 * qkv.nbytes)
        moved = (3 if options[1] else 2) * qkv.nbytes
        yield Case(f"split_heads_backward{name}", kernels, backward, tolerance_of(kernels), 0, moved)
