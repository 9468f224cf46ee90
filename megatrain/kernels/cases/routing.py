"""Makes the random inputs on which the kernels for the router and the sort by expert are checked and timed."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule, group_ratings, scores_of, within_open_groups

SMALL_RULE = RoutingRule(experts=32, top_k=4, groups=4, open_groups=2, factor=2.5)
"""For where no model's rule is given."""
CLOSE = 2e-4
"""The error that two BF16 terms and a tensor core's sums may have. One term alone would have ten times as much."""


def routing_cases(
    kernels: TorchKernels, device: torch.device, tokens: int, hidden: int, rule: RoutingRule, ragged: bool
) -> Iterator[Case]:
    """The router with the balancing's sums, its backward, and the sort of its choices. No case has FLOPs to count."""
    random, generator = random_inputs(kernels, device)
    weight = torch.randn(rule.experts, hidden, device=device, generator=generator) / (2 * math.sqrt(hidden))
    bias = random(rule.experts, dtype=torch.float32) / rule.experts
    x = _with_clear_choices(random(tokens, hidden), weight, bias, rule)
    padding = (torch.arange(tokens, device=device) % 7 == 5).view(math.gcd(tokens, 2), -1)
    moved = x.nbytes + weight.nbytes + 4 * tokens * rule.experts

    def route(k: TorchKernels) -> tuple[Tensor, ...]:
        out: Any = k.route(x, weight, bias, rule, padding)
        return *out[:3], out.shares.sum(1), out.counts.sum(1)

    yield Case("route", kernels, route, CLOSE, 0, moved, timed_call=lambda k: k.route(x, weight, bias, rule, padding))

    routed: Any = kernels.route(x, weight, bias, rule, padding)
    routing_grad = random(tokens, rule.top_k, dtype=torch.float32)
    shares_grad = random(len(padding), 1, rule.experts, dtype=torch.float32)
    shares_grad_by_part = shares_grad.expand_as(routed.shares).contiguous()
    chosen = routed.expert_ids.clone()
    chosen[::3, -1] = chosen[::3, 0]  # some tokens name an expert twice

    def backward(k: TorchKernels) -> tuple[Tensor, Tensor]:
        grads = routing_grad, shares_grad_by_part if k is kernels else shares_grad
        return k.route_backward(*grads, x, weight, chosen, routed.scores, rule, padding)

    yield Case("route_backward", kernels, backward, tolerance_of(kernels), 0, moved + x.nbytes + weight.nbytes)

    # The first expert is then empty, and its slots are unused.
    expert_ids = routed.expert_ids.where(routed.expert_ids > 0, -1) if ragged else routed.expert_ids
    sizes = rule.experts, expert_ids.numel()
    yield Case("padded_groups", kernels, lambda k: k.padded_groups(expert_ids, *sizes), 0.0, 0, 3 * expert_ids.nbytes)


def _with_clear_choices(x: Tensor, weight: Tensor, bias: Tensor, rule: RoutingRule) -> Tensor:
    """x, with each token whose choices rounding could tip replaced by the token whose choices are clearest."""
    scores = scores_of(x.float() @ weight.T, rule)
    rankings = [
        (scores, rule.top_k),
        (within_open_groups(scores + bias, rule), rule.top_k),
        (group_ratings((scores + bias).unflatten(1, (rule.groups, -1)), rule), rule.open_groups),
    ]
    margins = [torch.full_like(scores[:, :1], math.inf)]
    margins += [-values.topk(min(count + 1, values.shape[1])).values.diff() for values, count in rankings]
    margin = torch.cat(margins, 1).amin(1) / scores.amax(1)
    return x.where(margin[:, None] > CLOSE, x.index_select(0, margin.argmax(0, keepdim=True)))
