"""Settles on one kernel for each operation, on all ranks together.

An operation takes the kernel that the run recorded, or else the fastest in the cache, or else the fastest that is
measured now. Any kernel but the default first passes its check on every rank. The ranks go through the operations in
step, and decide only from what they have gathered, so all decide alike. Each goes through the whole model's operations,
whatever its pipeline stage.
"""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from megatrain.errors import UserError
from megatrain.kernels.timing import best_seconds
from megatrain.precision.tuning.cache import TimingCache, Timings, describe_machine
from megatrain.precision.tuning.checks import Finding, Operation, describe_error, examine
from megatrain.precision.tuning.child import Child
from megatrain.precision.tuning.table import Decision

Gather = Callable[[Any], list[Any]]
"""Gives each rank the list of all ranks' values."""
BUDGET_VARIABLE = "MEGATRAIN_TUNING_SECONDS"
MARGIN = 1.03
"""A candidate gives way to a later one only if it takes more than this times as long, so that noise decides nothing."""
ROUNDS = 3


@dataclass(frozen=True)
class TuningOptions:
    """What the command that tunes has to say."""

    recorded: Mapping[str, str | None] = field(default_factory=dict)
    """The record of the checkpoint that the run goes on from."""
    uses_cache: bool = True
    """Whether this rank reads and writes the cache for all."""
    measures_all: bool = False
    """Time each operation anew, even one that is cached or has a single candidate."""
    say: Callable[[str], None] = lambda line: None
    on_progress: Callable[[], None] = lambda: None
    """Called whenever the ranks meet, which they do after each candidate."""


def budget_seconds() -> float:
    """How long tuning may take, apart from compiling. With 0, whatever is not recorded runs its default."""
    text = os.environ.get(BUDGET_VARIABLE) or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UserError(f"{BUDGET_VARIABLE}={text} must be a number of seconds; 0 turns the timing of kernels off")
    return seconds


def preferred(candidates: Sequence[str], seconds: Mapping[str, float]) -> str:
    """The first of the timed candidates that no other is clearly faster than."""
    return next(name for name in candidates if name in seconds and seconds[name] <= MARGIN * min(seconds.values()))


class Tuner:
    """All ranks create one together, and call `choose` together. `settings` sets this recipe's cache entries apart."""

    def __init__(self, device: torch.device, gather: Gather, settings: str, options: TuningOptions) -> None:
        self.device, self.settings, self.options, self._gather = device, settings, options, gather
        self.notes: list[str] = []
        """What the user must be told, a line each."""
        self.child = Child(device)
        self.faulty: dict[tuple[str, str], str] = {}  # by kind of operation and candidate, what it did
        self.budget = min(self.gather(budget_seconds()))
        self.spent = self.longest = 0.0  # the slowest rank's seconds so far, and on any one operation
        self.uncounted = 0.0  # this rank's, on the current operation
        self.has_measured = False
        self.out_of_time = 0  # operations

    def choose(self, operations: Sequence[Operation]) -> list[Decision]:
        """A decision for each operation, those with the most work first."""
        operations = sorted(operations, key=lambda operation: -operation.flops * operation.calls)
        table: dict[str, Decision] = {}
        open_operations = operations
        try:
            while open_operations:
                table |= {operation.name: self._decide_within_budget(operation) for operation in open_operations}
                # A kernel that has since gone wrong at another shape is not trusted at this one either.
                open_operations = [each for each in operations if (each.kind, table[each.name].kernel) in self.faulty]
        finally:
            self.child.close()
        return list(table.values())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = self._gather(value)
        self.options.on_progress()
        return values

    def _decide_within_budget(self, operation: Operation) -> Decision:
        start, self.uncounted = time.monotonic(), 0.0
        decision = self._decide(operation)
        seconds = max(self.gather(time.monotonic() - start - self.uncounted))
        self.spent, self.longest = self.spent + seconds, max(self.longest, seconds)
        return decision

    def _decide(self, operation: Operation) -> Decision:
        decided = partial(Decision, operation.name, operation.kind, operation.flops, operation.calls)
        by_rank = self.gather(operation.candidates())
        candidates = [name for name in by_rank[0] if all(name in own for own in by_rank)]
        default = by_rank[0][0] if all(own[0] == by_rank[0][0] for own in by_rank) else None
        if operation.name in self.options.recorded:
            kernel = self.options.recorded[operation.name]
            if self._keeps_recorded(operation, kernel, candidates, default):
                return decided(kernel, "recorded")

        is_faulty = (operation.kind, default) in self.faulty
        has_choice = bool(candidates) and (candidates != [default] or self.options.measures_all)
        if not is_faulty and not (has_choice and self.budget):
            return decided(default, "default")
        has_time = self.spent + self.longest < self.budget
        left_out = self._without_child(operation, candidates)
        candidates = [name for name in candidates if name not in left_out]
        if cached := self._cached(operation, candidates):
            # A default is spared, as the self-check has just covered it, and an old mishap must not stop this run.
            self.faulty |= {(operation.kind, name): cached.problems[name] for name in cached.faulty if name != default}
            kernel = preferred(candidates, cached.seconds)
            if (kernel == default and not is_faulty) or not self._check(operation, kernel).problem:
                return decided(kernel, "cached", cached.seconds, cached.problems | left_out)
        # An entry whose choice has failed is replaced even out of time, or the next run would trust that kernel again.
        if not (has_time or is_faulty or cached):
            self.out_of_time += 1
            return decided(default, "default")

        timings = self._measure(operation, candidates)
        if timings.seconds:
            if self.options.uses_cache:
                self._cache.write(operation, candidates, timings)
            kernel = preferred(candidates, timings.seconds)
            return decided(kernel, "measured", timings.seconds, timings.problems | left_out)
        for own in by_rank:
            if problem := self.faulty.get((operation.kind, own[0])):
                raise UserError(
                    f"no kernel for {operation.name} passes its check ({own[0]}: {problem}); "
                    "try megatrain doctor, or precision.backend=torch"
                )
        return decided(default, "default", {}, timings.problems | left_out)

    def _keeps_recorded(
        self, operation: Operation, kernel: str | None, candidates: Sequence[str], default: str | None
    ) -> bool:
        """Whether the recorded kernel still works here. If not, the user is told."""
        if kernel is None or (kernel == default and (operation.kind, kernel) not in self.faulty):
            return True  # the self-check has covered the defaults
        problem = self._check(operation, kernel).problem if kernel in candidates else "it is not available here"
        warning = f"WARNING: choosing again where the run used {kernel}, so results will differ in rounding"
        if problem and not any(note.startswith(warning) for note in self.notes):
            self.notes.append(f"{warning}. For {operation.name}, {problem}")
        return not problem

    def _without_child(self, operation: Operation, candidates: Sequence[str]) -> dict[str, str]:
        """The untried candidates, each with the reason, if some rank can have no child to try them in."""
        untried = [name for name in candidates if operation.is_untried(name)]
        if all((operation.kind, name) in self.faulty for name in untried):
            return {}
        obstacle = next(filter(None, self.gather(self.child.obstacle())), None)
        return dict.fromkeys(untried, obstacle) if obstacle else {}

    @cached_property
    def _machines(self) -> list[str]:
        return self.gather(describe_machine(self.device))

    @cached_property
    def _cache(self) -> TimingCache:
        return TimingCache(self._machines, self.settings)

    def _cached(self, operation: Operation, candidates: Sequence[str]) -> Timings | None:
        cache = self._cache  # the ranks make it together
        reads = self.options.uses_cache and not self.options.measures_all
        return next(filter(None, self.gather(cache.read(operation, candidates) if reads else None)), None)

    def _check(self, operation: Operation, candidate: str) -> Finding:
        """Checks a candidate on every rank, and gives the worst outcome."""
        if problem := self.faulty.get((operation.kind, candidate)):
            return Finding(problem, is_faulty=True)
        finding = (self.child.examine if operation.is_untried(candidate) else examine)(operation, candidate)
        findings = self.gather(finding)
        self.uncounted += max(each.uncounted_seconds for each in findings)  # a rank also waits while others compile
        rank = max(range(len(findings)), key=lambda rank: (findings[rank].is_faulty, bool(findings[rank].problem)))
        worst = findings[rank]
        if worst.problem and len(findings) > 1:
            worst = worst._replace(problem=f"on rank {rank}, {worst.problem}")
        if worst.is_faulty:
            self.faulty[operation.kind, candidate] = worst.problem
        return worst

    def _measure(self, operation: Operation, candidates: Sequence[str]) -> Timings:
        """Checks the candidates, and times those that pass."""
        if not self.has_measured:
            self.has_measured = True
            self.options.say(f"timing this GPU's kernels: up to {self.budget:.0f} s, and the time to compile them")
        findings = {name: self._check(operation, name) for name in candidates}
        problems = {name: finding.problem for name, finding in findings.items() if finding.problem}
        passed = [name for name in candidates if name not in problems]
        by_rank = self.gather(_time(operation, passed) if passed else {})
        if failure := next((found for found in by_rank if isinstance(found, str)), None):
            return Timings(seconds={}, problems=problems | dict.fromkeys(passed, failure))
        seconds = {name: self._pace([own[name] for own in by_rank]) for name in passed}
        return Timings(seconds=seconds, problems=problems, faulty=[n for n in problems if findings[n].is_faulty])

    def _pace(self, seconds_by_rank: Sequence[float]) -> float:
        """The slowest kind of GPU sets the pace. Within a kind the median counts, so that one rank's noise does not."""
        by_machine = defaultdict(list)
        for machine, seconds in zip(self._machines, seconds_by_rank, strict=True):
            by_machine[machine].append(seconds)
        return max(map(statistics.median, by_machine.values()))


def _time(operation: Operation, candidates: Sequence[str]) -> dict[str, float] | str:
    """Each candidate's seconds on this rank, or what went wrong. They take turns, as a GPU slows down when it warms."""
    try:
        calls = operation.timed_calls(candidates)
        rounds = [[best_seconds(call, operation.device) for call in calls] for _ in range(ROUNDS)]
    except Exception as error:
        return describe_error(error)
    return dict(zip(candidates, map(statistics.median, zip(*rounds, strict=True)), strict=True))
