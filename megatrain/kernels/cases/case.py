"""What a case is, and what the cases of every subject share: their random inputs and their tolerances."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.emulation import values_of
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import QuantizedTensor


@dataclass(frozen=True)
class Case:
    """One operation with its inputs. `call` runs it on whichever back end it is given."""

    name: str
    kernels: TorchKernels  # the back end under test
    call: Callable[[TorchKernels], Any]
    tolerance: float  # the largest `error` that rounding explains
    flops: int  # of a GEMM; otherwise 0
    bytes: int  # roughly the least that the operation reads and writes; 0 for a GEMM
    groups: Groups | None = None  # set if the results have rows sorted by expert
    timed_call: Callable[[TorchKernels], Any] | None = None  # `call` without the copy that makes it repeatable
    is_gemm: bool = True  # whether its FLOPs, if any, are a linear layer's

    def run(self) -> Any:
        """Runs the operation once, as it is timed."""
        return (self.timed_call or self.call)(self.kernels)

    def error(self) -> float:
        """The largest relative distance between a result and the definition's; infinite if there is a NaN."""
        definition = TorchKernels(self.kernels.recipe, self.kernels.power_of_two)
        worst = 0.0
        for found, expected in zip(_results(self.call(self.kernels)), _results(self.call(definition)), strict=True):
            rows = len(expected)  # column tiles may be padded
            if self.groups is not None and rows == len(self.groups.slot_of_row):
                rows = int(self.groups.starts[-1])  # spare rows may hold anything
            found, expected = found[:rows].float(), expected[:rows].float()
            distance = float((found - expected).norm() / expected.norm().clamp_min(1e-30))
            worst = max(worst, math.inf if math.isnan(distance) else distance)
        return worst


def case_of(name: str, kernels: TorchKernels, moved: int, operation: Callable[..., Any], *arguments: Any) -> Case:
    """That of `operation(back end, *arguments)`, which moves so many bytes, and neither multiplies nor quantises."""
    return Case(name, kernels, lambda each: operation(each, *arguments), tolerance_of(kernels), 0, moved)


def _results(result: Any) -> Iterator[Tensor]:
    """The values of every tensor in an operation's result."""
    if isinstance(result, QuantizedTensor):
        yield values_of(result)
    elif isinstance(result, tuple):
        for part in result:
            yield from _results(part)
    elif result is not None:
        yield result


def random_inputs(kernels: TorchKernels, device: torch.device) -> tuple[Callable[..., Tensor], torch.Generator | None]:
    """A function from a shape to a random tensor, by default in the activations' dtype; and its seeded generator."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        # Rows and columns differ in size, so that a scale read from the wrong place shows.
        values, down, across = (
            torch.randn(size, device=device, generator=generator) for size in (shape, (*shape[:-1], 1), shape[-1:])
        )
        return values.mul_(down.mul_(0.5).exp_()).mul_(across.mul_(0.5).exp_()).to(dtype)

    return random, generator


def tolerance_of(kernels: TorchKernels, quantizes: bool = False) -> float:
    """Sums in another order can tip a rounding, and Hopper's FP8 sums keep about 14 bits."""
    if kernels.quantized and quantizes:
        return 1e-2
    return 1e-5 if kernels.dtype == torch.float32 else 4e-3
