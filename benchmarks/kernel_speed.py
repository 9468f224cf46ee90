"""The speed of each Triton kernel on a GPU, against its target on an H100. `gpu_check.py` runs this.

Kernels run at DeepSeek-V3's expert shape, 8 experts of 7168 x 2048 with about 4096 tokens each, routed uniformly at
random. A time is the median of 20 calls between CUDA events, after 5 to warm up; every call moves far more than L2
holds. FLOPs count real tokens, not padding. Bytes are the least that an operation must read and write. The whole
layer is forward and backward with sorting, quantisation and FP32 accumulation; its weights are already quantised, as
in all but the first micro-batch of a step. A GPU without FP8 is timed in `bf16`.

Exits 1 if a kernel gives a wrong result. A missed target is marked, and is no failure.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from megatrain.kernels.cases import cases
from megatrain.precision import Linear, Precision, routed_experts
from megatrain.precision.backends import triton_obstacle
from megatrain.precision.choice import turn_off_tf32
from megatrain.recipes import RECIPES
from megatrain.schema.precision import PrecisionConfig

Row = dict[str, Any]
Timer = Callable[[Callable[[], Any]], float]
Shape = tuple[int, int, int, int, int]  # tokens, model width, expert width, experts, choices for each token

GEMM_TARGETS = {
    "gemm (experts)": 1100,
    "gemm, transposed (experts)": 1100,
    "weight_gradient (experts)": 900,
    "weight_gradient, accumulated (experts)": 900,
}
LAYER_TARGET, BANDWIDTH_TARGET = 800, 2.5
DEEPSEEK_V3, TOY = (4096, 7168, 2048, 8, 8), (8, 128, 128, 2, 2)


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
    for case in cases(kernels, precision.device, *shape, ragged=False):
        error = case.error()
        verdict = {"error": min(error, 1e9), "right": error <= case.tolerance}  # JSON has no infinity
        if not case.flops:
            quantises = case.name.startswith(("cast", "permute", "swiglu")) or case.name in ("norm", "norm_columns")
            target = BANDWIDTH_TARGET if quantises and precision.recipe.quantized else None
            yield row(case.name, case.bytes / seconds(case.run) / 1e12, "TB/s", target, **verdict)
            continue
        target = GEMM_TARGETS.get(case.name) if precision.recipe.quantized else None
        yield row(case.name, case.flops / seconds(case.run) / 1e12, target=target, **verdict)
        if case.name in GEMM_TARGETS and kernels.capability == 90:
            other = replace(case, kernels=replace(kernels, variants={"*": "triton-narrow"}))
            yield row(f"{case.name}, in single tiles", case.flops / seconds(other.run) / 1e12)


def time_layer(recipe: str, device: torch.device, shape: Shape, seconds: Timer) -> float:
    """TFLOP/s."""
    tokens, d, inner, experts, top_k = shape
    precision = Precision(PrecisionConfig.model_validate({"recipe": recipe, "backend": "triton"}), device)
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


def time_cublaslt(device: torch.device, shape: Shape, seconds: Timer) -> float:
    """TFLOP/s of the library's blockwise GEMM on the dense case's shape, to compare with `gemm`."""
    m, k, n = shape[0], shape[1], 2 * shape[2]
    with device:
        a, b = (torch.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        a_scale, b_scale = torch.ones(k // 128, m).T, torch.ones(n // 128, k // 128).T
    by_rows, by_blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return 2 * m * n * k / seconds(lambda: F.scaled_mm(a, b.T, a_scale, by_rows, b_scale, by_blocks)) / 1e12


def measure(shape: Shape, seconds: Timer) -> Iterator[Row]:
    device = torch.device("cuda", 0)
    recipes = ["bf16"] if triton_obstacle(device, RECIPES["fp8"]) else ["fp8", "bf16"]
    settings = PrecisionConfig.model_validate({"recipe": recipes[0], "backend": "triton"})
    yield from time_kernels(Precision(settings, device), shape, seconds)
    for recipe in recipes:
        target = LAYER_TARGET if recipe == "fp8" else None
        yield row(f"whole expert layer, {recipe}", time_layer(recipe, device, shape, seconds), target=target)
    try:
        yield row("cuBLASLt's dense GEMM", time_cublaslt(device, shape, seconds))
    except (RuntimeError, ValueError) as error:  # it needs Hopper and CUDA 12.9
        print(f"\ncuBLASLt's blockwise GEMM cannot run here: {str(error).splitlines()[0]}")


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
