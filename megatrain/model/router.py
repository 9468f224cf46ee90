"""The router, which chooses each token's experts, and the two ways in which their load is balanced.

Most of the balancing is done without a loss: each expert has a bias that counts only for the choice, and that moves
after every step towards an even load. A small sequence-wise balance loss keeps any one sequence from being extreme.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.model.builder import Builder


class Routing(NamedTuple):
    """A router's choice, as the balancing needs it."""

    expert_ids: Tensor
    """[T, K]: each token's experts."""
    scores: Tensor
    """[T, E]: each token's score for every expert, without the bias."""


class _Logits(torch.autograd.Function):
    """An FP32 GEMM that saves its input as it came, not as an FP32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.float() @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return (grad @ weight).to(x.dtype), grad.T @ x.float()


class Router(nn.Module):
    """Top-k routing, in FP32 under every recipe."""

    def __init__(self, config: ModelConfig, build: Builder) -> None:
        super().__init__()
        self.config = config
        self.weight = build.tensor("weight")
        self.e_score_correction_bias = build.tensor("e_score_correction_bias")

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        """For tokens x [T, d]: the routing weights [T, K] of their experts, and the choice."""
        config = self.config
        logits = _Logits.apply(x, self.weight) if torch.is_grad_enabled() else x.float() @ self.weight.T
        scores = logits.sigmoid() if config.scoring_func == "sigmoid" else logits.softmax(-1)
        biased = scores.detach() + self.e_score_correction_bias
        if config.topk_group < config.n_group:
            biased = self._within_best_groups(biased)
        expert_ids = biased.topk(config.num_experts_per_tok).indices
        routing_weights = scores.gather(1, expert_ids)
        if config.norm_topk_prob:
            routing_weights = routing_weights / (routing_weights.sum(-1, keepdim=True) + 1e-20)
        return routing_weights * config.routed_scaling_factor, Routing(expert_ids, scores)

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Group-limited routing: sets the scores [T, E] outside each token's `topk_group` best groups to −inf."""
        config = self.config
        groups = scores.unflatten(-1, (config.n_group, -1))
        ranked_by = min(2 if config.scoring_func == "sigmoid" else 1, groups.shape[-1])  # V3's rule, or V2's
        best_groups = groups.topk(ranked_by).values.sum(-1).topk(config.topk_group).indices
        closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best_groups, False)
        return groups.masked_fill(closed[..., None], -torch.inf).flatten(-2)

    def rebalance(self, load: Tensor, speed: Tensor | float) -> None:
        """Moves each bias towards an even load, given how many tokens chose each expert in the global batch."""
        self.e_score_correction_bias.add_(speed * (load.sum() - load * len(load)).sign().float())


def count_choices(expert_ids: Tensor, membership: Tensor, experts: int) -> Tensor:
    """[B, E]: how many tokens of each sequence chose each expert. membership[b, t] is 1 if token t is in sequence b."""
    return membership @ membership.new_zeros(len(expert_ids), experts).scatter(1, expert_ids, 1.0)


def balance_loss(scores: Tensor, membership: Tensor, counts: Tensor, length: int) -> Tensor:
    """The sequence-wise balance loss Σ f·P, summed over sequences of `length` real tokens.

    f is an expert's share of a sequence's choices, times the number of experts, and P is its mean share of the scores.
    `counts` [B, E] has the choices of whole sequences, made by the scores without the bias. Given those, the loss is a
    sum over tokens, so the tokens of a sequence may be passed in parts.
    """
    f = counts * scores.shape[-1] / counts.sum(-1, keepdim=True)
    p = membership @ (scores / (scores.sum(-1, keepdim=True) + 1e-20)) / length
    return (f * p).sum()
