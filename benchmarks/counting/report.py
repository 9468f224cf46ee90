"""Adds up a traced step: by category and by operation, for the whole step, one micro-batch and one MoE block."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from megatrain.spec.model import training_flops

from .costs import Cost, Rates
from .recorder import Entry, Recorder
from .trace import Trace


def report(trace: Trace, top: int = 25) -> dict[str, Any]:
    """The figures that `count_step.py` prints. The lists of operations have the `top` most costly."""
    config, recorder, rates = trace.config, trace.recorder, trace.recorder.rates
    typical = min(1, trace.traced - 1)  # the first also derives the working copies, and overwrites the gradients

    def repeats(micro_batch: int | None) -> int:
        return trace.real - trace.traced + 1 if micro_batch == 1 else 1

    of_micro_batch = [entry for entry in recorder.entries if entry.micro_batch == typical]
    of_block = [entry for entry in of_micro_batch if entry.block is not None and entry.block == trace.moe_block]
    step = _table(recorder.entries, _category, rates, repeats)
    sent: defaultdict[str, float] = defaultdict(float)
    for micro_batch, name, amount in recorder.sent:
        sent[name] += amount * repeats(micro_batch) / 1e6
    model_flops = training_flops(config.model, config.data.seq_len) * trace.tokens * trace.real / config.parallel.pp
    return {
        "tokens_per_micro_batch": trace.tokens,
        "micro_batches": trace.real,
        "model_tflops_if_nothing_waits": {
            key: round(model_flops / step["total"][f"{key}_ms"] / 1e9) for key in ("floor", "estimate")
        },
        "host_syncs": sum(repeats(micro_batch) for micro_batch, _ in recorder.syncs),
        "micro_batch_ms_with_host": round(_ms_with_host(recorder, typical), 1),
        "sent_mb": {name: round(amount, 1) for name, amount in sent.items()},
        "step": step,
        "micro_batch": _table(of_micro_batch, _category, rates),
        "moe_block": _table(of_block, _category, rates),
        "moe_block_by_kind": _table(of_block, _kind, rates),
        "moe_block_operations": _table(of_block, _operation, rates, most=top),
        "step_operations": _table(recorder.entries, _operation, rates, repeats, top),
        "rates": asdict(rates),
    }


def _category(cost: Cost) -> str:
    return cost.category


def _kind(cost: Cost) -> str:
    if cost.flops or cost.category == "attention":
        return "GEMMs and attention"
    return "small operations, in our kernels" if cost.triton else "small operations, in plain torch"


def _operation(cost: Cost) -> str:
    return f"{cost.category}: {cost.name}"


def _table(
    entries: Iterable[Entry],
    group_of: Callable[[Cost], str],
    rates: Rates,
    repeats: Callable[[int | None], int] = lambda micro_batch: 1,
    most: int | None = None,
) -> dict[str, dict[str, float]]:
    """The sums of each group and their total, the slowest first."""
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for entry in entries:
        figures = {field: value * repeats(entry.micro_batch) for field, value in entry.cost.figures(rates).items()}
        sums[group_of(entry.cost)].update(figures)
        sums["total"].update(figures)
    ordered = sorted(sums.items(), key=lambda item: -item[1]["estimate_ms"])[:most]
    return {group: {field: round(value, 3) for field, value in row.items()} for group, row in ordered}


def _ms_with_host(recorder: Recorder, micro_batch: int) -> float:
    """A micro-batch's time if each kernel must first be launched, and the host waits for the device at each sync."""
    rates, after_sync = recorder.rates, {index for _, index in recorder.syncs}
    host, device, ends = 0.0, 0.0, []
    for _ in range(2):  # the second starts with whatever lead the first left
        for index, entry in enumerate(recorder.entries):
            if entry.micro_batch == micro_batch:
                host = (max(host, device) if index in after_sync else host) + rates.host_us / 1e3
                device = max(device, host) + entry.cost.figures(rates)["estimate_ms"]
        ends.append(device)
    return ends[1] - ends[0]
