"""The speed of each Triton kernel on a GPU, against its target on an H100. `gpu_check.py` runs this.

Kernels run at DeepSeek-V3's expert shape, 8 experts of 7168 x 2048 with about 4096 tokens each, routed uniformly at
random. A time is the median of 20 calls between CUDA events, after 5 to warm up; every call moves far more than L2
holds. FLOPs count real tokens, not padding. Bytes are the least that an operation must read and write. The whole
layer is forward and backward with sorting, quantisation and FP32 accumulation; its weights are already quantised, as
in all but the first micro-batch of a step. A GPU without FP8 is timed in `bf16`. Sparse attention runs at
DeepSeek-V3.2's shape, for 1,024 queries that select among 32,768 keys.

Then each candidate for the GEMMs and for attention is checked and timed as a run would do it, and the whole layer runs
on the fastest. The GEMMs' targets are for those.

Exits 1 if a kernel gives a wrong result. A missed target is marked, and is no failure.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch

from megatrain.kernels import sparse_attention, split_heads
from megatrain.kernels.cases import cases
from megatrain.kernels.gemm_variant import GemmShape
from megatrain.precision import Linear, Precision, routed_experts
from megatrain.precision.backends import triton_obstacle
from megatrain.precision.selfcheck import turn_off_tf32
from megatrain.precision.tuning.checks import Operation
from megatrain.precision.tuning.operations import AttentionOperation, GemmOperation
from megatrain.precision.tuning.table import ATTENTION, Decision
from megatrain.precision.tuning.tuner import BUDGET_VARIABLE, Tuner, TuningOptions
from megatrain.recipes import RECIPES
from megatrain.schema.precision import PrecisionConfig

Row = dict[str, Any]
Timer = Callable[[Callable[[], Any]], float]
Shape = tuple[int, int, int, int, int]  # tokens, model width, expert width, experts, choices for each token

GEMM_TARGETS = {"forward": 1200, "dgrad": 1200, "wgrad": 950}  # of the fastest candidate, grouped and in FP8
LAYER_TARGET, BANDWIDTH_TARGET = 850, 2.5
ATTENTION_SIZE = 1, 4096, 128, 192, 128  # DeepSeek-V3's sequences, their length, its heads, and their two sizes
DEEPSEEK_V3, TOY = (4096, 7168, 2048, 8, 8), (8, 128, 128, 2, 2)
SPARSE_SIZES = {DEEPSEEK_V3: (128, 576, 512, 2048, False, 64, 128, 2048), TOY: (2, 16, 16, 4, False, 0, 0, 0)}


def median_seconds(warm_up: int, timed: int, call: Callable[[], Any]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(warm_up + timed)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(before.elapsed_time(after) for before, after in pairwise(events[warm_up - 1 :])) / 1e3


def row(name: str, rate: float, unit: str = "TFLOP/s", target: float | None = None, **more: Any) -> Row:
    return {"name": name, "rate": rate, "unit": unit, "h100_target": target, **more}


def time_kernels(precision: Precision, shape: Shape, seconds: Timer) -> Iterator[Row]:
    kernels: Any = precision.kernels
    sparse = sparse_attention.cases(kernels, precision.device, shape[0], SPARSE_SIZES[shape])
    grouped_query = split_heads.cases(kernels, precision.device, shape[0], (128, 64))
    for case in chain(cases(kernels, precision.device, *shape, ragged=False), grouped_query, sparse):
        error = case.error()
        verdict = {"error": min(error, 1e9), "right": error <= case.tolerance}  # JSON has no infinity
        if not case.flops:
            quantises = case.name.startswith(("cast", "permute", "swiglu")) or case.name in ("norm", "norm_columns")
            target = BANDWIDTH_TARGET if quantises and precision.recipe.quantized else None
            yield row(case.name, case.bytes / seconds(case.run) / 1e12, "TB/s", target, **verdict)
            continue
        yield row(case.name, case.flops / seconds(case.run) / 1e12, **verdict)


def choose_kernels(precision: Precision, shape: Shape) -> tuple[list[Decision], set[str]]:
    """Tunes the experts' GEMMs, a shared expert's and attention as a run does. Also gives the faulty candidates."""
    tokens, d, inner, experts, top_k = shape
    kernels, device = precision.kernels, precision.device
    operations: list[Operation] = []
    for n, k, grouped in ((2 * inner, d, True), (d, inner, True), (2 * inner, d, False)):
        rows_and_experts = (tokens * top_k, experts) if grouped else (tokens, 1)
        for gemm in GEMM_TARGETS:
            gemm_shape = GemmShape(gemm, grouped, kernels.quantized, n, k)
            operations.append(GemmOperation.of(kernels, device, gemm_shape, *rows_and_experts))
    _, length, heads, qk_size, v_size = ATTENTION_SIZE
    flops = 3.5 * heads * (qk_size + v_size) * length * (length + 1)
    operations.append(AttentionOperation(ATTENTION, ATTENTION, flops, 1, device, ATTENTION_SIZE))
    os.environ[BUDGET_VARIABLE] = "inf"
    tuner = Tuner(device, lambda value: [value], "", TuningOptions(uses_cache=False, measures_all=True))
    return tuner.choose(operations[:1] if shape == TOY else operations), {name for _, name in tuner.faulty}


def candidate_rows(table: list[Decision], faulty: set[str]) -> Iterator[Row]:
    for decision in table:
        words = decision.operation.split()
        target = GEMM_TARGETS[words[2]] if words[:2] == ["fp8", "grouped"] else None
        for name, seconds in decision.seconds.items():
            is_chosen = name == decision.kernel
            label = f"{decision.operation} on {name}{' (chosen)' * is_chosen}"
            yield row(label, decision.flops / seconds / 1e12, target=target if is_chosen else None)
        for name, problem in decision.problems.items():
            yield row(f"{decision.operation} on {name}, passed over: {problem}", 0.0, right=name not in faulty)


def time_layer(recipe: str, device: torch.device, shape: Shape, seconds: Timer, table: list[Decision]) -> float:
    """TFLOP/s, on the kernels that the table has chosen."""
    tokens, d, inner, experts, top_k = shape
    precision = Precision(PrecisionConfig.model_validate({"recipe": recipe, "backend": "triton"}), device)
    precision.adopt(table)
    precision.accumulate_in_place = True
    with device:
        layers = Linear(d, 2 * inner, precision, experts), Linear(inner, d, precision, experts)
        x, grad = (torch.randn(tokens, d, dtype=precision.dtype, requires_grad=True) for _ in range(2))
        ids, weights = torch.randint(experts, (tokens, top_k)), torch.rand(tokens, top_k, requires_grad=True)
    for layer in layers:
        torch.nn.init.normal_(layer.weight, std=0.02)

    def both_passes() -> None:
        x.grad = weights.grad = None
        routed_experts(x, ids, weights, *layers).backward(grad.detach())

    return 3 * 2 * tokens * top_k * 3 * d * inner / seconds(both_passes) / 1e12


def measure(shape: Shape, seconds: Timer) -> Iterator[Row]:
    device = torch.device("cuda", 0)
    recipes = ["bf16"] if triton_obstacle(device, RECIPES["fp8"]) else ["fp8", "bf16"]
    settings = PrecisionConfig.model_validate({"recipe": recipes[0], "backend": "triton"})
    precision = Precision(settings, device)
    yield from time_kernels(precision, shape, seconds)
    table, faulty = choose_kernels(precision, shape)
    yield from candidate_rows(table, faulty)
    for recipe in recipes:
        target = LAYER_TARGET if recipe == "fp8" else None
        yield row(f"whole expert layer, {recipe}", time_layer(recipe, device, shape, seconds, table), target=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="tiny shapes, to check this script")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here, as they come")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA device was found")
    turn_off_tf32()
    print(f"{torch.cuda.get_device_name()}\n\n| Operation | Rate | H100 target | Error |\n|---|--:|---|--:|")
    rows: list[Row] = []
    for found in measure(TOY if args.toy else DEEPSEEK_V3, partial(median_seconds, *((1, 1) if args.toy else (5, 20)))):
        rows.append(found)
        target, error = found["h100_target"], f"{found['error']:.1e}" if "error" in found else ""
        verdict = f"{target}, {'met' if found['rate'] >= target else 'MISSED'}" if target else ""
        print(f"| {found['name']} | {found['rate']:.4g} {found['unit']} | {verdict} | {error} |", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows))
    sys.exit("; ".join(f"{found['name']} is wrong" for found in rows if not found.get("right", True)) or 0)


if __name__ == "__main__":
    main()
