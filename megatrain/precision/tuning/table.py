"""The outcome of tuning: a row for each operation, the record that a run keeps of it, and a summary in words."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

GEMM, WGRAD, ATTENTION, LAYER = "gemm", "wgrad", "attention", "layer"
"""The kinds of operation. Forward and dgrad are one kind, as they run the same code."""
OURS, TRANSFORMER_ENGINE = "our-kernels", "transformer-engine"
"""The candidates for a dense layer."""
Record = dict[str, str | None]
"""The kernel of each operation, by name. It is part of the checkpoint format. None leaves each rank its default."""


@dataclass(frozen=True)
class Decision:
    """Which kernel runs one operation, and why. It is the same on all ranks."""

    operation: str
    kind: str
    flops: float
    calls: float
    kernel: str | None
    source: Literal["measured", "cached", "recorded", "default"]
    seconds: dict[str, float] = field(default_factory=dict)
    """The time of each candidate that passed its check."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why each of the others was passed over."""


def layer_name(weights: Iterable[Sequence[int]]) -> str:
    """The operation that is a whole dense layer, from the (out, in) of its one weight, or of an MLP's two."""
    return "layer " + ", ".join(f"{outputs}x{inputs}" for outputs, inputs in weights)


def record_of(table: Sequence[Decision]) -> Record:
    """What a later start needs to run the same kernels."""
    return {row.operation: row.kernel for row in table}


def tflops_of(table: Sequence[Decision], *kinds: str) -> float | None:
    """The rate of the chosen kernels over a micro-batch's operations of these kinds. None if none was timed."""
    timed = [(row, row.seconds[row.kernel]) for row in table if row.kind in kinds and row.kernel in row.seconds]
    if not timed:
        return None
    return sum(row.calls * row.flops for row, _ in timed) / sum(row.calls * seconds for row, seconds in timed) / 1e12


def summarise(table: Sequence[Decision]) -> list[str]:
    """A line that counts the operations of each kernel, and one for each candidate that was passed over."""
    sources = dict.fromkeys(row.source for row in table if row.source != "default")
    lines = []
    if sources:
        counts = Counter(row.kernel or "the default" for row in table)
        kernels = ", ".join(f"{kernel} for {count}" for kernel, count in counts.most_common())
        lines.append(f"kernels of {len(table)} operations, as {' or '.join(sources)}: {kernels}")
    passed_over = defaultdict(list)
    for row in table:
        for candidate, problem in row.problems.items():
            passed_over[candidate].append(f"{row.operation}: {problem}")
    for candidate, reasons in passed_over.items():
        others = f" (and {len(reasons) - 1} more)" if len(reasons) > 1 else ""
        lines.append(f"passed over {candidate} for {reasons[0]}{others}")
    return lines
