"""What a way of running a GEMM has to provide, so that one can be chosen for each operation and shape.

The Triton back end has several such variants, listed in `triton/variants.py`. They all compute the definitions' `gemm`
and `weight_gradient`, and differ in speed and in the order of their sums. This file does not import Triton.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import QuantizedTensor
from megatrain.kernels.support import applies_scales

EVERY_SHAPE = "*"
"""In a choice of variants, it stands for each shape that has no entry of its own and that the variant takes."""


class GemmShape(NamedTuple):
    """One of the three GEMMs of a weight [n, k]. The number of tokens is no part of it, since that varies."""

    operation: Literal["forward", "dgrad", "wgrad"]
    grouped: bool
    """Whether there is one such weight for each routed expert."""
    quantized: bool
    n: int
    k: int

    @property
    def name(self) -> str:
        """Such as "fp8 grouped wgrad 4096x7168". A choice of variants is recorded under these names."""
        kind = ("fp8 " if self.quantized else "plain ") + ("grouped " if self.grouped else "dense ")
        return f"{kind}{self.operation} {self.n}x{self.k}"


@dataclass(frozen=True)
class Gpu(TorchKernels):
    """A recipe on one kind of GPU, by default an H100. It is all that a variant knows of the back end."""

    multiprocessors: int = 132
    shared_memory: int = 232_448
    """The bytes that one program may use."""
    capability: int = 90
    reserved: int = 0
    """The multiprocessors that resident programs leave to NCCL. It changes no result."""
    hardware_scales: bool = True
    """Whether GEMMs may hand their scales to tensor cores that can apply them."""
    plain: TorchKernels | None = field(default=None, init=False, compare=False, repr=False)
    """Under a microscaled recipe, the same back end without quantisation, whose GEMMs emulate that recipe's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recipe.microscaled:
            object.__setattr__(self, "plain", replace(self, recipe=self.recipe.unquantized))

    @property
    def hands_over_scales(self) -> bool:
        """Whether the tensor cores get this recipe's scales, wherever a shape allows it."""
        return self.quantized and self.power_of_two and self.hardware_scales and applies_scales(self.capability)

    @property
    def free_multiprocessors(self) -> int:
        """How many programs a persistent kernel starts. One that had to wait for NCCL would double the GEMM's time."""
        return max(self.multiprocessors - self.reserved, (self.multiprocessors + 1) // 2)


@dataclass(frozen=True)
class GemmVariant:
    """One way of running GEMMs. A subclass implements those of the two operations whose shapes it `takes`."""

    name: str
    """Runs record it, so it must not change."""
    untried: bool = False
    """It has never run, on hardware or under an interpreter, and might hang. So it is never a default."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        """Whether it can run this GEMM here, on any number of tokens."""
        raise NotImplementedError

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        """Forward, or if `transposed` dgrad, as in the definitions. x may have no rows."""
        raise NotImplementedError

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        """wgrad, as in the definitions. There is at least one token."""
        raise NotImplementedError


def row_scales(rows: QuantizedTensor) -> Tensor | None:
    """The scales of row tiles as the kernels store them, [N/128, M]."""
    return None if rows.scale is None else rows.scale.T


def expert_tables(groups: Groups | None) -> dict[str, Tensor]:
    """What a GEMM's kernel reads to find each tile's expert, and the first spare row."""
    return {} if groups is None else {"EXPERT_OF_TILE": groups.expert_of_tile, "END": groups.starts[-1:]}
