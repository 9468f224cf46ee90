"""The training loss: next token, the MTP chain, expert balance, and the indexers' divergence.

Each term is a sum over the tokens in hand, divided by a count over the global batch. Adding up the results over
micro-batches, stages and ranks therefore gives the same loss and gradient however the work was split.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.model.model import Model
from megatrain.model.router import Routing, balance_loss, count_choices
from megatrain.precision import head_loss

IGNORE = -1


def document_ids(samples: Tensor, eos_id: int) -> Tensor:
    """A separator belongs to the document that it ends."""
    ends = samples == eos_id
    return ends.cumsum(1) - ends.long()


def make_targets(samples: Tensor, depths: int, documents: Tensor | None) -> Tensor:
    """From samples [B, S + 1] to [depths + 1, B, S]: depth k at position i predicts token i + k + 1."""
    length = samples.shape[1] - 1
    targets = samples.new_full((depths + 1, len(samples), length), IGNORE)
    for depth in range(depths + 1):
        ahead = samples[:, depth + 1 :]
        if documents is not None:
            ahead = ahead.where(documents[:, depth + 1 :] == documents[:, : length - depth], IGNORE)
        targets[depth, :, : length - depth] = ahead
    return targets


class Tally:
    """Sums over a batch, as views of one tensor so that one reduction totals them over ranks."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        depths, experts = config.num_nextn_predict_layers + 1, config.n_routed_experts
        sizes = [depths, depths, 1, 1, 1, config.n_blocks * experts]
        self.all = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        self.loss, self.correct, self.balance, self.divergence, self.grad_squares, load = self.all.split(sizes)
        self.load = load.view(config.n_blocks, experts)


@dataclass(frozen=True)
class MicroBatch:
    ids: Tensor  # [B, S]
    targets: Tensor  # [depths + 1, B, S]
    documents: Tensor | None  # [B, S]
    depth_weights: Tensor  # [depths + 1]: the weight of one target in the loss
    sequence_weight: float  # of one sequence, in the losses that are means over sequences
    tally: Tally

    def split(self, size: int) -> list["MicroBatch"]:
        ids, targets = self.ids.split(size), self.targets.split(size, 1)
        documents = [None] * len(ids) if self.documents is None else self.documents.split(size)
        return [replace(self, ids=i, targets=t, documents=d) for i, t, d in zip(ids, targets, documents, strict=True)]


class Objective(nn.Module):
    def __init__(self, model: Model, recompute: str = "none", balance_weight: float = 0) -> None:
        super().__init__()
        self.model, self.recompute, self.balance_weight = model, recompute, balance_weight

    def forward(
        self, batch: MicroBatch, span: range | None = None, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The hidden state after a span of units, and their part of the loss."""
        context = self.model.context(batch.ids, batch.documents, self.recompute if torch.is_grad_enabled() else "none")
        out = self.model.run(batch.ids, context, span, hidden)
        loss = torch.zeros((), device=batch.ids.device)
        if out.states:
            loss = loss + self.prediction_loss(out.states, batch)
        if out.routings and torch.is_grad_enabled():
            loss = loss + self.balance_weight * batch.sequence_weight * self.balance(out.routings, batch)
        if out.divergences:
            divergence = torch.stack(out.divergences).sum()
            batch.tally.divergence += divergence.detach()
            loss = loss + divergence * batch.sequence_weight
        return out.hidden, loss

    def prediction_loss(self, states: dict[int, Tensor], batch: MicroBatch) -> Tensor:
        """All depths pass the head together, so that its gradient is formed once."""
        head, split, depths = self.model.head, self.model.split, slice(min(states), max(states) + 1)
        hidden = torch.cat([split.gather(state) for state in states.values()])
        weights = batch.depth_weights[depths].repeat_interleave(batch.ids.numel())
        sharded = split.stack if len(head.weight) < head.size else None
        targets = batch.targets[depths].flatten()
        total, losses, correct = head_loss(hidden, head, targets, weights, head.first_id, sharded)
        batch.tally.loss[depths] += losses.detach().view(len(states), -1).sum(1, dtype=torch.float64)
        batch.tally.correct[depths] += correct.view(len(states), -1).sum(1)
        return total

    def balance(self, routings: dict[int, Routing], batch: MicroBatch) -> Tensor:
        """Counts each expert's load, and gives the sum of the layers' sequence-wise losses."""
        config, split, (sequences, length) = self.model.config, self.model.split, batch.ids.shape
        token = split.own(torch.arange(sequences * length, device=batch.ids.device))
        member = token // length == torch.arange(sequences, device=token.device)[:, None]
        layers, counts = [], []
        for block, (ids, scores) in routings.items():
            live = length - config.depth_of(block)  # depth k has S − k real positions
            membership = (member & (token % length < live)).float()
            batch.tally.load[block] += count_choices(ids, membership, config.n_routed_experts).sum(0)
            counts.append(count_choices(scores.topk(ids.shape[1]).indices, membership, config.n_routed_experts))
            layers.append((scores, membership, live))
        whole = split.stack(torch.stack(counts)).sum(0)
        loss = torch.stack([balance_loss(s, m, c, n) for (s, m, n), c in zip(layers, whole, strict=True)]).sum()
        batch.tally.balance += loss.detach()
        return loss
