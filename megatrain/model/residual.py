"""The sums of the residual stream, arranged so that training passes over the stream as seldom as it can.

Both ways round exactly as plain additions do, which is what inference and compiled code use.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.model.context import Context
from megatrain.model.layer import LayerOutput
from megatrain.precision import RMSNorm
from megatrain.precision.fused import quantize_gradient_once
from megatrain.precision.layers import Normed


def run_branch(
    layer: Callable[..., LayerOutput], x: Tensor, norm: RMSNorm, context: Context, normed: Normed | None = None
) -> tuple[Tensor, LayerOutput]:
    """Runs a layer on norm(x). Returns the x that its update must be added to, and its output.

    `normed` is what `add_and_norm` gave with x.
    """
    if not _is_trained_eagerly(x):
        return x, layer(x, norm, context)
    norm = norm.on_stream(x, normed)
    out = layer(x, norm, context)
    assert norm.stream is not None
    return norm.stream, out


def add_and_norm(x: Tensor, update: Tensor, norm: RMSNorm) -> tuple[Tensor, Normed | None]:
    """x + update; and, if one pass can give both, the norm of that sum for the next `run_branch`."""
    precision = norm.precision
    if precision is None or not _is_trained_eagerly(x) or not x.dtype == update.dtype == precision.dtype:
        return x + update, None
    if update.shape != x.shape:  # the kernel does not broadcast
        return x + update, None
    total, y, rstd = _AddAndNorm.apply(x, update, norm.weight.detach(), norm.eps, precision.plain_kernels)
    return total, (y, rstd)


def add_updates(kernels: TorchKernels, x: Tensor, updates: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """x plus the sum of its updates; and partial sums of the result's elements, if they come at no cost.

    There is one update, or two: that of the shared experts, and then that of the routed ones.
    """
    if len(updates) == 1:
        return x + updates[0], None
    first, second = updates
    if _is_trained_eagerly(x) and x.dtype == first.dtype == second.dtype:
        quantize_gradient_once(first, second)
        return _AddResidual.apply(x, first, second, kernels)
    return x + (first + second), None


def _is_trained_eagerly(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


class _AddAndNorm(torch.autograd.Function):
    """To autograd it is only the sum. The norm gets its gradient from the node that later hands out its output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, gain: Tensor, eps: float, kernels: TorchKernels
    ) -> tuple[Tensor, ...]:
        total, y, rstd = kernels.add_and_norm(x, update, gain, eps)
        ctx.mark_non_differentiable(y.data, rstd)
        ctx.set_materialize_grads(False)
        return total, y.data, rstd

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        return grad, grad, None, None, None


class _AddResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, second: Tensor, kernels: TorchKernels) -> tuple[Tensor, Tensor]:
        total, sums = kernels.add_residual(x, first, second)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return total, sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return grad, grad, grad, None
