"""Every operation on random inputs of a given shape, ready to be run, timed and compared with its definition."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import TILE, Groups, QuantizedTensor, sort_by_expert
from megatrain.quant import pack_mxfp4


@dataclass(frozen=True)
class Case:
    name: str
    kernels: TorchKernels
    call: Callable[[TorchKernels], Any]
    tolerance: float
    flops: int  # of a product; otherwise 0
    bytes: int  # roughly the least that the operation reads and writes; 0 for a product
    groups: Groups | None = None  # set if the results have rows sorted by expert
    bare: Callable[[TorchKernels], Any] | None = None  # `call` without the copy that makes it repeatable

    def run(self) -> Any:
        return (self.bare or self.call)(self.kernels)

    def error(self) -> float:
        """The largest relative distance between a result and the definition's; infinite if there is a NaN."""
        definition = TorchKernels(self.kernels.dtype, self.kernels.fp8, self.kernels.power_of_two)
        worst = 0.0
        for found, expected in zip(_results(self.call(self.kernels)), _results(self.call(definition)), strict=True):
            rows = len(expected)  # column tiles may be padded
            if self.groups is not None and rows == len(self.groups.slot_of_row):
                rows = int(self.groups.starts[-1])
            found, expected = found[:rows].float(), expected[:rows].float()
            distance = float((found - expected).norm() / expected.norm().clamp_min(1e-30))
            worst = max(worst, math.inf if math.isnan(distance) else distance)
        return worst


def _results(result: Any) -> Iterator[Tensor]:
    if isinstance(result, QuantizedTensor):
        yield values_of(result)
    elif isinstance(result, tuple):
        for part in result:
            yield from _results(part)
    elif result is not None:
        yield result


def cases(
    kernels: TorchKernels,
    device: torch.device,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    ragged: bool = True,
) -> Iterator[Case]:
    """For an MLP hidden -> 2 * width -> hidden, dense and routed. No global random state is used.

    `ragged` routing is skewed, leaves the first expert empty and some slots unused; otherwise it is uniform.
    """
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        # Rows and columns differ in size, so that a scale read from the wrong place shows.
        values, down, across = (
            torch.randn(size, device=device, generator=generator) for size in (shape, (*shape[:-1], 1), shape[-1:])
        )
        return values.mul_(down.mul_(0.5).exp_()).mul_(across.mul_(0.5).exp_()).to(dtype)

    draw = torch.rand(tokens, top_k, device=device, generator=generator)
    ids = (draw * experts).long().clamp_max(experts - 1)
    if ragged:
        ids = torch.where(draw < 0.05, -1, (draw.sqrt() * experts).long().clamp(1, None).clamp_max(experts - 1))
    groups = sort_by_expert(ids, experts, ids.numel(), TILE)

    yield from _row_cases(kernels, random, tokens, hidden)
    yield from _mlp_cases(kernels, random, None, tokens, hidden, width, 1)
    yield from _mlp_cases(kernels, random, groups, tokens, hidden, width, experts)


def _tolerance(kernels: TorchKernels, quantises: bool = False) -> float:
    """Sums in another order can tip a rounding, and Hopper's FP8 sums keep about 14 bits."""
    return 1e-5 if kernels.dtype == torch.float32 else 1e-2 if kernels.fp8 and quantises else 4e-3


def _row_cases(kernels: TorchKernels, random: Callable[..., Tensor], tokens: int, hidden: int) -> Iterator[Case]:
    x, grad, gain = random(tokens, hidden), random(tokens, hidden), random(hidden, dtype=torch.float32)
    rstd, wide = random(tokens, dtype=torch.float32).abs(), x.nbytes
    narrow, close, rounded = x.numel() if kernels.fp8 else wide, _tolerance(kernels), _tolerance(kernels, True)
    yield Case("norm", kernels, lambda k: k.norm(x, gain, 1e-6), rounded, 0, wide + narrow)
    yield Case("norm_columns", kernels, lambda k: k.norm_columns(x, gain, rstd), rounded, 0, wide + narrow)
    yield Case("norm_backward", kernels, lambda k: k.norm_backward(grad, x, gain, rstd), close, 0, 3 * wide)

    logits, targets = x.float(), torch.arange(tokens, device=x.device) * 7 % (hidden + 1) - 1
    lse = logits.logsumexp(1)

    def softmax(k: TorchKernels) -> tuple[Tensor, ...]:
        scratch = logits.clone()
        stats = k.softmax_stats(scratch, targets)
        return *stats.nan_to_num(torch.nan, neginf=0).unbind(1), k.softmax_gradient(scratch, stats, targets, lse, rstd)

    yield Case("softmax_stats, softmax_gradient", kernels, softmax, close, 0, 4 * logits.nbytes + wide)


def _mlp_cases(
    kernels: TorchKernels,
    random: Callable[..., Tensor],
    groups: Groups | None,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
) -> Iterator[Case]:
    close, rounded = _tolerance(kernels), _tolerance(kernels, True)
    slots = tokens if groups is None else groups.row_of_slot.numel()
    wide, narrow = slots * kernels.dtype.itemsize, slots * (1 if kernels.fp8 else kernels.dtype.itemsize)  # a column

    def case(name: str, call: Callable[[TorchKernels], Any], tolerance: float, moved: int = 0) -> Case:
        flops = 0 if moved else 2 * slots * hidden * 2 * width
        return Case(name if groups is None else f"{name} (experts)", kernels, call, tolerance, flops, moved, groups)

    source: Any = QuantizedTensor(random(tokens, hidden))
    source = source if groups is None else kernels.cast(source).rows
    master = random(experts, 2 * width, hidden, dtype=torch.float32) / math.sqrt(hidden)
    if kernels.fp8 or groups is not None:
        moved = hidden * ((wide if groups is None else narrow) + narrow * (1 + kernels.fp8))
        yield case("cast", lambda k: k.cast(source, True, True, groups), 0.0, moved)
    if kernels.fp8:
        moved = hidden * (narrow + (wide if groups is None else tokens))
        yield case("cast, rows only", lambda k: k.cast(source, groups=groups), 0.0, moved)
        yield case("cast_weight", lambda k: k.cast_weight(master, True), 0.0, 6 * master.numel())
    if kernels.fp8 and kernels.power_of_two and groups is not None:
        yield case("cast_weight through FP4", lambda k: k.cast_weight(master, True, True), 0.0, 6 * master.numel())

    x: Any = kernels.cast(source, True, True, groups)
    weight: Any = kernels.cast_weight(master, True)
    yield case("product", lambda k: k.product(x.rows, weight.rows, groups), close)
    if groups is not None:
        packed = QuantizedTensor(*pack_mxfp4(master))
        yield case("packed_product", lambda k: k.packed_product(x.rows, packed, groups), close)

    h = kernels.product(x.rows, weight.rows, groups)
    weights = None if groups is None else random(*groups.row_of_slot.shape, dtype=torch.float32)
    moved = width * (2 * wide + narrow * (1 + 2 * kernels.fp8))
    yield case("swiglu", lambda k: k.swiglu(h, weights, groups, True), rounded, moved)

    kept: Any = kernels.swiglu(h, weights, groups, True)[1]
    grad = random(len(h), width)
    moved = width * (wide + narrow * (5 + 2 * kernels.fp8))
    yield case("swiglu_backward", lambda k: k.swiglu_backward(grad, kept, weights, groups), rounded, moved)

    h_grad: Any = kernels.swiglu_backward(grad, kept, weights, groups)[0]
    yield case("product, transposed", lambda k: k.product(h_grad.rows, weight.columns, groups, True), close)

    def weight_gradient(k: TorchKernels, out: Tensor, accumulate: bool) -> Tensor:
        k.weight_gradient(out, h_grad.columns, x.columns, groups, accumulate)
        return out

    yield case("weight_gradient", lambda k: weight_gradient(k, torch.empty_like(master), False), close)
    so_far = master * math.sqrt(hidden * slots / experts)
    added = case("weight_gradient, accumulated", lambda k: weight_gradient(k, so_far.clone(), True), close)
    yield replace(added, bare=lambda k: weight_gradient(k, so_far, True))

    if groups is not None:
        y = random(len(h), hidden)
        yield case("combine", lambda k: k.combine(y, groups), close, hidden * (wide + wide * tokens // max(1, slots)))
