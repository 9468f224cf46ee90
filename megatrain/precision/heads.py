"""The forward and backward pass between latent attention's projections and the attention kernel."""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.rotation import Rotation
from megatrain.kernels.torch_private import function_output


def assemble_heads(
    kernels: TorchKernels, q: Tensor, kv: Tensor, k_rope: Tensor, rotation: Rotation, v_width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries, the keys and the values [T, H, ·]. `kernels/definitions/heads.py` has the shapes.

    It overwrites q, which nothing else may read. Backward overwrites the gradient of the rotated queries, so only
    attention, which makes a new tensor for that, may read those.
    """
    return _AssembleHeads.apply(q, kv, k_rope, rotation.cos, rotation.sin, rotation.interleaved, v_width, kernels)


def _writable(x: Tensor) -> Tensor:
    """x itself where possible. A compiled Function may not change its arguments."""
    return x.clone(memory_format=torch.contiguous_format) if torch.compiler.is_compiling() else x.detach().contiguous()


class _AssembleHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        k_rope: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        v_width: int,
        kernels: TorchKernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.kernels, ctx.interleaved = kernels, interleaved
        ctx.v_dim = kv.shape[2] - (q.shape[2] - k_rope.shape[1])
        q = _writable(q)
        k, v = kernels.assemble_heads(q, kv, k_rope, Rotation(cos, sin, interleaved), v_width)
        return function_output(q), function_output(k), function_output(v)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        q_grad, rotation = _writable(q_grad), Rotation(cos, sin, ctx.interleaved)
        kv_grad, k_rope_grad = ctx.kernels.assemble_heads_backward(q_grad, k_grad, v_grad, rotation, ctx.v_dim)
        return q_grad, kv_grad, k_rope_grad, None, None, None, None, None
