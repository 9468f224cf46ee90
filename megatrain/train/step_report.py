"""Brings to the host what it must know of a step: whether it was skipped, and whether any rank wants to save or stop.

The ranks' votes ride on one small all-reduce, and the result is copied to the host without waiting. The loop reads it
a step later, so the host never waits for a device that has nothing queued.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatrain.recovery.stops import STOPS, Stop, first_stop
from megatrain.train.trainer import Outcome, Trainer


class Verdict(NamedTuple):
    """What became of a step. It is the same on every rank."""

    fault: tuple[str, str] | None
    """The layer at fault and the problem, if the step was skipped."""
    finite: bool
    """Whether all losses and gradients were finite."""
    grad_norm: float
    recurred: bool
    """Whether it was one more of many gradient spikes, and so was applied."""
    stop: Stop | None
    save: bool


class StepReport:
    """A verdict on its way to the host. All ranks create one together, right after the step is queued.

    `stop_votes` says for each of STOPS whether this rank has that reason, and `save_vote` whether it wants a save.
    """

    def __init__(
        self, trainer: Trainer, step: int, samples: range, outcome: Outcome, stop_votes: Sequence[bool], save_vote: bool
    ) -> None:
        self.step = step
        self.samples = samples
        self.guard = trainer.guard
        votes = torch.tensor([*stop_votes, save_vote], dtype=torch.float64).to(trainer.world.device, non_blocking=True)
        summed = trainer.world.sum(torch.cat([votes, self.guard.sums.flatten()]))
        # All ranks agree on these already. `read` unpacks them in the same order.
        flags = trainer.skipped, outcome.tally.all.isfinite().all(), self.guard.recurred
        numbers = outcome.tally.loss.sum(), outcome.grad_norm, self.guard.mean_norm
        agreed = torch.stack([value.double() for value in (*flags, *numbers)])
        self.values = torch.cat([agreed, summed]).to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if summed.is_cuda else None

    def read(self) -> Verdict:
        """Waits until the device has finished the step, and returns the verdict."""
        if self.arrived:
            self.arrived.synchronize()
        skipped, finite, recurred, loss, norm, mean_norm, *summed = self.values.tolist()
        stop_votes = summed[: len(STOPS)]
        save_votes, *layer_sums = summed[len(STOPS) :]
        fault = self.guard.diagnose(layer_sums, loss, mean_norm) if skipped else None
        return Verdict(fault, bool(finite), norm, bool(recurred), first_stop(stop_votes), bool(save_votes))
