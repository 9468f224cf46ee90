"""What `megatrain doctor` finds out: whether each back end is right, how fast it is, and how fast the ranks talk.

For each recipe it runs the self-check of every back end that a run could take, and times the kernels' cases on the
best one that passed. On a GPU it tunes as a new run would. Then it times a memory copy and the collectives.
docs/doctor.md describes the report's keys.
"""

import platform
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from megatrain.config import Config, load_config
from megatrain.config.layout import DEFAULT_MICRO_BATCH_TOKENS
from megatrain.errors import UserError
from megatrain.kernels.timing import best_seconds
from megatrain.parallel.world import World, host_memory
from megatrain.precision import Precision
from megatrain.precision.backends import gains_from_triton, triton_obstacle
from megatrain.precision.choice import checked_precision
from megatrain.precision.selfcheck import (
    Shapes,
    first_problem,
    kernel_checks,
    layer_checks,
    torch_checks,
    turn_off_tf32,
)
from megatrain.precision.tuning.table import ATTENTION, GEMM, WGRAD, tflops_of
from megatrain.precision.tuning.tuner import TuningOptions, budget_seconds
from megatrain.recipes import RECIPES
from megatrain.schema.precision import PrecisionConfig

PACKAGES = ("megatrain", "torch", "triton", "deepspeed", "transformer_engine")
ON_GPU = Shapes(4096, 7168, 2048, 8, 8, ((7168, 2048),), (2048,), (1024, 192, 128))  # DeepSeek-V3's
ON_CPU = Shapes(256, 256, 128, 4, 2, ((256, 128),), (128,), (128, 48, 32))


def diagnose(world: World, config: Config | None) -> dict[str, Any]:
    """The report, which is the same on every rank: each rate is the slowest rank's, and each error the largest."""
    device, gpu = world.device, world.device.type == "cuda"
    shapes = ON_GPU if gpu else ON_CPU
    if config:
        shapes = Shapes.of(config, config.train.micro_batch_size or config.train.global_batch_size, device)
    backends, left_out, kernels = {}, {}, {}
    if gpu:
        turn_off_tf32()
    asked = config.precision if config else PrecisionConfig()
    for recipe in _recipes(world, config):
        for name, checks in _backends(recipe, shapes, device, asked):
            obstacles = world.gather(checks if isinstance(checks, str) else None)
            if obstacle := next(filter(None, obstacles), None):
                left_out[f"{name}, {recipe}"] = obstacle
                continue
            backends[f"{name}, {recipe}"] = _first_of_any_rank(world.gather(first_problem(checks)))
        backend = "triton" if backends.get(f"triton, {recipe}", "untried") is None else "torch"
        precision = Precision(asked.replace(recipe=recipe, backend=backend), device)
        kernels[recipe] = [_slowest(world.gather(row)) for row in _kernel_rows(precision, shapes)]
    tuning = None
    if gpu and min(world.gather(budget_seconds())) and (config is None or config.precision.backend == "auto"):
        try:
            tuning = _tuning(world, config or _deepseek_v3(has_fp8="triton, fp8" in backends))
        except UserError as error:  # all ranks have the same
            backends["auto"] = str(error)
    copied = torch.ones(1 << (28 if gpu else 23), device=device)
    seconds = max(world.gather(best_seconds(partial(torch.empty_like(copied).copy_, copied), device)))
    return {
        "ok": not any(backends.values()),
        "device": _device(device),
        "ranks": world.size,
        "versions": _versions(world),
        "backends": backends,
        "left_out": left_out,
        "kernels": kernels,
        "tuning": tuning,
        "matmul_tflops": {recipe: _gemm_rate(rows) for recipe, rows in kernels.items()},
        "memory_gb_per_s": 2 * copied.nbytes / seconds / 1e9,
        "collectives_gb_per_s": _collectives(world),
    }


def _recipes(world: World, config: Config | None) -> list[str]:
    """Those to diagnose. QAT runs another recipe's GEMMs. A config says if microscaling is wanted, or else the GPU."""
    is_blackwell = world.device.type == "cuda" and torch.cuda.get_device_capability(world.device) >= (10, 0)
    with_microscaling = config.precision.formats.microscaled if config else any(world.gather(is_blackwell))
    return [name for name, each in RECIPES.items() if not each.qat and (with_microscaling or not each.microscaled)]


def _deepseek_v3(has_fp8: bool) -> Config:
    """The model that is tuned if none is named, with 8 experts on a GPU."""
    return load_config(["deepseek-v3", "parallel.ep=32", *([] if has_fp8 else ["precision.recipe=bf16"])])


def _tuning(world: World, config: Config) -> dict[str, Any]:
    """Times every candidate of every operation anew, and leaves the times in the cache."""
    train = config.train
    usual_size = min(train.global_batch_size, max(1, DEFAULT_MICRO_BATCH_TOKENS // config.data.seq_len))
    options = TuningOptions(uses_cache=world.rank == 0, measures_all=True)
    table = checked_precision(
        config, train.micro_batch_size or usual_size, world.device, world.gather, options
    ).decisions
    return {
        "recipe": config.precision.recipe,
        "gemm_tflops": tflops_of(table, GEMM, WGRAD),
        "attention_tflops": tflops_of(table, ATTENTION),
        "operations": [asdict(row) for row in table],
    }


def _first_of_any_rank(problems: list[str | None]) -> str | None:
    for rank, problem in enumerate(problems):
        if problem:
            return f"rank {rank}: {problem}" if len(problems) > 1 else problem
    return None


def _backends(recipe: str, shapes: Shapes, device: torch.device, asked: PrecisionConfig) -> Iterator[tuple[str, Any]]:
    """Each back end that `auto` would consider or the config names, with its checks or why it cannot run here."""
    plain, triton = (asked.replace(recipe=recipe, backend=name) for name in ("torch", "triton"))
    formats = plain.formats
    named = asked.backend if formats == asked.formats else None
    considered = device.type == "cuda" and gains_from_triton(formats)
    yield "torch", lambda: torch_checks(Precision(plain, device), shapes)
    if considered or named == "triton":
        obstacle = None if named == "triton" else triton_obstacle(device, formats)
        yield "triton", obstacle or (lambda: kernel_checks(Precision(triton, device), shapes))
    if named == "transformer_engine" or (considered and formats.transformer_engine and find_spec("transformer_engine")):
        from megatrain.precision import transformer_engine

        obstacle = None if named == "transformer_engine" else transformer_engine.obstacle(device, formats)
        build = partial(transformer_engine.TransformerEnginePrecision, plain, device, True, True)
        yield "transformer_engine", obstacle or (lambda: layer_checks(build(), shapes))


def _kernel_rows(precision: Precision, shapes: Shapes) -> Iterator[dict[str, Any]]:
    """This rank's rate and error for each operation."""
    is_definition = precision.config.backend == "torch"
    for case in shapes.cases(precision, ragged=False):
        work = case.flops / 1e12 if case.flops else case.bytes / 1e9
        rate = work / best_seconds(case.run, precision.device)
        yield {
            "name": case.name,
            "backend": precision.config.backend,
            "error": None if is_definition else case.error(),
            "rate": rate,
            "unit": "TFLOP/s" if case.flops else "GB/s",
            "is_gemm": bool(case.flops) and case.is_gemm,
        }


def _slowest(rows: list[dict[str, Any]]) -> dict[str, Any]:
    rank = min(range(len(rows)), key=lambda rank: rows[rank]["rate"])
    error = None if rows[0]["error"] is None else max(row["error"] for row in rows)
    return rows[rank] | {"error": error, "slowest_rank": rank}


def _gemm_rate(rows: list[dict[str, Any]]) -> float:
    """The harmonic mean over the GEMMs of a step, dense and routed, forward and backward."""
    rates = [row["rate"] for row in rows if row["is_gemm"] and "accumulated" not in row["name"]]
    return len(rates) / sum(1 / rate for rate in rates)


def _collectives(world: World) -> dict[str, dict[str, float]]:
    """Bus bandwidths, as nccl-tests counts them: among the ranks of each node at once, and among all."""
    nodes: dict[str, list[int]] = {}
    for rank, host in enumerate(world.gather(socket.gethostname())):
        nodes.setdefault(host, []).append(rank)
    groups = {"world": dist.group.WORLD} if len(nodes) > 1 else {}
    if min(map(len, nodes.values())) > 1:
        groups["node"] = dist.new_subgroups_by_enumeration(list(nodes.values()))[0]
    found: dict[str, dict[str, float]] = {span: {} for span in groups}
    for span, group in groups.items():
        size, elements = dist.get_world_size(group), 1 << (26 if world.device.type == "cuda" else 20)
        part = torch.zeros(elements // size, device=world.device)
        whole, other = part.repeat(size), part.repeat(size)
        for name, passes, call in (
            ("all_reduce", 2, partial(dist.all_reduce, whole)),
            ("all_gather", 1, partial(dist.all_gather, list(whole.chunk(size)), part)),
            ("reduce_scatter", 1, partial(dist.reduce_scatter, part, list(whole.chunk(size)))),
            ("all_to_all", 1, partial(dist.all_to_all_single, other, whole)),
        ):
            seconds = best_seconds(partial(call, group=group), world.device)
            found[span][name] = min(world.gather(passes * (size - 1) * part.nbytes / seconds / 1e9))
    return found


def _device(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return {"name": gpu.name, "type": "cuda", "memory_bytes": gpu.total_memory}
    name = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    return {"name": name, "type": "cpu", "memory_bytes": host_memory()}


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _versions(world: World) -> dict[str, str]:
    """Each package's version, or where the ranks differ, all the versions that they have."""
    own = {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES}
    if world.device.type == "cuda":
        own |= {"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    ranks = world.gather(own)
    return {name: " and ".join(sorted({rank.get(name) or "not installed" for rank in ranks})) for name in own}
