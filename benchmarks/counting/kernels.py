"""The cost of a launch of one of our own kernels.

A kernel that only moves data needs no entry here: its bytes are those of the tensors that its launch reads and writes,
each once. One that multiplies matrices needs a rule in `MULTIPLYING`, which gives its FLOPs and its rate, and is
refused without one. A few small tables correct the bytes where a launch's tensors do not tell the whole story.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from triton import JITFunction

from megatrain.kernels.triton.launch import KernelLaunch, find_kernel
from megatrain.spec.sizes import TILE

from .categories import OPTIMIZER
from .costs import Cost, Rates, bytes_of

# A grouped launch has buffers for the worst routing, and does not touch their spare rows. These have no spare rows.
WITHOUT_SPARE_ROWS = {
    "gemm": {"B", "B_SCALES"},
    "weight_gradient": {"OUT"},
    "gather": {"X", "X_SCALES"},
}
# Grouped kernels that are counted at their tensors' full size.
TOUCHES_EVERY_ROW = {"scatter"}
# Tensors that a kernel passes over twice: outputs that it also reads, and inputs too large to stay in the cache.
PASSED_TWICE: dict[str, set[str]] = {"add_rows": {"TABLE"}, "top_k": {"VALUES"}}
# Scratch that is sized for the worst case, and hardly touched.
UNTOUCHED = {"top_k": {"CANDIDATES"}}
# Kernels that touch one row of their TABLE for each of their IDS, as torch's gathers and scatters are counted.
INDEXED = {"look_up", "add_rows"}

_CALL = re.compile(r"(?:(\w+)\.)?(\w+)[(,]")  # with a comma, a function may be handed to `warp_specialize`
_MULTIPLIES = re.compile(r"\b(dot|dot_scaled|\w*mma\w*)\(")


@dataclass(frozen=True)
class Load:
    """What one rank's experts get in a micro-batch, under even routing."""

    slots: int
    """Pairs of a token and an expert."""
    experts: int

    def live_rows(self, job: KernelLaunch) -> int:
        """The rows that a launch works on. Each expert's padding is half a tile, on average."""
        return min(_rows(job), self.slots + TILE // 2 * self.experts) if _is_grouped(job) else _rows(job)

    def real_rows(self, job: KernelLaunch) -> int:
        """Those without padding, whose FLOPs are the model's."""
        return self.slots if _is_grouped(job) else _rows(job)


def kernel_cost(job: KernelLaunch, category: str, load: Load, rates: Rates) -> Cost:
    """Prices a launch that was made by code of this category."""
    if job.name in MULTIPLYING:
        return MULTIPLYING[job.name](job, load, rates)
    if multiplies(find_kernel(job.name)):
        raise NotImplementedError(f"the kernel {job.name} multiplies matrices: give it a rule in {__file__}")
    moved = bytes_moved(job, load)
    category = OPTIMIZER if job.name in ("cast_weight", "transpose_codes") else category
    return Cost(job.name, category, moved, moved / rates.memory / 1e12, triton=True)


def bytes_moved(job: KernelLaunch, load: Load) -> float:
    """The bytes that a launch reads and writes."""
    tensors = [*job.reads.items(), *job.writes.items()]
    tensors = [(key, x) for key, x in tensors if key not in UNTOUCHED.get(job.name, ())]
    tensors += [(key, x) for key, x in tensors if key in PASSED_TWICE.get(job.name, ())]
    if job.name in INDEXED:
        rows = len(job.reads["IDS"])
        return sum(bytes_of(x) * (min(1, rows / len(x)) if key == "TABLE" else 1) for key, x in tensors)
    moved = sum(bytes_of(x) for _, x in tensors)
    if not _is_grouped(job) or job.name in TOUCHES_EVERY_ROW:
        return moved
    fixed = sum(bytes_of(x) for key, x in tensors if key in WITHOUT_SPARE_ROWS.get(job.name, ()))
    return fixed + (moved - fixed) * load.live_rows(job) / _rows(job)


@cache
def multiplies(kernel: Any) -> bool:
    """Whether a Triton or Gluon function, or one that it calls, multiplies matrices."""
    reached = [kernel]
    for function in reached:
        scope = function.fn.__globals__
        for module, name in _CALL.findall(function.src):
            other = getattr(scope.get(module), name, None) if module else scope.get(name)
            is_ours = isinstance(other, JITFunction) and not other.fn.__module__.startswith("triton")
            if is_ours and all(other is not known for known in reached):
                reached.append(other)
    return any(_MULTIPLIES.search(function.src) for function in reached)


def seconds_in_waves(tiles: int, flops_per_tile: float, rate: float, moved: float, rates: Rates) -> float:
    """The time of a GEMM whose tiles run in whole waves, one to a multiprocessor; or of its bytes, if that is longer.

    `rate` is in TFLOP/s, for all of an H100's 132 multiprocessors.
    """
    tile = flops_per_tile / (rate * 1e12 / 132) + rates.tile_us / 1e6
    return max(math.ceil(tiles / rates.multiprocessors) * tile, moved / rates.memory / 1e12)


def _gemm(job: KernelLaunch, load: Load, rates: Rates) -> Cost:
    n, k, rows = int(job.numbers["N"]), int(job.numbers["K"]), load.real_rows(job)
    fp8, together, moved = "A_SCALES" in job.reads, 2 if job.numbers["WIDE"] else 1, bytes_moved(job, load)
    tiles = math.ceil(load.live_rows(job) / TILE) * math.ceil(n / TILE / together)
    flops_per_tile = math.ceil(k / TILE) * 2 * TILE**3 * together
    seconds = seconds_in_waves(tiles, flops_per_tile, rates.product if fp8 else rates.bf16_triton, moved, rates)
    name = _describe(job, f"{rows}x{n}x{k}", tiles)
    return Cost(name, "products", moved, seconds, 2 * rows * n * k, "fp8" if fp8 else "bf16", triton=True)


def _weight_gradient(job: KernelLaunch, load: Load, rates: Rates) -> Cost:
    m, n, rows = int(job.numbers["M"]), int(job.numbers["N"]), load.real_rows(job)
    fp8, together, moved = "A_SCALES" in job.reads, 2 if job.numbers["WIDE"] else 1, bytes_moved(job, load)
    if job.numbers["ACCUMULATE"]:
        moved += bytes_of(job.writes["OUT"])
    tiles, steps = math.prod(job.grid), load.live_rows(job) / TILE / job.grid[-1]
    rate = rates.weight_gradient if fp8 else rates.bf16_triton
    seconds = seconds_in_waves(tiles, steps * 2 * TILE**3 * together, rate, moved, rates)
    name = _describe(job, f"{m}x{n}x{rows}", tiles)
    return Cost(name, "weight gradients", moved, seconds, 2 * rows * m * n, "fp8" if fp8 else "bf16", triton=True)


def _largest_logits(job: KernelLaunch, load: Load, rates: Rates) -> Cost:
    flops, moved = job.reads["Q"].numel() * (job.reads["K"].shape[1] + 1), bytes_moved(job, load)  # causal pairs
    seconds = max(flops / rates.attention, moved / rates.memory) / 1e12
    return Cost(job.name, "attention", moved, seconds, flops, "bf16", triton=True)


def _merged_weight_gradient(job: KernelLaunch, load: Load, rates: Rates) -> Cost:
    """One micro-batch's share of the launch: a main loop with its own start-up, and a part of the FP32 result's bytes.

    `trace.py` has every micro-batch make this launch, so that any one of them can stand for all.
    """
    parts, (m, n) = int(job.numbers["parts"]), (int(job.numbers[key]) for key in "MN")
    first = {key.removesuffix("0"): x for key, x in job.reads.items() if key.endswith("0")}
    one = replace(job, name="weight_gradient", reads=first, numbers=job.numbers | {"tokens": job.numbers["tokens0"]})
    result = bytes_of(job.writes["OUT"])
    moved = bytes_moved(one, load) - result + 2 * result / parts
    fp8, together, rows = "A_SCALES" in first, 2 if job.numbers["WIDE"] else 1, load.real_rows(one)
    tiles, steps = math.prod(job.grid), load.live_rows(one) / TILE / job.grid[-1]
    rate = rates.weight_gradient if fp8 else rates.bf16_triton
    seconds = seconds_in_waves(tiles, steps * 2 * TILE**3 * together, rate, moved, rates)
    name = f"{job.name} {m}x{n}x{parts * rows} grouped, {tiles} tiles, 1/{parts} of it"
    return Cost(name, "weight gradients", moved, seconds, 2 * rows * m * n, "fp8" if fp8 else "bf16", triton=True)


def _index_scores(job: KernelLaunch, load: Load, rates: Rates) -> Cost:
    """A run of causal queries ends at its last key, so a triangle of its scores is skipped."""
    (queries, keys), fp8 = job.writes["SCORES"].shape, "KEY_SCALES" in job.reads
    flops, moved = job.reads["Q"].numel() * max(2 * keys - queries + 1, keys), bytes_moved(job, load)
    seconds = max(flops / (rates.product if fp8 else rates.bf16_triton), moved / rates.memory) / 1e12
    return Cost(job.name, "attention", moved, seconds, flops, "fp8" if fp8 else "bf16", triton=True)


def _over_selected_keys(*widths: str) -> Callable[[KernelLaunch, Load, Rates], Cost]:
    """The rule of a kernel that has a GEMM of each of these widths, and gathers the first's channels of each key.

    Every slot counts as filled, and every gathered key as read from memory, though queries share many in L2.
    """

    def cost(job: KernelLaunch, load: Load, rates: Rates) -> Cost:
        keys, slots, sizes = job.reads["KEYS"], job.reads["SELECTION"].numel(), job.numbers
        moved = bytes_moved(job, load) - bytes_of(keys) + slots * sizes[widths[0]] * keys.itemsize
        if "WEIGHTS" in job.reads:
            moved -= bytes_of(job.reads["WEIGHTS"]) * (1 - sizes["H"] / sizes["HEIGHT"])
        flops = 2 * slots * sizes["H"] * sum(sizes[width] for width in widths)
        seconds = max(flops / rates.bf16_triton, moved / rates.memory) / 1e12
        return Cost(job.name, "attention", moved, seconds, flops, "bf16", triton=True)

    return cost


MULTIPLYING: dict[str, Callable[[KernelLaunch, Load, Rates], Cost]] = {
    "gemm": _gemm,
    "index_scores": _index_scores,
    "selected_logits": _over_selected_keys("W"),
    "weighted_keys": _over_selected_keys("V"),
    "logit_gradients": _over_selected_keys("W", "V"),
    "selected_kl": _over_selected_keys("W", "W", "W", "W"),
    "largest_logits": _largest_logits,
    "weight_gradient": _weight_gradient,
    "merged_weight_gradient": _merged_weight_gradient,
}


def _is_grouped(job: KernelLaunch) -> bool:
    return "END" in job.reads or "STARTS" in job.reads


def _rows(job: KernelLaunch) -> int:
    return int(job.numbers.get("tokens", job.numbers.get("M", 0)))


def _describe(job: KernelLaunch, shape: str, tiles: int) -> str:
    return f"{job.name} {shape}{' grouped' if _is_grouped(job) else ''}, {tiles} tiles"
