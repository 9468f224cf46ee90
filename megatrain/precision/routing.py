"""The router's forward and backward passes, as one step of autograd.

Backward keeps the tokens as they came, their scores and their experts' ids.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule
from megatrain.precision.fused import _output


def route(
    kernels: TorchKernels, x: Tensor, weight: Tensor, bias: Tensor, rule: RoutingRule, padding: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """What `TorchKernels.route` gives, but for the scores. The routing weights and the shares have gradients."""
    if torch.is_grad_enabled():
        return _Route.apply(x, weight, bias, padding, rule, kernels)
    out = kernels.route(x, weight, bias, rule, padding)
    return out.routing_weights, out.expert_ids, out.shares, out.counts


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        padding: Tensor | None,
        rule: RoutingRule,
        kernels: TorchKernels,
    ) -> tuple[Tensor | None, ...]:
        out = kernels.route(x, weight, bias, rule, padding)
        ctx.save_for_backward(x, weight, out.expert_ids, out.scores, padding)
        ctx.rule, ctx.kernels = rule, kernels
        if not torch.compiler.is_compiling():  # or autograd would fill tensors with zeros for the integer results
            ctx.set_materialize_grads(False)
        shares = None if out.shares is None else _output(out.shares)
        return _output(out.routing_weights), out.expert_ids, shares, out.counts

    @staticmethod
    def backward(
        ctx: Any, routing_grad: Tensor | None, _ids: Any, shares_grad: Tensor | None, _counts: Any
    ) -> tuple[Tensor | None, ...]:
        x, weight, expert_ids, scores, padding = ctx.saved_tensors
        if routing_grad is None:
            routing_grad = scores.new_zeros(expert_ids.shape)
        grads = ctx.kernels.route_backward(routing_grad, shares_grad, x, weight, expert_ids, scores, ctx.rule, padding)
        return *grads, None, None, None, None
