"""A pretended operation for the tuner. Each candidate is told how long it takes, and how it misbehaves."""

import os
import signal
import time
from dataclasses import dataclass, field

import torch

from megatrain.precision.tuning.checks import Operation, Trial
from megatrain.precision.tuning.tuner import Tuner, TuningOptions

CPU = torch.device("cpu")
checked = []
"""(operation, candidate) of each check in this process."""


@dataclass(frozen=True)
class Pretended(Operation):
    seconds: dict
    faults: dict = field(default_factory=dict)

    def candidates(self):
        return list(self.seconds)

    def is_untried(self, candidate):
        return candidate.startswith("untried")

    def trials(self, candidate):
        checked.append((self.name, candidate))
        fault = self.faults.get(candidate)

        def run():
            if fault == "hangs":
                time.sleep(3600)
            if fault == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "refuses":
                raise RuntimeError("needs a newer\nlibrary")
            value = {"wrong": 2.0, "nan": torch.nan, "races": 1 + torch.rand(()).item() / 1000}.get(fault, 1.0)
            return [torch.tensor(value)]

        yield Trial(run, lambda found: abs(found[0].item() - 1), 0.01, True)

    def timed_calls(self, candidates):
        return [lambda name=name: self.seconds[name] for name in candidates]


def operation(name, seconds, faults=None, flops=1, kind="gemm"):
    return Pretended(name, kind, flops, 1, CPU, seconds, faults or {})


def reported_seconds(call, device):
    """In place of the clock: the pretended call says how long it took."""
    return call()


def choose(*operations, gather=lambda value: [value], **options):
    """The decisions by name, and the tuner."""
    checked.clear()
    tuner = Tuner(CPU, gather, "fp8", TuningOptions(**options))
    return {row.operation: row for row in tuner.choose(operations)}, tuner
