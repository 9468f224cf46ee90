"""Counts Muon's FLOPs and traffic in one pipeline stage of a large job, and estimates their share of a step.

    python -m benchmarks.muon_cost deepseek-v3 parallel.pp=16 parallel.ep=64 --ranks 2048

It cuts each weight as FSDP would on each rank of the middle stage, and runs the optimizer's own assignment of owners.
FLOPs and bytes are COUNTS. Times are ESTIMATES at the planner's assumed rates, beside the planner's time of a step.
"""

import argparse
import math
from collections import Counter

from benchmarks.counting.holdings import holdings
from megatrain.config import load_config
from megatrain.config.layout import resolve_layout
from megatrain.optim.owners import assign_owners
from megatrain.plan.devices import find_device
from megatrain.plan.job import Job
from megatrain.plan.optimizer import MUON_BYTES_MOVED
from megatrain.plan.rates import assumed_rates
from megatrain.plan.speed import step_time
from megatrain.spec.model import model_spec
from megatrain.spec.muon import ITERATIONS, muon_matrices, muon_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="+", help="a preset or a file, then section.key=value overrides")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--device", default="h800")
    options = parser.parse_intermixed_args()
    config = load_config([*options.config, "optimizer.name=muon"])
    layout, spec, optimizer = resolve_layout(config, options.ranks), model_spec(config.model), config.optimizer
    ranks = options.ranks // layout.parallel.pp
    tensors = spec.parameters_of([spec.units[unit] for unit in layout.units_of(layout.parallel.pp // 2)])
    weights = [weight for weight in tensors.values() if muon_rows(weight, optimizer)]
    matrices = {weight.name: (list(muon_matrices(weight, optimizer)), weight.columns) for weight in weights}
    held = [[each for weight in weights for each in holdings(weight, layout, rank)] for rank in range(ranks)]

    flops, sent, split_size = Counter[int](), Counter[int](), 0
    value_bytes = config.precision.formats.dtype.bits // 8
    for matrix in assign_owners(matrices, held):
        flops[matrix.owner] += matrix.cost * len(ITERATIONS[optimizer.muon_iteration])
        sources = matrix.sources()
        split_size += math.prod(matrix.shape) if len(sources) > 1 else 0
        for fragment in sources:
            sent[fragment.rank] += value_bytes * fragment.size * (fragment.rank != matrix.owner)
        sent[matrix.owner] += value_bytes * sum(each.size for each in matrix.fragments if each.rank != matrix.owner)

    size, rates = (
        sum(weight.size for weight in weights),
        assumed_rates(find_device(options.device), config.precision.formats),
    )
    seconds = max(flops.values()) / rates.head + max(sent.values()) / rates.network
    seconds += MUON_BYTES_MOVED * size / (layout.shard_size * layout.parallel.tp) / rates.memory
    step = step_time(Job.of(config, layout), rates).seconds
    print(
        f"{size / 1e9:.2f}B weights on {ranks} ranks; {split_size / 1e9:.2f}B are in matrices that no rank holds whole"
    )
    print(f"TFLOP of an owner: {flops.total() / ranks / 1e12:.1f} on average, {max(flops.values()) / 1e12:.1f} at most")
    print(f"MB that a rank sends: {sent.total() / ranks / 1e6:.1f} on average, {max(sent.values()) / 1e6:.1f} at most")
    print(f"MB by the arithmetic, 4 bytes for each weight of those matrices: {4 * split_size / ranks / 1e6:.1f}")
    print(f"estimated seconds for the busiest rank: {seconds:.3f}, or {seconds / step:.2%} of a step of {step:.1f}")


if __name__ == "__main__":
    main()
