"""The router, forward and backward: from tokens to experts and routing weights, and to the sums for balancing.

All of it is in FP32. Whenever experts or groups are ranked, a tie goes to the lower number, and NaN ranks above every
other value. A token therefore always has K different, valid experts, and a NaN shows in its routing weights. Backward
takes any choice, even one that names an expert twice.

The balancing needs sums over each sequence's real tokens, but a tensor-parallel rank may hold only parts of sequences.
So the tokens are cut into *segments* of equal length, none of which crosses the end of a sequence. A back end may give
a segment's sum in several *parts*, and leave them to be added up for all layers at once.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.groups import Groups, sort_by_expert
from megatrain.kernels.torch_private import is_traced
from megatrain.schema.model import ModelConfig
from megatrain.spec.sizes import TILE

TINY = 1e-20
"""Added to a sum of scores before dividing by it."""
MOST_SCORES_SORTED_ON_CPU = 1024


@dataclass(frozen=True)
class RoutingRule:
    """How a router chooses and weighs experts. The `model` section of the config explains each setting."""

    experts: int
    top_k: int
    groups: int = 1
    open_groups: int = 1
    """How many of the groups a token may choose from."""
    scoring: str = "sigmoid"
    normalises: bool = True
    factor: float = 1.0

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """A model's rule. Groups that are all open count as one."""
        is_limited = model.topk_group < model.n_group
        return cls(
            experts=model.n_routed_experts,
            top_k=model.num_experts_per_tok,
            groups=model.n_group if is_limited else 1,
            open_groups=model.topk_group if is_limited else 1,
            scoring=model.scoring_func,
            normalises=model.norm_topk_prob,
            factor=model.routed_scaling_factor,
        )

    @property
    def ranked_by(self) -> int:
        """A group ranks by the sum of this many of its best scores: two in DeepSeek-V3, and one in V2."""
        return min(1 if self.scoring == "softmax" else 2, self.experts // self.groups)


class Routed(NamedTuple):
    """What routing T tokens gives. The last two are None unless the balancing's sums were asked for."""

    routing_weights: Tensor
    """[T, K]"""
    expert_ids: Tensor
    """[T, K], best first."""
    scores: Tensor
    """[T, E], without the bias."""
    shares: Tensor | None
    """[segments, parts, E]: the sum over real tokens of each expert's share of the token's scores."""
    counts: Tensor | None
    """[segments, parts, 2, E], int32: how many real tokens chose each expert; and how many have it among their K best
    scores, with neither bias nor groups."""


class RoutingDefinitions(LinearDefinitions):
    """The router's operations, and the sort of its choices."""

    def route(
        self, x: Tensor, weight: Tensor, bias: Tensor, rule: RoutingRule, padding: Tensor | None = None
    ) -> Routed:
        """Routes x [T, d] by the FP32 `weight` [E, d]. `bias` is [E] or [T, E], and counts only for the choice.

        `padding` [segments, T / segments] is True where there is no real token, and asks for the balancing's sums.
        """
        scores = scores_of(_logits(x, weight), rule)
        expert_ids = best(within_open_groups(scores + bias, rule), rule.top_k)
        routing_weights = weights_of(scores, expert_ids, rule)
        if padding is None:
            return Routed(routing_weights, expert_ids, scores, None, None)

        segments, real = padding.shape[0], ~padding
        by_segment = scores.view(segments, -1, rule.experts)
        shares = (by_segment * _share_of_a_score(by_segment, real)).sum(1, keepdim=True)
        choices = torch.stack([ids.view(segments, -1) for ids in (expert_ids, best(scores, rule.top_k))], 1)
        return Routed(routing_weights, expert_ids, scores, shares, counts_of(choices, real, rule)[:, None])

    def route_backward(
        self,
        routing_grad: Tensor,
        shares_grad: Tensor | None,
        x: Tensor,
        weight: Tensor,
        expert_ids: Tensor,
        scores: Tensor,
        rule: RoutingRule,
        padding: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the weight, from those of the routing weights and of the shares."""
        chosen_grad = routing_grad * rule.factor
        if rule.normalises:
            chosen = scores.gather(1, expert_ids)
            chosen_grad = _through_shares(chosen_grad, chosen, chosen.sum(1, keepdim=True).add_(TINY).reciprocal_())
        if shares_grad is None or padding is None:
            grad = torch.zeros_like(scores)
        else:
            by_segment = scores.view(padding.shape[0], -1, rule.experts)
            grad = _through_shares(shares_grad, by_segment, _share_of_a_score(by_segment, ~padding)).view_as(scores)
        grad.scatter_add_(1, expert_ids, chosen_grad)
        if rule.scoring == "sigmoid":
            logits_grad = torch.ops.aten.sigmoid_backward(grad, scores)
        elif rule.scoring == "sqrtsoftplus":
            # The slope is σ(logit) / 2s, and σ(logit) = 1 − exp(−s²). It tends to 0 with s, where autograd gives NaN.
            logits_grad = grad.mul_(scores.square().neg_().expm1_()).div_(scores.clamp_min(TINY).mul_(-2))
        else:
            logits_grad = (grad - (grad * scores).sum(1, keepdim=True)).mul_(scores)
        return _logits_backward(logits_grad, x, weight)

    def padded_groups(self, expert_ids: Tensor, experts: int, assignments: int) -> Groups:
        """`sort_by_expert`, with each expert's rows padded to whole tiles."""
        return sort_by_expert(expert_ids, experts, assignments, TILE)


def scores_of(logits: Tensor, rule: RoutingRule) -> Tensor:
    """The rule's scoring function, on logits [T, E]."""
    if rule.scoring == "sqrtsoftplus":
        return F.softplus(logits).sqrt()
    return logits.sigmoid() if rule.scoring == "sigmoid" else logits.softmax(1)


def weights_of(scores: Tensor, expert_ids: Tensor, rule: RoutingRule) -> Tensor:
    """The routing weights [T, K] of a choice."""
    chosen = scores.gather(1, expert_ids)
    if rule.normalises:
        chosen = chosen / chosen.sum(1, keepdim=True).add_(TINY)
    return chosen * rule.factor


def counts_of(choices: Tensor, real: Tensor, rule: RoutingRule) -> Tensor:
    """[segments, n, E]: how often the `real` tokens [segments, t] name each expert in n choices [segments, n, t·K]."""
    ones = real.int().repeat_interleave(rule.top_k, 1)[:, None].expand_as(choices)
    return ones.new_zeros(*choices.shape[:2], rule.experts).scatter_add(2, choices, ones)


def group_ratings(by_group: Tensor, rule: RoutingRule) -> Tensor:
    """[T, groups]: what each group is ranked by, given the scores with the bias as [T, groups, E / groups]."""
    return by_group.topk(rule.ranked_by).values.sum(2)


def within_open_groups(biased: Tensor, rule: RoutingRule) -> Tensor:
    """Group-limited routing: sets the scores [T, E] outside each token's best groups to −inf."""
    if rule.groups == 1:
        return biased
    by_group = biased.unflatten(1, (rule.groups, -1))
    order = _order(group_ratings(by_group, rule)).unsqueeze(2)
    closed = order.narrow(1, rule.open_groups, rule.groups - rule.open_groups).expand(-1, -1, by_group.shape[2])
    return by_group.scatter(1, closed, -math.inf).flatten(1)


def best(values: Tensor, count: int) -> Tensor:
    """[T, count]: the columns of each row's largest values, largest first, and the lower column first in a tie."""
    if not values.is_cpu or is_traced(values) or values.numel() <= MOST_SCORES_SORTED_ON_CPU:
        return _best_by_sorting(values, count)
    # A CPU's `topk` is much quicker than its sort, but leaves the order of ties open. So rows with ties are sorted.
    top, columns = values.topk(min(count + 1, values.shape[1]))
    tied = (~(top[:, :-1] > top[:, 1:]).all(1)).nonzero()[:, 0]
    return columns[:, :count].index_copy(0, tied, _best_by_sorting(values[tied], count)).contiguous()


def _best_by_sorting(values: Tensor, count: int) -> Tensor:
    return _order(values).narrow(1, 0, count).contiguous()


def _order(values: Tensor) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight)


def _logits_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return (grad @ weight).to(x.dtype), grad.T @ x.float()


def _share_of_a_score(scores: Tensor, real: Tensor) -> Tensor:
    """[segments, tokens, 1]: 1 over the sum of a token's scores, and 0 for padding."""
    return real.unsqueeze(2) / scores.sum(2, keepdim=True).add_(TINY)


def _through_shares(grad: Tensor, scores: Tensor, inverse_sum: Tensor) -> Tensor:
    """The gradient of `scores`, from that of scores / their sum along the last dimension."""
    return (grad - (grad * scores).sum(-1, keepdim=True).mul_(inverse_sum)).mul_(inverse_sum)
