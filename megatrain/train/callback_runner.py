"""Collects a run's callbacks, checks them, and calls their methods for the objective and for the loop.

A loss term is summed over each rank's own targets and divided by the global count, just as the cross-entropy is.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, SupportsFloat

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.callbacks import Callback, RunState, Tokens, ValidatedRun
from megatrain.config import Config
from megatrain.config.plugins import import_plugins
from megatrain.errors import UserError
from megatrain.model import Model
from megatrain.model.batch import IGNORE
from megatrain.model.context_parallel import ContextParallel
from megatrain.model.objective import MicroBatch
from megatrain.parallel.world import World
from megatrain.train.metrics import Row

METHODS = ("token_loss", "metrics", "evaluate")


def collect_callbacks(config: Config, given: Sequence[Callback]) -> list[Callback]:
    """Returns the callbacks that the run's plugins list in their `callbacks`, and then those `given`."""
    found: list[Any] = []
    for plugin in import_plugins(config.run.plugins):
        classes = [each for each in vars(plugin).values() if isinstance(each, type) and issubclass(each, Callback)]
        own = [each.__name__ for each in classes if each.__module__ == plugin.__name__]
        listed = getattr(plugin, "callbacks", None if own else [])
        if not isinstance(listed, list | tuple):
            example = own[0] if own else "MyCallback"
            raise UserError(f"the plugin {plugin.__name__} must list its callbacks, as in callbacks = [{example}()]")
        found += listed
    found = list({id(callback): callback for callback in [*found, *given]}.values())
    for callback in found:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not an instance of a subclass of megatrain.Callback")
        if not any(_defines(callback, method) for method in METHODS):
            raise UserError(f"the callback {type(callback).__name__} defines none of {', '.join(METHODS)}")
        if _defines(callback, "evaluate") and not config.train.validate_every:
            raise UserError(f"{type(callback).__name__}.evaluate follows each validation; set train.validate_every")
        if _defines(callback, "token_loss") and config.train.freeze_trunk:
            raise UserError(f"{type(callback).__name__}.token_loss trains the trunk; set train.freeze_trunk=false")
    return found


def _defines(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


class CallbackRunner:
    """Every rank has one, and all call each method together."""

    def __init__(self, callbacks: Sequence[Callback], world: World) -> None:
        self.world = world
        losses, self.measuring, self.evaluating = ([c for c in callbacks if _defines(c, name)] for name in METHODS)
        self.losses: dict[str, Callback] = {}
        """By the name of the term's metric, which for a class `LogitPenalty` is `logit_penalty_loss`."""
        for callback in losses:
            name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(callback).__name__).lower().removesuffix("_loss")
            if f"{name}_loss" in self.losses:
                raise UserError(f"two callbacks would log {name}_loss; give one of them another class name")
            self.losses[f"{name}_loss"] = callback
        self.step = 0
        self.sums = self.step_sums = torch.zeros(len(self.losses), dtype=torch.float64, device=world.device)

    @contextmanager
    def during(self, step: int) -> Iterator[None]:
        """Wraps a step. What passes outside it add to `sums`, such as the probes after a spike, is not logged."""
        self.step = step
        if not self.losses:
            yield
            return
        self.sums.zero_()
        yield
        self.step_sums = self.sums.clone()

    def loss(self, model: Model, hidden: Tensor, micro: MicroBatch, ranks: ContextParallel) -> Tensor:
        """Returns this rank's part of all terms, given the trunk's output for its tokens."""
        ids, targets = (
            model.sequence_parallel.own(ranks.own(whole).flatten())
            for whole in (micro.batch.ids, micro.batch.targets[0])
        )
        logits = cache(partial(_logits, model, hidden))
        tokens = Tokens(self.step, ids, targets.clamp(min=0), hidden, logits)
        sums = []
        for callback in self.losses.values():
            losses = callback.token_loss(tokens)
            if not (isinstance(losses, Tensor) and losses.shape == targets.shape and losses.requires_grad):
                raise UserError(
                    f"{type(callback).__name__}.token_loss must return a tensor of shape [{len(targets)}], one value "
                    "for each token, that is computed from tokens.hidden or tokens.logits() with their gradient"
                )
            sums.append(torch.where(targets == IGNORE, 0, losses.float()).sum())
        terms = torch.stack(sums) * micro.depth_weights[0]
        self.sums += terms.detach()
        return terms.sum()

    def add_metrics(self, config: Config, row: Row) -> None:
        """Adds the last step's loss terms to its row, and then the callbacks' own metrics."""
        terms = self.world.sum(self.step_sums).tolist() if self.losses else []
        for (name, callback), term in zip(self.losses.items(), terms, strict=True):
            _add(row, {name: term}, callback)
        for callback in self.measuring:
            _add(row, callback.metrics(RunState(config, row["step"], self.world.rank, dict(row))), callback)

    def add_evaluations(self, config: Config, row: Row, checkpoint: Path) -> None:
        """Adds, on rank 0, what the callbacks make of this step's checkpoint. The other ranks wait."""
        for callback in self.evaluating if self.world.rank == 0 else ():
            _add(row, callback.evaluate(ValidatedRun(config, row["step"], 0, dict(row), checkpoint)), callback)
        self.world.gather(None)


def _logits(model: Model, hidden: Tensor) -> Tensor:
    """Under tensor parallelism a rank has part of the vocabulary, and so computes that part for all ranks' tokens."""
    ranks, head = model.sequence_parallel, model.head
    part = head(ranks.gather(hidden)).float()
    return ranks.scatter(F.pad(part, (head.first_id, head.size - head.first_id - part.shape[1])))


def _add(row: Row, numbers: Any, callback: Callback) -> None:
    name = type(callback).__name__
    if not isinstance(numbers, Mapping):
        raise UserError(f"{name} must return its metrics as a dict of numbers, and returned {numbers!r:.80}")
    for key, value in numbers.items():
        if not isinstance(key, str) or key in row:
            raise UserError(f"{name} logs the metric {key!r}, which is taken or is not text; give it another name")
        if not isinstance(value, SupportsFloat) or getattr(value, "ndim", 0) > 0:
            raise UserError(f"{name}'s metric {key} must be one number, and is {value!r:.80}")
        row[key] = float(value)
