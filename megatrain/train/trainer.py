"""One optimizer step, on any engine and layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.config.layout import resolve_layout
from megatrain.model.objective import IGNORE, MicroBatch, Tally, document_ids, make_targets
from megatrain.model.pieces import Piece, initialise
from megatrain.optim.adamw import AdamW
from megatrain.parallel.engine import Engine, ModelPart, WithTables, build_part
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.torch_engine import TorchEngine
from megatrain.parallel.world import World
from megatrain.precision.choice import checked_precision
from megatrain.schema.fields import value_at
from megatrain.train.guard import Guard


@dataclass(frozen=True)
class Outcome:
    """Totals over the global batch. They stay on the device until someone reads them."""

    tally: Tally
    targets: Tensor  # by depth

    @property
    def losses(self) -> Tensor:
        return self.tally.loss / self.targets.clamp(min=1)

    @property
    def accuracies(self) -> Tensor:
        return self.tally.correct / self.targets.clamp(min=1)

    @property
    def grad_norm(self) -> Tensor:
        return self.tally.grad_squares[0].sqrt()


class Trainer:
    def __init__(self, config: Config, world: World, eos_id: int, merged_ids: Sequence[int] = ()) -> None:
        self.config, self.world, self.eos_id, self.merged_ids = config, world, eos_id, merged_ids
        self.layout = resolve_layout(config, world.size)
        self.mesh = Mesh(self.layout, world)
        precision = checked_precision(config, self.layout.micro_batch_size, world.device, world.gather)
        part = build_part(config, self.layout, self.mesh, precision)
        self.model, self.engine = part.model, _start_engine(config, part, world)
        if config.model.engram_layers:
            self.engine = WithTables(self.engine, self.model)
        self.optimizer = AdamW(config.optimizer, self.engine.shards(), world.device)
        # On the device, so that a captured CUDA graph follows the schedules.
        self.lr, self.mtp_weight, self.bias_speed = (torch.zeros((), device=world.device) for _ in range(3))
        self.guard = Guard(config, self.model, world.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=world.device)  # the last step

    def initialise(self) -> None:
        for piece in self.pieces(moments=False):
            initialise(piece, self.config.model, self.config.run.seed, self.merged_ids)
        self.engine.weights_changed()

    def reset(self) -> None:
        """As before step 1."""
        for piece in self.pieces():
            piece.data.zero_()
        self.initialise()
        self.restore({"updates": 0})

    def counters(self) -> dict[str, Any]:
        """The state that is not in `pieces`."""
        return {"updates": int(self.optimizer.steps), **self.guard.counters()}

    def restore(self, counters: dict[str, Any]) -> None:
        """Sets the state that is not in `pieces`. Call it once those have been filled."""
        self.optimizer.steps.fill_(counters["updates"])
        self.guard.restore(counters)
        self.engine.weights_changed()

    def pieces(self, moments: bool = True, primary_only: bool = False) -> Iterator[Piece]:
        """Views of this rank's state. After writing to them, call `engine.weights_changed`."""
        for shard in self.engine.shards():
            if shard.primary or not primary_only:
                yield from shard.pieces()
                yield from self.optimizer.pieces(shard) if moments else ()

    def share(self, samples: range) -> range:
        """The samples of a global batch that this rank reads."""
        return samples[self.mesh.dp.rank :: self.mesh.dp.size]

    def schedule(self, step: int) -> None:
        train = self.config.train
        self.model.precision.at_step(step)
        self.lr.fill_(self.config.optimizer.lr_at(step, train.steps))
        self.mtp_weight.fill_(value_at(train.mtp_weight, step))
        self.bias_speed.fill_(value_at(train.bias_update_speed, step))

    def step(self, samples: Tensor) -> Outcome:
        """Trains on this rank's share [B, S + 1] of a global batch, at the rates that `schedule` set."""
        outcome = self.forward_backward(samples)
        self.skipped.copy_(self.guard.rejects(outcome.tally.all, outcome.grad_norm, self.optimizer.steps))
        self.update(outcome, self.skipped)
        return outcome

    def probe(self, samples: Tensor) -> Outcome:
        """Runs a step that changes nothing, to see the gradient that the weights have on these samples."""
        outcome = self.forward_backward(samples)
        self.update(outcome, torch.ones_like(self.skipped))
        return outcome

    def forward_backward(self, samples: Tensor, real: int | None = None) -> Outcome:
        """Forward, and with gradients enabled backward and reduce. Only the first `real` samples have targets."""
        batch, counts = self._batch(samples, real)
        self.guard.sums.zero_()
        self.engine.run(batch.split(self.layout.micro_batch_size))
        if torch.is_grad_enabled():
            batch.tally.grad_squares += self.guard.gradient_squares(self.engine.shards())
        self.world.sum(batch.tally.all)
        return Outcome(batch.tally, counts)

    def update(self, outcome: Outcome, skip: Tensor) -> None:
        """Clips, then moves weights and router biases. All ranks have the same outcome, so all skip together."""
        self.optimizer.step(self.engine.shards(), self.lr, outcome.grad_norm, skip)
        for block, router in self.model.routers():
            if router.weight.requires_grad:
                router.rebalance(outcome.tally.load[block], self.bias_speed * ~skip)
        self.engine.weights_changed()

    def _batch(self, samples: Tensor, real: int | None) -> tuple[MicroBatch, Tensor]:
        """This rank's share, weighted by the global batch's counts; and those counts of targets, by depth."""
        model, depths = self.config.model, self.config.model.num_nextn_predict_layers
        documents = document_ids(samples, self.eos_id) if self.config.data.mask_documents else None
        targets = make_targets(samples, depths, documents)
        if real is not None:
            targets[:, real:] = IGNORE
        counts = self.world.sum((targets != IGNORE).sum((1, 2))) // (self.world.size // self.layout.dp)
        weights = torch.cat([self.mtp_weight.new_ones(1), self.mtp_weight.expand(depths) / depths])
        inputs = samples[:, :-1], targets, None if documents is None else documents[:, :-1]
        sequences, tally = len(samples) * self.layout.dp, Tally(model, samples.device)
        return MicroBatch(*inputs, weights / counts.clamp(min=1), 1 / sequences, tally), counts


def _start_engine(config: Config, part: ModelPart, world: World) -> Engine:
    if config.parallel.engine == "deepspeed":
        from megatrain.parallel.deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine(part, world)
    return TorchEngine(part, world)
