"""The router's forward and backward passes, as one step of autograd.

Backward keeps the tokens as they came, their scores and their experts' ids.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule
from megatrain.kernels.torch_private import function_output


def route(
    kernels: TorchKernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    rule: RoutingRule,
    padding: Tensor | None,
    gives_scores: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """What `TorchKernels.route` gives, with the scores last, and only in training if `gives_scores` asks for them.

    The routing weights and the shares have gradients.
    """
    if torch.is_grad_enabled():
        routed = _Route.apply(x, weight, bias, padding, rule, kernels, gives_scores)
        scores = routed[4]
        return routed[0], routed[1], routed[2], routed[3], None if scores is None else scores.detach()
    out = kernels.route(x, weight, bias, rule, padding)
    return out.routing_weights, out.expert_ids, out.shares, out.counts, None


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
        gives_scores: bool,
    ) -> tuple[Tensor | None, ...]:
        out = kernels.route(x, weight, bias, rule, padding)
        ctx.save_for_backward(x, weight, out.expert_ids, out.scores, padding)
        ctx.rule, ctx.kernels = rule, kernels
        if not torch.compiler.is_compiling():  # or autograd would fill tensors with zeros for the integer results
            ctx.set_materialize_grads(False)
        shares = None if out.shares is None else function_output(out.shares)
        scores = function_output(out.scores) if gives_scores else None
        return function_output(out.routing_weights), out.expert_ids, shares, out.counts, scores

    @staticmethod
    def backward(
        ctx: Any, routing_grad: Tensor | None, _ids: Any, shares_grad: Tensor | None, _counts: Any, _scores: Any
    ) -> tuple[Tensor | None, ...]:
        x, weight, expert_ids, scores, padding = ctx.saved_tensors
        if routing_grad is None:
            routing_grad = scores.new_zeros(expert_ids.shape)
        grads = ctx.kernels.route_backward(routing_grad, shares_grad, x, weight, expert_ids, scores, ctx.rule, padding)
        return *grads, None, None, None, None, None
