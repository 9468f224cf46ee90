"""What all the layers of one model share: the recipe in force, its kernels, and the weights' working copies.

A *working copy* is an FP32 master weight cast to the format that the GEMMs multiply. It is derived at its first use
and kept until the master changes, so all the micro-batches of a step share one. `Precision` also decides where weight
gradients go, and counts the values that quantisation flushes to zero.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.kernels.torch_private import version
from megatrain.precision.backends import choose_kernels
from megatrain.precision.fused import FusedLayers
from megatrain.precision.interfaces import LinearLayer, WeightGradient
from megatrain.precision.tuning.table import ATTENTION, Decision, Record, record_of
from megatrain.schema.precision import PrecisionConfig

ROWS_SAMPLED = 2048  # roughly, of a taller matrix whose underflow is counted


class Precision:
    """Runs one model's layers in a recipe, on one device. Every `Linear` and `RMSNorm` of the model refers to it."""

    def __init__(self, config: PrecisionConfig, device: torch.device) -> None:
        self.recipe = config.formats
        """The recipe in force. Under QAT, `at_step` changes it."""
        self.layers = FusedLayers()
        """What runs whole layers."""
        self.notes: list[str] = []
        """What the choice of back end has to tell the user, a line each."""
        self.decisions: Sequence[Decision] = ()
        """What tuning has decided, and why."""
        self.chosen: Record = {}
        """The kernel that tuning has chosen for each operation. Checkpoints record it."""
        self.attention: str | None = None
        """The attention kernel that the run has chosen, if any."""
        self.accumulate_in_place = False
        """Add each weight gradient straight into `weight.grad`, and hand autograd None."""
        self._copies: dict[LinearLayer, tuple[tuple[Any, ...], Operand]] = {}  # each with what it was derived from
        self._has_gradients = False
        self._told_of_updates = False  # whether the training loop calls `invalidate`
        self._deferred: list[Callable[[], None]] | None = None
        self._defers_routed_only = False
        self._underflow: dict[str, Tensor] | None = None
        self._watched: set[tuple[LinearLayer, bool]] = set()  # the passes that have been counted
        self._reserved = 0
        self.move_to(torch.device(device), config)

    def move_to(self, device: torch.device, config: PrecisionConfig) -> None:
        """Takes the kernels for this device. `config` is the same recipe, with the back end to use there."""
        self.config, self.device = config, device
        self.kernels = choose_kernels(config, device, self.recipe, self._reserved)
        if self.chosen and config.backend == "triton":
            self.kernels = replace(self.kernels, variants=self.chosen)  # type: ignore[call-arg]
        self.plain_kernels = replace(self.kernels, recipe=self.recipe.unquantized)
        """The same back end without quantisation, for norms and protected layers."""
        self.dtype = self.kernels.dtype
        """Of unquantised activations."""
        self._drop_copies()

    def adopt(self, decisions: Sequence[Decision]) -> None:
        """Runs the kernels that tuning has chosen."""
        self.decisions, self.chosen = decisions, record_of(decisions)
        self.attention = self.chosen.get(ATTENTION)
        self.move_to(self.device, self.config)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copies": {}, "_deferred": None, "_underflow": None}

    def describe(self) -> str:
        """The recipe, the device and the back end, for the log; then the notes."""
        summary = f"{self.config.recipe} on {self.device.type}, {self.kernels.describe(self.device)}"
        return "\n".join([summary, *self.notes])

    @property
    def uses_transformer_engine(self) -> bool:
        """Whether any layer has run on Transformer Engine so far."""
        return False

    def reserve_multiprocessors(self, count: int) -> None:
        """Keeps our persistent GEMMs off so many multiprocessors, at most half, for NCCL. It changes no result."""
        self._reserved = count
        self.move_to(self.device, self.config)

    def at_step(self, step: int) -> None:
        """Takes the recipe of this step: before `fp4_from_step`, that is the one which precedes QAT."""
        recipe = self.config.at_step(step).formats
        if recipe != self.recipe:
            self.recipe = recipe
            self.move_to(self.device, self.config)
            self.invalidate()

    # Working copies

    def reads_masters(self, layer: LinearLayer) -> bool:
        """Whether the back end casts this layer's weight itself, so that data parallelism must gather it in FP32."""
        return False

    def working_copy(self, layer: LinearLayer, backward: bool) -> Operand:
        """The layer's weight in the GEMMs' format; with `backward`, for dgrad too. Derived once for each value."""
        weight = layer.weight
        if torch.compiler.is_compiling():  # a graph can neither look at a version nor fill a cache
            return layer.pinned or layer.cast_weight(True)
        if self._has_gradients and not (self._told_of_updates or self.accumulate_in_place):
            # Someone's own loop is training this model. Fused optimizers and edits of `.data` leave no trace to check.
            self._copies.pop(layer, None)
            return layer.cast_weight(backward)
        source = (id(weight), version(weight), weight.device, weight.shape, layer.experts, layer.kernels)
        held = self._copies.get(layer)
        if held is None or held[0] != source or (backward and held[1].columns is None):
            held = self._copies[layer] = source, layer.cast_weight(backward)
        return held[1]

    def pin(self, module: nn.Module) -> None:
        """Derives a module's working copies now, and lends them to compiled code until `invalidate` or `release`."""
        layer: Any
        self._has_gradients = self._told_of_updates = True
        for layer in module.modules():
            if hasattr(layer, "pinned"):
                layer.pinned = self.working_copy(layer, backward=True)

    def invalidate(self) -> None:
        """Drops every working copy. Call it when the master weights change."""
        self._drop_copies()
        self._told_of_updates = self._has_gradients

    def release(self, module: nn.Module) -> None:
        """Drops the working copies under one module, as when sharding frees its gathered weights."""
        layer: Any
        for layer in module.modules():
            if self._copies.pop(layer, None) is not None:
                layer.pinned = None

    def _drop_copies(self) -> None:
        for layer in self._copies:
            layer.pinned = None
        self._copies.clear()

    # Weight gradients

    def deliver_gradient(self, weight: Tensor, wgrad: WeightGradient, routed: bool = False) -> Tensor | None:
        """Runs or queues `wgrad(out, accumulate)`, which computes the weight's gradient. Returns what autograd gets.

        That is None if the gradient goes straight into `weight.grad`, whether now or later. `routed` says that the
        weight is that of routed experts.
        """
        if not torch.compiler.is_compiling():
            self._has_gradients = True
        if torch.compiler.is_compiling() or (self._deferred is None and not self.accumulate_in_place):
            out = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
            wgrad(out, False)
            return out

        @torch.no_grad()
        def accumulate() -> None:
            started = weight.grad is not None
            if weight.grad is None:
                weight.grad = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
            wgrad(weight.grad, started)

        if self._deferred is None or (self._defers_routed_only and not routed):
            accumulate()
        else:
            self._deferred.append(accumulate)
        return None

    @contextmanager
    def defer_weight_gradients(self, routed_only: bool = False) -> Iterator[list[Callable[[], None]]]:
        """A backward pass inside runs only dgrad, and lists its wgrads. Calling them later adds to `weight.grad`.

        With `routed_only`, it lists those of the routed experts, and runs the others at once.
        """
        outer = self._deferred, self._defers_routed_only
        self._deferred, self._defers_routed_only = [], routed_only
        try:
            yield self._deferred
        finally:
            self._deferred, self._defers_routed_only = outer

    # Underflow

    @contextmanager
    def watch_underflow(self) -> Iterator[dict[str, Tensor]]:
        """Counts [values flushed to zero, non-zero values] by layer's name, in the first micro-batch that runs inside.

        The counts cover a layer's input, its output's gradient and its weight.
        """
        self._underflow, self._watched = {}, set()
        try:
            yield self._underflow
        finally:
            self._underflow = None

    @contextmanager
    def pause_underflow(self) -> Iterator[None]:
        """Passes inside are not counted, even within `watch_underflow`."""
        counts, self._underflow = self._underflow, None
        try:
            yield
        finally:
            self._underflow = counts

    @property
    def counts_underflow(self) -> bool:
        """Whether this is inside `watch_underflow`, under a recipe that quantises."""
        return self._underflow is not None and self.kernels.quantized

    def watches(self, layer: LinearLayer, backward: bool) -> bool:
        """Whether the layer must report what this pass quantises to `count_underflow`. It says so once for each."""
        if torch.compiler.is_compiling() or self._underflow is None or not layer.kernels.quantized:
            return False
        is_first = (layer, backward) not in self._watched
        self._watched.add((layer, backward))
        return is_first

    def count_underflow(
        self, layer: LinearLayer, exact: Tensor, rounded: QuantizedTensor, live: Tensor | None = None
    ) -> None:
        """Adds one matrix to the layer's counts; only its `live` rows, if given. The first call adds the weight too."""
        assert self._underflow is not None
        if layer.name not in self._underflow:
            self._underflow[layer.name] = torch.zeros(2, dtype=torch.int64, device=exact.device)
            weight = self.working_copy(layer, backward=False).rows
            assert weight is not None
            masters = layer.gathered.count_nonzero() if layer.gathered else count_nonzero(layer.weight.detach())
            self._underflow[layer.name] += torch.stack([masters - count_nonzero(weight.data.flatten(0, 1)), masters])
        every = len(exact) // ROWS_SAMPLED | 1  # odd, so that it does not keep meeting the same places in a sequence
        live = None if live is None else live[::every]
        before = count_nonzero(exact[::every], live)
        after = count_nonzero(rounded.data.reshape(exact.shape)[::every], live)
        self._underflow[layer.name].add_(torch.stack([before - after, before]), alpha=every)


def count_nonzero(x: Tensor, live: Tensor | None = None) -> Tensor:
    """How many values of a matrix are not zero; only in its `live` rows, if given."""
    if x.itemsize == 1:  # torch has no norm of FP8
        x = x.bfloat16()
    # The 0-norm counts without the int64 copy of x that count_nonzero makes on a GPU.
    counts = torch.linalg.vector_norm(x, 0, dim=1, dtype=torch.float32).long()
    return (counts if live is None else counts * live).sum()
