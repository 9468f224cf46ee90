"""What the tuner knows of an operation, and how it checks one of its candidates against the definition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.errors import UserError
from megatrain.kernels.timing import now

REPEATS = 3


class Trial(NamedTuple):
    """A candidate on one set of inputs."""

    run: Callable[[], Sequence[Tensor]]
    error: Callable[[Sequence[Tensor]], float]
    """The relative distance of those results from the definition's."""
    tolerance: float
    repeats: bool
    """Whether each run must give the same bits."""


@dataclass(frozen=True)
class Operation(ABC):
    """One thing to choose a kernel for, at the size at which a rank runs it."""

    name: str
    """A run records its choice under this, so it names no size that a resume may change without changing the layout."""
    kind: str
    """Operations of one kind share their candidates' code, so a fault in one of them counts for all."""
    flops: float
    """Of one call, as it is timed."""
    calls: float
    """How many such calls a micro-batch makes in the whole model."""
    device: torch.device

    @abstractmethod
    def candidates(self) -> list[str]:
        """The kernels that this rank has for it, the default first."""

    def is_untried(self, candidate: str) -> bool:
        """Whether the candidate has never run on hardware, and so might hang or spoil the process."""
        return False

    @abstractmethod
    def trials(self, candidate: str) -> Iterator[Trial]:
        """The comparisons that the candidate has to pass."""

    @abstractmethod
    def timed_calls(self, candidates: Sequence[str]) -> list[Callable[[], Any]]:
        """For each candidate, a call that runs it as a step would."""

    def describe_size(self) -> list[int]:
        """What its speed depends on, besides its name and the machine."""
        return [round(self.flops)]


class Finding(NamedTuple):
    """How a candidate's trials went."""

    problem: str | None = None
    is_faulty: bool = False
    """It gave a wrong result, hung or crashed. One that only refused the inputs is not faulty."""
    uncounted_seconds: float = 0.0
    """Spent on compiling, or on waiting for a hang. The tuner's budget leaves these out."""


def examine(operation: Operation, candidate: str) -> Finding:
    """Runs the candidate's trials in this process."""
    compiling = 0.0
    try:
        for trial in operation.trials(candidate):
            start = now(operation.device)
            found = trial.run()
            compiling += now(operation.device) - start
            error = trial.error(found)
            if not error <= trial.tolerance:
                return Finding(f"off by {error:.2g}, where at most {trial.tolerance:.2g} is expected", True, compiling)
            if trial.repeats and not all(all(map(torch.equal, found, trial.run())) for _ in range(REPEATS)):
                return Finding("its results differ from run to run", True, compiling)
    except Exception as error:  # a library that is too old, a compiler's error, too little memory
        _require_working_device(operation, candidate)
        return Finding(describe_error(error), False, compiling)
    return Finding(None, False, compiling)


def _require_working_device(operation: Operation, candidate: str) -> None:
    """After a fault on the device, every later call fails. Only here is it still known which kernel caused it."""
    try:
        now(operation.device)
    except RuntimeError as error:
        raise UserError(
            f"{candidate} caused a fault on the GPU in {operation.name} ({describe_error(error)}); "
            "try precision.backend=triton, which runs only the default kernels"
        ) from error


def describe_error(error: Exception) -> str:
    """The error in one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
