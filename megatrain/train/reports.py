"""What the host learns of a step: whether it was skipped, and whether any rank wishes to save or stop.

It travels on the device and is read a step later, so the host never waits for a device that has nothing queued.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatrain.train.stops import STOPS, Stop
from megatrain.train.trainer import Outcome, Trainer


class Verdict(NamedTuple):
    fault: tuple[str, str] | None  # the layer at fault and the problem, if the step was skipped
    finite: bool
    grad_norm: float
    recurred: bool  # it was one more of many spikes, and so was applied
    stop: Stop | None
    save: bool


class StepReport:
    """All ranks make one together, and all read the same from it."""

    def __init__(self, trainer: Trainer, step: int, samples: range, outcome: Outcome, wishes: Sequence[bool]) -> None:
        """`wishes` has one for each of STOPS, and then the wish to save."""
        self.step, self.samples, self.guard = step, samples, trainer.guard
        votes = torch.tensor(wishes, dtype=torch.float64).to(trainer.world.device, non_blocking=True)
        summed = trainer.world.sum(torch.cat([votes, self.guard.sums.flatten()]))
        flags = trainer.skipped, outcome.tally.all.isfinite().all(), self.guard.recurred
        numbers = outcome.tally.loss.sum(), outcome.grad_norm, self.guard.mean_norm
        verdict = torch.stack([value.double() for value in (*flags, *numbers)])
        self.values = torch.cat([verdict, summed]).to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if summed.is_cuda else None

    def read(self) -> Verdict:
        if self.arrived:
            self.arrived.synchronize()
        skipped, finite, recurred, loss, norm, mean_norm, *rest = self.values.tolist()
        votes, (save, *sums) = rest[: len(STOPS)], rest[len(STOPS) :]
        fault = self.guard.diagnose(sums, loss, mean_norm) if skipped else None
        return Verdict(fault, bool(finite), norm, bool(recurred), first_stop(votes), bool(save))


def first_stop(votes: Sequence[float]) -> Stop | None:
    return next((stop for stop, count in zip(STOPS, votes, strict=True) if count), None)
