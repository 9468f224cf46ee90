"""The training loss: cross-entropy at every depth, the experts' balance loss, and the layers' auxiliary losses.

Each term is a sum over the tokens in hand, divided by a count over the global batch. Adding up the results over
micro-batches, stages and ranks therefore gives the same loss and gradient however the work was split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.model.batch import Batch
from megatrain.model.context_parallel import ContextParallel
from megatrain.model.model import Model
from megatrain.model.router import Routing, balance_loss
from megatrain.precision import head_loss
from megatrain.spec.model import model_spec


class Tally:
    """The sums that a step's metrics come from. All are views of one FP64 tensor, so one all-reduce totals them."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        depths, experts = config.num_nextn_predict_layers + 1, config.n_routed_experts
        names = model_spec(config).auxiliary_losses
        sizes = [depths, depths, depths, 1, 1, config.n_blocks * experts, *[1] * len(names)]
        self.all = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        loss, correct, z_loss, balance, grad_squares, load, *auxiliary = self.all.split(sizes)
        self.loss, self.correct = loss, correct
        """By depth: the targets' cross-entropy, and how many were the likeliest token."""
        self.z_loss = z_loss
        """By depth: the squared log-sum-exp of the logits, if the run has a z-loss."""
        self.balance = balance
        """The balance loss, over sequences and layers."""
        self.grad_squares = grad_squares
        """The square of the gradient norm."""
        self.load = load.view(config.n_blocks, experts)
        """How many tokens chose each expert of each block."""
        self.auxiliary_losses = dict(zip(names, auxiliary, strict=True))
        """Each over sequences and layers."""


@dataclass(frozen=True)
class MicroBatch:
    """Some sequences of a global batch, with their weights in its loss."""

    batch: Batch
    depth_weights: Tensor
    """[depths + 1]: the weight of one target at each depth."""
    sequence_weight: float
    """The weight of one sequence, in the losses that are means over sequences."""
    tally: Tally
    """The global batch's, which all its micro-batches add to."""
    sequence_losses: Tensor | None = None
    """[B], in validation: each sequence's cross-entropy at depth 0 is added to it, as far as this rank has it."""


FurtherLoss = Callable[[Model, Tensor, MicroBatch, ContextParallel], Tensor]
"""Gives a rank's part of the user's own terms, from the trunk's output for its tokens."""


class Objective(nn.Module):
    """A model with its loss. This is the module that the engines shard and call."""

    def __init__(self, model: Model, recompute: str = "none", balance_weight: float = 0, z_weight: float = 0) -> None:
        super().__init__()
        self.model, self.recompute, self.balance_weight = model, recompute, balance_weight
        self.z_weight = z_weight
        self.further_loss: FurtherLoss | None = None

    def forward(
        self, micro: MicroBatch, span: range | None = None, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs a span of units, as `Model.run`. Returns the residual stream, and their part of the loss."""
        trains = torch.is_grad_enabled()
        context = self.model.context(micro.batch, self.recompute if trains else "none")
        out, ranks = self.model.run(context, span, hidden), context.context_parallel
        loss = torch.zeros((), device=out.hidden.device)
        if out.head_inputs:
            loss = loss + self.cross_entropy(out.head_inputs, micro, ranks)
        if self.further_loss and trains and 0 in out.head_inputs:
            loss = loss + self.further_loss(self.model, out.head_inputs[0], micro, ranks)
        if out.routings and trains:
            loss = loss + self.balance_weight * micro.sequence_weight * self.balance(out.routings, micro, ranks)
        for name, terms in out.losses.items():
            total = torch.stack(terms).sum()
            micro.tally.auxiliary_losses[name] += total.detach()
            loss = loss + total * micro.sequence_weight
        return out.hidden, loss

    def cross_entropy(self, head_inputs: dict[int, Tensor], micro: MicroBatch, ranks: ContextParallel) -> Tensor:
        """The weighted loss of these depths. They pass the head together, so that its gradient is formed once."""
        head, sequence_parallel = self.model.head, self.model.sequence_parallel
        depths, count = slice(min(head_inputs), max(head_inputs) + 1), len(head_inputs)
        states = [sequence_parallel.gather(state) for state in head_inputs.values()]
        hidden = torch.cat(states) if count > 1 else states[0]
        target_weights = micro.depth_weights[depths].repeat_interleave(len(states[0]))
        from_all_shards = sequence_parallel.stack if len(head.weight) < head.size else None
        targets = ranks.own(micro.batch.targets[depths], dim=2).flatten()
        total, losses, correct, z_losses = head_loss(
            hidden, head, targets, target_weights, head.first_id, from_all_shards, self.z_weight
        )
        if self.z_weight:
            micro.tally.z_loss[depths] += z_losses.detach().view(count, -1).sum(1, dtype=torch.float64)
        micro.tally.loss[depths] += losses.detach().view(count, -1).sum(1, dtype=torch.float64)
        if micro.sequence_losses is not None and 0 in head_inputs:
            micro.sequence_losses.add_(losses.view(count, len(micro.batch), -1)[0].sum(1, dtype=torch.float64))
        micro.tally.correct[depths] += correct.view(count, -1).sum(1)
        return total

    def balance(self, routings: dict[int, Routing], micro: MicroBatch, ranks: ContextParallel) -> Tensor:
        """The sum of the layers' sequence-wise balance losses. It also counts each expert's load, for the bias."""
        layers: list[Any] = list(routings.values())
        shares = torch.stack([routing.shares for routing in layers])
        chosen, unbiased = torch.stack([routing.counts for routing in layers]).sum(2, dtype=torch.int32).unbind(2)
        micro.tally.load[min(routings) : max(routings) + 1] += chosen.sum(1)
        top_k, sequence_parallel = self.model.config.num_experts_per_tok, self.model.sequence_parallel
        loss = balance_loss(shares, ranks.sum(unbiased), len(micro.batch), top_k, sequence_parallel)
        micro.tally.balance += loss.detach()
        return loss
