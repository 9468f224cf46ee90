"""Makes a module's tensors from their specs, so that each shape is stated once, and checks that none is missed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from megatrain.model.lookup_table import LookupTable
from megatrain.precision import Linear, Precision, RMSNorm
from megatrain.spec.parameters import ComputeFormat, Cut, ParameterSpec


@dataclass(frozen=True)
class Builder:
    """Hands out submodules and tensors by the names that the specs give them. Their values start unset."""

    parameters: dict[str, ParameterSpec]
    precision: Precision
    norm_eps: float
    prefix: str = ""

    def under(self, path: str) -> Self:
        """A builder for the submodule at `path`."""
        return replace(self, prefix=f"{self.prefix}{path}.")

    def spec_of(self, name: str) -> ParameterSpec:
        if self.prefix + name not in self.parameters:
            raise _undeclared(self.prefix + name)
        return self.parameters[self.prefix + name]

    def linear(self, path: str) -> Linear:
        """A linear layer, which runs in the recipe's formats unless its spec says that it is never quantised."""
        weight = self.spec_of(f"{path}.weight")
        outputs, protected = weight.rows // (weight.experts or 1), weight.compute is not ComputeFormat.QUANTISED
        return Linear(weight.columns, outputs, self.precision, weight.experts or None, protected)

    def norm(self, path: str, eps: float | None = None) -> RMSNorm:
        """An RMSNorm, by default with `model.rms_norm_eps`."""
        return RMSNorm(self.spec_of(f"{path}.weight").rows, eps or self.norm_eps, self.precision)

    def lookup_table(self, path: str) -> LookupTable:
        return LookupTable(*self.spec_of(f"{path}.weight").shape)

    def tensor(self, name: str) -> Tensor:
        """A bare FP32 parameter, or a buffer if it is not optimized."""
        spec = self.spec_of(name)
        return nn.Parameter(torch.empty(spec.shape)) if spec.is_optimized else nn.Buffer(torch.empty(spec.shape))


def check_tensors(module: nn.Module, specs: Iterable[ParameterSpec], prefix: str = "") -> None:
    """Raises TypeError unless the module has exactly these tensors.

    A tensor that the specs miss would be left uninitialised, and be unknown to the optimizer and the planner.
    """
    parameters = dict(module.named_parameters(prefix))
    left = parameters | dict(module.named_buffers(prefix))
    for spec in specs:
        if (tensor := left.pop(spec.name, None)) is None:
            raise TypeError(f"{spec.name} is in its layer's spec, but the layer's module has no such tensor")
        if tuple(tensor.shape) != spec.shape:
            raise TypeError(f"{spec.name} has the shape {tuple(tensor.shape)}, but its spec says {spec.shape}")
        needs_autograd = spec.is_optimized and spec.cut is not Cut.LOOKUP_TABLE
        if needs_autograd != (spec.name in parameters):
            kind = "a buffer" if needs_autograd else "a parameter"
            raise TypeError(f"{spec.name} is {kind}, which does not suit its optimizer group ({spec.group.name})")
    if left:
        raise _undeclared(next(iter(left)))


def _undeclared(name: str) -> TypeError:
    return TypeError(f"{name} has no initialiser and no optimizer group: list it in `parameters` of its layer's spec")
