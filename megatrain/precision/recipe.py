"""One model's recipe: its kernels, its weights' working copies, and where its weight gradients go."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megatrain.kernels.operands import FP8, Operand, QuantizedTensor, tiles_in
from megatrain.kernels.torch_private import version
from megatrain.precision.backends import choose_kernels
from megatrain.precision.fused import FusedLayers, Wire
from megatrain.schema.precision import PrecisionConfig

if TYPE_CHECKING:
    from megatrain.precision.layers import Linear


class Precision:
    """Shared by all layers of a model."""

    def __init__(self, config: PrecisionConfig, device: torch.device) -> None:
        self.dtype = torch.float32 if config.recipe == "fp32" else torch.bfloat16
        self.fp8, self.fp4 = config.recipe in ("fp8", "fp4_qat"), config.recipe == "fp4_qat"
        self.layers = FusedLayers()
        self.notes: list[str] = []
        """What the choice of back end has to tell the user, a line each."""
        self.accumulate_in_place = False
        """Add each weight gradient straight into `weight.grad`, and hand autograd None."""
        self._copies: dict[Linear, tuple[tuple[Any, ...], Operand]] = {}
        self._has_gradients = self._told_of_updates = False
        self._deferred: list[Callable[[], None]] | None = None
        self._underflow: dict[str, Tensor] | None = None
        self.move_to(torch.device(device), config)

    def move_to(self, device: torch.device, config: PrecisionConfig) -> None:
        """Takes the kernels for this device. `config` is the same recipe, with the back end to use there."""
        self.config, self.device = config, device
        self.kernels = choose_kernels(config, device, self.dtype, self.fp8)
        self.plain_kernels = replace(self.kernels, fp8=False)
        self._drop_copies()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copies": {}, "_deferred": None, "_underflow": None}

    def describe(self) -> str:
        summary = f"{self.config.recipe} on {self.device.type}, {self.kernels.describe(self.device)}"
        return "\n".join([summary, *self.notes])

    @property
    def fp4_indexer(self) -> bool:
        return self.fp4 if self.config.fp4_indexer is None else self.config.fp4_indexer

    def at_step(self, step: int) -> None:
        """Turns FP4 off before `fp4_from_step`, and on from there."""
        if self.fp4 != (fp4 := self.config.at_step(step).recipe == "fp4_qat"):
            self.fp4 = fp4
            self.invalidate()

    def working_copy(self, layer: Linear, backward: bool) -> Operand:
        """The layer's weight in the products' format, derived once for each value of the master."""
        weight = layer.weight
        if torch.compiler.is_compiling():  # a graph can neither look at a version nor fill a cache
            return layer.pinned or layer.cast_weight(True)
        if self._has_gradients and not (self._told_of_updates or self.accumulate_in_place):
            # Someone's own loop is training this model. Fused optimizers and edits of `.data` leave no trace to check.
            self._copies.pop(layer, None)
            return layer.cast_weight(backward)
        key = (id(weight), version(weight), weight.device, weight.shape, layer.experts, layer.kernels)
        held = self._copies.get(layer)
        if held is None or held[0] != key or (backward and held[1].columns is None):
            held = self._copies[layer] = key, layer.cast_weight(backward)
        return held[1]

    def pin(self, module: nn.Module) -> None:
        """Derives the working copies now and lends them to compiled code, until `invalidate` or `release`."""
        layer: Any
        self._has_gradients = self._told_of_updates = True
        for layer in module.modules():
            if hasattr(layer, "pinned"):
                layer.pinned = self.working_copy(layer, backward=True)

    def invalidate(self) -> None:
        """Drops every working copy. Call it when the masters change."""
        self._drop_copies()
        self._told_of_updates = self._has_gradients

    def _drop_copies(self) -> None:
        for layer in self._copies:
            layer.pinned = None
        self._copies.clear()

    def release(self, module: nn.Module) -> None:
        """Drops the working copies under one module."""
        layer: Any
        for layer in module.modules():
            if self._copies.pop(layer, None) is not None:
                layer.pinned = None

    def deliver_gradient(self, weight: Tensor, product: Callable[[Tensor, bool], None]) -> Tensor | None:
        """Runs or queues `product(out, accumulate)`, which yields weight's gradient. Returns what autograd gets."""
        if not torch.compiler.is_compiling():
            self._has_gradients = True
        if torch.compiler.is_compiling() or (self._deferred is None and not self.accumulate_in_place):
            out = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
            product(out, False)
            return out

        @torch.no_grad()
        def accumulate() -> None:
            started = weight.grad is not None
            if weight.grad is None:
                weight.grad = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
            product(weight.grad, started)

        if self._deferred is None:
            accumulate()
        else:
            self._deferred.append(accumulate)
        return None

    @contextmanager
    def defer_weight_gradients(self) -> Iterator[list[Callable[[], None]]]:
        """A backward pass inside queues its weight-gradient products. Calling them later adds to `weight.grad`."""
        outer, jobs = self._deferred, list[Callable[[], None]]()
        self._deferred = jobs
        try:
            yield jobs
        finally:
            self._deferred = outer

    @contextmanager
    def watch_underflow(self) -> Iterator[dict[str, Tensor]]:
        """Counts [values that FP8 flushed to zero, non-zero values] for each layer's inputs, gradients and weight."""
        counts: dict[str, Tensor] = {}
        self._underflow = counts
        try:
            yield counts
        finally:
            self._underflow = None

    def watches(self, layer: Linear) -> bool:
        return not torch.compiler.is_compiling() and self._underflow is not None and layer.kernels.fp8

    def count_underflow(
        self, layer: Linear, exact: Tensor, rounded: QuantizedTensor, live: Tensor | None = None
    ) -> None:
        """Adds one matrix to the layer's counts; only its `live` rows, if given."""
        assert self._underflow is not None
        if layer.name not in self._underflow:
            self._underflow[layer.name] = torch.zeros(2, dtype=torch.int64, device=exact.device)
            weight = self.working_copy(layer, backward=False).rows
            assert weight is not None
            self.count_underflow(layer, layer.weight.detach(), weight)
        before, after = _nonzero(exact, live), _nonzero(rounded.data.reshape(exact.shape), live)
        self._underflow[layer.name] += torch.stack([before - after, before])

    def to_wire(self, x: Tensor) -> Tensor:
        """x [T, d] as bytes: each row's FP8 codes, then its scales."""
        kernels = replace(self.kernels, fp8=True)
        rows = kernels.cast(QuantizedTensor(x.detach().to(self.dtype))).rows
        assert rows is not None
        codes, scale = kernels.keep(rows)
        assert scale is not None
        scale_bytes = scale.new_empty(scale.numel()).copy_(scale.flatten()).view(torch.uint8)
        return torch.cat([codes.view(torch.uint8), scale_bytes.view(len(x), 4 * scale.shape[1])], dim=1)

    def from_wire(self, packed: Tensor, d: int, wire: Wire | None = None) -> Tensor:
        """The values. With a `wire`, the rows go there, and the result is NaNs that take no memory."""
        scale = packed[:, d:].flatten().clone().view(torch.float32).view(len(packed), tiles_in(d))
        if wire is not None:
            wire.rows.append(QuantizedTensor(packed[:, :d].contiguous().view(FP8), scale))
            return packed.new_full((), torch.nan, dtype=self.dtype).expand(len(packed), d)
        rows = self.plain_kernels.cast(QuantizedTensor(packed[:, :d].view(FP8), scale)).rows
        assert rows is not None
        return rows.data.to(self.dtype)


def _nonzero(x: Tensor, live: Tensor | None) -> Tensor:
    # The 0-norm counts without the int64 copy of x that count_nonzero makes on a GPU.
    counts = torch.linalg.vector_norm(x.bfloat16() if x.dtype == FP8 else x, 0, dim=1, dtype=torch.float32).long()
    return (counts if live is None else counts * live).sum()
