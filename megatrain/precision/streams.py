"""The operations on a token's streams as steps of autograd. `kernels/definitions/streams.py` has their shapes."""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.streams import GateRule
from megatrain.precision.fused import _output, quantize_gradient_once


def gate_streams(
    kernels: TorchKernels, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The `x`, `mixed` and `post` of `TorchKernels.gate_streams`."""
    return _GateStreams.apply(streams, weight, base, scale, rule, kernels)


def add_to_streams(
    kernels: TorchKernels, streams: Tensor, weights: Tensor, updates: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """As `TorchKernels.add_to_streams`. Two updates are the shared experts' and then the routed ones'."""
    first, second = updates[0], updates[1] if len(updates) > 1 else None
    if second is not None and not torch.compiler.is_compiling():
        quantize_gradient_once(first, second)
    return _AddToStreams.apply(streams, weights, first, second, kernels)


def pool_streams(
    kernels: TorchKernels, last: Tensor, others: Tensor | None, query: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The pooled vector, and then `last` and `others` for their later readers.

    Those two have passed through this step. So it gets their gradients, and its backward kernel adds them, where
    autograd would make a pass of its own. A compiled Function may not return its arguments.
    """
    if torch.compiler.is_compiling():
        return _PoolStreams.apply(last, others, query, eps, kernels, False), last, others
    return _PoolStreams.apply(last, others, query, eps, kernels, True)


class _GateStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule, kernels: TorchKernels
    ) -> tuple[Tensor | None, ...]:
        out = kernels.gate_streams(streams, weight, base, scale, rule)
        ctx.save_for_backward(streams, weight, base, scale, out.projected, out.rstd, out.matrix, out.divisors)
        ctx.rule, ctx.kernels = rule, kernels
        return tuple(None if y is None else _output(y) for y in (out.x, out.mixed, out.post))

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, mixed_grad: Tensor | None, post_grad: Tensor | None) -> Any:
        grads = ctx.kernels.gate_streams_backward(x_grad, mixed_grad, post_grad, *ctx.saved_tensors, ctx.rule)
        return *grads, None, None


class _AddToStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None, kernels: TorchKernels
    ) -> tuple[Tensor, Tensor]:
        total, sums = kernels.add_to_streams(streams, weights, first, second)
        ctx.save_for_backward(weights, first, second)
        ctx.kernels = kernels
        ctx.mark_non_differentiable(sums)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return _output(total), sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        weights, first, second = ctx.saved_tensors
        weights_grad, update_grad = ctx.kernels.add_to_streams_backward(grad, weights, first, second)
        return grad, weights_grad, update_grad, None if second is None else update_grad, None


class _PoolStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, last: Tensor, others: Tensor | None, query: Tensor, eps: float, kernels: TorchKernels, passes_on: bool
    ) -> Any:
        pooled, statistics = kernels.pool_streams(last, others, query, eps)
        ctx.save_for_backward(last, others, query, statistics)
        ctx.kernels = kernels
        if not passes_on:
            return _output(pooled)
        ctx.set_materialize_grads(False)
        return pooled, last, others

    @staticmethod
    def backward(ctx: Any, grad: Tensor, last_grad: Tensor | None = None, others_grad: Tensor | None = None) -> Any:
        return *ctx.kernels.pool_streams_backward(grad, *ctx.saved_tensors, last_grad, others_grad), None, None, None
