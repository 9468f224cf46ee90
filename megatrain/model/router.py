"""The router, which chooses each token's experts, and the two ways in which their load is balanced.

Most of the balancing is done without a loss: each expert has a bias that counts only for the choice, and that moves
after every step towards an even load. A small sequence-wise balance loss keeps any one sequence from being extreme.
Both work from sums that the router takes as it chooses. `kernels/definitions/routing.py` has the arithmetic.

A hash router does not choose: a fixed table names each token's experts, so there is nothing to balance.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule, counts_of, weights_of
from megatrain.kernels.torch_private import function_output
from megatrain.model.builder import Builder
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.precision.routing import route


class Routing(NamedTuple):
    """A router's choice, and in training the sums that the balancing needs. `Routed` describes each field."""

    expert_ids: Tensor
    shares: Tensor | None
    counts: Tensor | None
    scores: Tensor | None = None
    padding: Tensor | None = None
    """These two are set in training, if the router `gives_scores`."""


class Router(nn.Module):
    """Top-k routing. Its weight and its scores are FP32 under every recipe."""

    def __init__(self, config: ModelConfig, build: Builder) -> None:
        super().__init__()
        self.rule, self.precision = RoutingRule.of(config), build.precision
        self.weight = build.tensor("weight")
        self.e_score_correction_bias = build.tensor("e_score_correction_bias")
        self.gives_scores = False
        """Set by a rule for the bias that needs more than each expert's load."""

    def forward(self, x: Tensor, padding: Tensor | None = None) -> tuple[Tensor, Routing]:
        """For tokens x [T, d]: the routing weights [T, K], and the choice. `padding` is from `own_segments`."""
        kernels, bias = self.precision.plain_kernels, self.e_score_correction_bias
        weights, ids, shares, counts, scores = route(
            kernels, x, self.weight, bias, self.rule, padding, self.gives_scores
        )
        return weights, Routing(ids, shares, counts, scores, None if scores is None else padding)

    def rebalance(self, load: Tensor, speed: Tensor | float) -> None:
        """Moves each bias towards an even load, given how many tokens chose each expert in the global batch."""
        self.e_score_correction_bias.add_(speed * (load.sum() - load * len(load)).sign().float())


class HashRouter(nn.Module):
    """Routing by a token's id, as in DeepSeek-V4's first layers. The scores still weigh the experts, and are learnt."""

    def __init__(self, config: ModelConfig, build: Builder) -> None:
        super().__init__()
        self.rule, self.precision = replace(RoutingRule.of(config), groups=1, open_groups=1), build.precision
        self.weight = build.tensor("weight")
        self.tid2eid = build.tensor("tid2eid")

    def forward(self, x: Tensor, padding: Tensor | None, token_ids: Tensor) -> tuple[Tensor, Routing]:
        """As `Router`, for tokens with the ids [T]. The shares are 0, which leaves it out of the balance loss."""
        ids = self.tid2eid.index_select(0, token_ids).long()
        weights, shares = _WeighChoice.apply(x, self.weight, ids, padding, self.rule, self.precision.plain_kernels)
        if padding is None:
            return weights, Routing(ids, None, None)
        # The back end's sums come in parts, which all layers must have alike. The first part gets all of a segment's.
        counts = shares.new_zeros(*shares.shape[:2], 2, self.rule.experts, dtype=torch.int32)
        counts[:, 0] = counts_of(ids.view(len(padding), 1, -1), ~padding, self.rule)
        return weights, Routing(ids, shares.detach(), counts)


class _WeighChoice(torch.autograd.Function):
    """The routing weights of a fixed choice, and shares of zero. Of the router's kernels it uses only the scores."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        ids: Tensor,
        padding: Tensor | None,
        rule: RoutingRule,
        kernels: TorchKernels,
    ) -> tuple[Tensor, Tensor | None]:
        routed = kernels.route(x, weight, weight.new_zeros(rule.experts), rule, padding)
        ctx.save_for_backward(x, weight, ids, routed.scores)
        ctx.rule, ctx.kernels = rule, kernels
        shares = None if routed.shares is None else torch.zeros_like(routed.shares)
        return function_output(weights_of(routed.scores, ids, rule)), shares

    @staticmethod
    def backward(ctx: Any, routing_grad: Tensor, _shares_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = ctx.kernels.route_backward(routing_grad, None, *ctx.saved_tensors, ctx.rule, None)
        return *grads, None, None, None, None


def own_segments(padding: Tensor, ranks: SequenceParallel) -> Tensor:
    """This rank's tokens of `padding` [B, S], in rows of equal length that each lie within one sequence."""
    own = ranks.own(padding.flatten())
    return own.view(-1, math.gcd(own.shape[0], padding.shape[1]))


def balance_loss(shares: Tensor, counts: Tensor, sequences: int, top_k: int, ranks: SequenceParallel) -> Tensor:
    """This rank's part of the sequence-wise balance loss Σ f·P, summed over sequences and layers.

    f is an expert's share of a sequence's choices, times the number of experts, and P is its mean share of the scores.
    `counts` [layers, segments, E] has the choices of this rank's segments, made by the scores without the bias, and
    `shares` is [layers, segments, parts, E]. Given f, the loss is a sum over tokens, so only counts are exchanged.
    """
    layers, _, experts = counts.shape
    by_segment = ranks.stack(counts.float()).transpose(0, 1).reshape(layers, sequences, -1, experts)
    by_sequence = by_segment.sum(2, keepdim=True)
    choices = by_sequence.sum(3, keepdim=True)  # top_k for each real token, of which a padded sequence may have none
    f_over_length = by_sequence / choices.square_().clamp_(min=1) * (experts * top_k)
    own = ranks.own(f_over_length.expand_as(by_segment).flatten(1, 2), dim=1)
    return (shares * own.unsqueeze(2)).sum()
