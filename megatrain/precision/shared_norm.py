"""An RMSNorm whose output has several readers, as an expert layer's has: the router, the shared and the routed experts.

Autograd would add up their gradients in a pass over memory for each. Here each reader gets an alias of its own, so the
gradients arrive apart, and the norm's backward kernel adds them as it loads them.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.precision.layers import Normed, RMSNorm


def norm_for_readers(norm: RMSNorm, x: Tensor, readers: int) -> list[Tensor]:
    """norm(x) for x [T, d], once for each of up to three readers.

    Their gradients are added in this order, with a rounding after each sum. List them in the order in which backward
    reaches them, and the result is exactly autograd's, which is used wherever x is not the norm's residual stream.
    """
    if norm.stream is not x or norm.precision is None or x.dtype != norm.precision.dtype:
        return [norm(x)] * readers
    kernels = norm.precision.plain_kernels
    norm.stream, *aliases = _SharedNorm.apply(x, norm.weight, norm.eps, norm.normed, kernels, readers)
    return aliases


class _SharedNorm(torch.autograd.Function):
    """It also passes x on, for the reason that `RMSNorm.on_stream` gives."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, eps: float, normed: Normed | None, kernels: TorchKernels, readers: int
    ) -> Any:
        if normed is None:
            rows, rstd = kernels.norm(x, gain, eps)
            y = rows.data
        else:
            y, rstd = normed
        ctx.save_for_backward(x, gain, rstd)
        ctx.kernels = kernels
        return x, *(y.detach() for _ in range(readers))

    @staticmethod
    def backward(ctx: Any, residual_grad: Tensor, grad: Tensor, *more_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.norm_backward(grad, *ctx.saved_tensors, residual_grad, more_grads), None, None, None, None
