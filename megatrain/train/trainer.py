"""One optimizer step, on any engine and layout.

A step is `forward_backward`, the guard's decision whether to apply it, and `update`. All of it is queued on the device,
and the host waits for none of it. The trainer also hands out its state, as pieces and counters, for checkpoints.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.config.layout import resolve_layout
from megatrain.model.batch import IGNORE, Batch
from megatrain.model.initialisation import MergedIds, initialise
from megatrain.model.objective import FurtherLoss, MicroBatch, Tally
from megatrain.model.pieces import Piece
from megatrain.optim.optimizer import Optimizer
from megatrain.optim.qk_clip import QKClip
from megatrain.optim.quantile_balance import QuantileBalance
from megatrain.parallel.engine import Engine, WithTables
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.model_part import ModelPart, build_part
from megatrain.parallel.multiprocessors import multiprocessors_for_nccl
from megatrain.parallel.tables import lookup_tables
from megatrain.parallel.torch_engine import TorchEngine
from megatrain.parallel.world import World
from megatrain.precision.choice import checked_precision
from megatrain.precision.tuning.tuner import TuningOptions
from megatrain.schema.fields import value_at
from megatrain.spec.layers.moe import balances_by_quantiles
from megatrain.train.cuda_graphs import CudaGraphs
from megatrain.train.guard import Guard


@dataclass(frozen=True)
class Outcome:
    """Totals over the global batch. They stay on the device until someone reads them."""

    tally: Tally
    targets: Tensor
    """The number of targets at each depth."""

    @property
    def losses(self) -> Tensor:
        """The mean cross-entropy at each depth."""
        return self.tally.loss / self.targets.clamp(min=1)

    @property
    def accuracies(self) -> Tensor:
        return self.tally.correct / self.targets.clamp(min=1)

    @property
    def grad_norm(self) -> Tensor:
        return self.tally.grad_squares[0].sqrt()


class Trainer:
    """One rank's part of the model, with its engine and optimizer. All ranks call each method together."""

    def __init__(
        self, config: Config, world: World, merged_ids: MergedIds = tuple, tuning: TuningOptions | None = None
    ) -> None:
        self.config, self.world, self.merged_ids = config, world, merged_ids
        self.layout = resolve_layout(config, world.size)
        self.mesh = Mesh(self.layout, world)
        precision = checked_precision(config, self.layout.micro_batch_size, world.device, world.gather, tuning)
        precision.reserve_multiprocessors(multiprocessors_for_nccl(config, world.size))
        stage = self.mesh.whole_stage() if balances_by_quantiles(config) else None
        part = build_part(config, self.layout, self.mesh, precision)
        self.objective = part.objective
        self.model, self.engine = part.model, _start_engine(config, part, world)
        if lookup_tables(self.model):
            self.engine = WithTables(self.engine, self.model)
        parameters, shards = self.model.spec.parameters, self.engine.shards()
        self.optimizer = Optimizer(config.optimizer, parameters, shards, world, self.mesh, precision.dtype)
        self.qk_clip = QKClip(config.optimizer.qk_clip, self.model, world) if config.optimizer.qk_clip else None
        self.quantiles = None if stage is None else QuantileBalance(self.model, stage, world.device)
        # On the device, so that a captured CUDA graph follows the schedules.
        self.lr, self.mtp_weight, self.bias_speed = (torch.zeros((), device=world.device) for _ in range(3))
        self.graphs = CudaGraphs(config, world, self.model, self.engine)
        self.guard = Guard(config, self.model, world.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=world.device)
        """Whether the last step was skipped."""

    def add_loss(self, loss: FurtherLoss) -> None:
        """Adds the user's terms to the objective. A CUDA graph would freeze their Python."""
        self.objective.further_loss = loss
        self.graphs.enabled = False

    def schedule(self, step: int) -> None:
        """Sets the recipe and the rates that hold at this step."""
        train = self.config.train
        self.model.precision.at_step(step)
        self.lr.fill_(self.config.optimizer.lr_at(step, train.steps))
        self.mtp_weight.fill_(value_at(train.mtp_weight, step))
        self.bias_speed.fill_(value_at(train.bias_update_speed, step))

    def share(self, samples: range) -> range:
        """The samples of a global batch that this rank reads."""
        return samples[self.mesh.dp.rank :: self.mesh.dp.size]

    def step(self, batch: Batch) -> Outcome:
        """Trains on this rank's share of a global batch, at the rates that `schedule` set."""
        outcome = self.forward_backward(batch)
        self.skipped.copy_(self.guard.rejects(outcome.tally.all, outcome.grad_norm, self.optimizer.steps))
        self.update(outcome, self.skipped)
        return outcome

    def probe(self, batch: Batch) -> Outcome:
        """Runs a step that changes nothing, to see the gradient that the weights have on this batch."""
        outcome = self.forward_backward(batch)
        self.update(outcome, torch.ones_like(self.skipped))
        return outcome

    def forward_backward(self, batch: Batch, sequence_losses: Tensor | None = None) -> Outcome:
        """Runs forward. With gradients enabled it also runs backward, and sums the gradients over the global batch.

        Validation passes `sequence_losses` [B], for the micro-batches to add to.
        """
        tally, targets = Tally(self.config.model, self.world.device), self._count_targets(batch)
        depths = len(targets) - 1
        loss_weights = torch.cat([self.mtp_weight.new_ones(1), self.mtp_weight.expand(depths) / depths])
        depth_weights, sequence_weight = loss_weights / targets.clamp(min=1), 1 / (len(batch) * self.layout.dp)
        parts = batch.split(self.layout.micro_batch_size)
        losses = [None] * len(parts) if sequence_losses is None else sequence_losses.split(self.layout.micro_batch_size)
        micro_batches = [
            MicroBatch(part, depth_weights, sequence_weight, tally, own)
            for part, own in zip(parts, losses, strict=True)
        ]
        self.graphs.prepare(micro_batches)
        self.guard.sums.zero_()
        if self.quantiles is not None:
            self.quantiles.histograms.zero_()
        self.graphs.run(micro_batches)
        if torch.is_grad_enabled():
            tally.grad_squares += self.guard.gradient_squares(self.engine.shards())
        self.world.sum(tally.all)
        return Outcome(tally, targets)

    def _count_targets(self, batch: Batch) -> Tensor:
        """At each depth, over the global batch. The tensor- and pipeline-parallel ranks all have the same samples."""
        ranks_with_same_samples = self.world.size // self.layout.dp
        return self.world.sum((batch.targets != IGNORE).sum((1, 2))) // ranks_with_same_samples

    def update(self, outcome: Outcome, skip: Tensor) -> None:
        """Clips, then moves weights and router biases. All ranks have the same outcome, so all skip together."""
        shards = self.engine.shards()
        self.optimizer.step(shards, self.lr, outcome.grad_norm, skip)
        if self.qk_clip is not None:
            self.qk_clip.step(shards, skip)
        if self.quantiles is not None:
            self.quantiles.step(moves=(self.bias_speed > 0) & ~skip)
        else:
            for block, router in self.model.routers():
                if router.weight.requires_grad:
                    router.rebalance(outcome.tally.load[block], self.bias_speed * ~skip)
        self.engine.weights_changed()

    def initialise(self) -> None:
        """Gives every weight its initial value."""
        for piece in self.pieces(moments=False):
            initialise(piece, self.config.model, self.config.run.seed, self.merged_ids)
        self.engine.weights_changed()

    def reset(self) -> None:
        """Returns the weights, the optimizer and the guard to how they were before step 1."""
        for piece in self.pieces():
            piece.data.zero_()
        self.initialise()
        self.restore({"updates": 0})

    def pieces(self, moments: bool = True, primary_only: bool = False) -> Iterator[Piece]:
        """Views of this rank's weights and optimizer state. After writing to them, call `engine.weights_changed`."""
        for shard in self.engine.shards():
            if shard.primary or not primary_only:
                yield from shard.pieces()
                if moments:
                    yield from self.optimizer.pieces(shard)

    def counters(self) -> dict[str, Any]:
        """The state that is not in `pieces`."""
        counters: dict[str, Any] = {"updates": int(self.optimizer.steps), **self.guard.counters()}
        if self.world.size > 1:  # the limit may be lower than the user's, for lack of memory
            counters["merged_wgrads"] = {"limit": self.config.parallel.max_merged_wgrads, "ranks": self.world.size}
        kernels = self.model.precision.chosen
        return counters | {"kernels": kernels} if kernels else counters

    def restore(self, counters: dict[str, Any]) -> None:
        """Ends the loading of a checkpoint, once its tensors have been written to `pieces`."""
        self.optimizer.steps.fill_(counters["updates"])
        self.guard.restore(counters)
        self.engine.weights_changed()


def _start_engine(config: Config, part: ModelPart, world: World) -> Engine:
    if config.parallel.engine == "deepspeed":
        from megatrain.parallel.deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine(part, world)
    return TorchEngine(part, world)
