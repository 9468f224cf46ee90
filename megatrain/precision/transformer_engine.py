"""Runs FP8 layers on Transformer Engine's `Linear` and `GroupedLinear`. This is the one module that calls it.

Each of our layers gets a *twin*, a module of Transformer Engine that owns no weight and no gradient. The twin is lent
our FP32 master for the length of a call, and the FP32 gradient's buffer for the length of its wgrad, so sharding and
checkpoints never see it. Norms, SwiGLU and the permutation of tokens stay on our kernels.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.precision.fused import FusedLayers
from megatrain.precision.interfaces import LinearLayer, NormLayer
from megatrain.precision.state import Precision
from megatrain.precision.transfer import Handover
from megatrain.precision.tuning.table import OURS, Decision, layer_name
from megatrain.recipes import FP8_BLOCKS, MXFP8, Recipe
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.activation import Activation
from megatrain.spec.sizes import TILE


class Scaling(NamedTuple):
    """One of Transformer Engine's recipes, by its names there."""

    recipe: str
    probe: str
    """The function that says whether this machine can run it."""
    capability: tuple[int, int]
    """Of the oldest GPU that can."""
    needs: str
    """The same in words."""


SCALINGS = {
    FP8_BLOCKS: Scaling("Float8BlockScaling", "is_fp8_block_scaling_available", (9, 0), "blockwise FP8 needs Hopper"),
    MXFP8: Scaling("MXFP8BlockScaling", "is_mxfp8_available", (10, 0), "MXFP8 needs Blackwell"),
}
"""By the format of the weights."""


def fits(*sizes: int) -> bool:
    """Whether Transformer Engine takes a weight of this shape."""
    return not any(size % TILE for size in sizes)


def obstacle(device: torch.device, recipe: Recipe) -> str | None:
    """Why it cannot run the recipe on this healthy machine. A missing or broken package is left to the self-check."""
    scaling = SCALINGS[recipe.weights]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < scaling.capability:
        return f"its {scaling.needs} or newer, and this is an {torch.cuda.get_device_name(device)}"
    with suppress(Exception):
        te = import_module("transformer_engine.pytorch")
        available, reason = getattr(te, scaling.probe)(return_reason=True)
        return None if available else reason
    return None


class TransformerEnginePrecision(Precision):
    """A `Precision` whose dense layers run on Transformer Engine, and with `experts` the routed ones too.

    Unless it `keeps_weights`, no FP8 weight outlives its GEMM, as ZeRO 3 needs.
    """

    def __init__(self, config: PrecisionConfig, device: torch.device, experts: bool, keeps_weights: bool) -> None:
        super().__init__(config, device)
        if find_spec("transformer_engine") is None:
            raise ImportError("it is not installed: pip install --no-build-isolation 'megatrain[transformer-engine]'")
        self.te = import_module("transformer_engine.pytorch")
        recipes = import_module("transformer_engine.common.recipe")
        weights = self.recipe.weights
        options = {"use_f32_scales": not config.power_of_two_scales} if weights.scale == "fp32" else {}
        self.te_recipe = getattr(recipes, SCALINGS[weights].recipe)(**options)
        self.layers, self.keeps_weights = _Layers(experts), keeps_weights
        self.twins: dict[LinearLayer, _Twin] = {}
        self.notes.append("Transformer Engine runs the dense layers" + (" and the experts" if experts else ""))

    def adopt(self, decisions: Sequence[Decision]) -> None:
        super().adopt(decisions)
        if OURS in self.chosen.values():
            self.notes[0] += ", except where our kernels are faster"

    @property
    def uses_transformer_engine(self) -> bool:
        return bool(self.twins)  # it has none if tuning found our kernels faster for every layer

    def reads_masters(self, layer: LinearLayer) -> bool:
        return not layer.protected and (self.layers.takes_experts or not layer.routed)

    def invalidate(self) -> None:
        super().invalidate()
        for twin in self.twins.values():
            twin.stale = True


class _Twin:
    """Transformer Engine's module for one of our layers."""

    def __init__(self, layer: LinearLayer, precision: TransformerEnginePrecision, grouped: bool) -> None:
        self.layer, self.precision = layer, precision
        self.stale = True  # whether the master has changed since the module cached its FP8 weight
        _, rows, columns = layer.by_expert(layer.weight).shape
        kind = precision.te.GroupedLinear if grouped else precision.te.Linear
        if not precision.keeps_weights:  # a Linear under FSDP2 saves no FP8 weight, and quantises again in backward
            kind = type(kind.__name__, (kind,), {"is_fsdp2": True})
        self.module = kind(
            *([layer.experts] if grouped else []),
            in_features=columns,
            out_features=rows,
            bias=False,
            init_method=lambda _: None,
            params_dtype=torch.float32,
            device=layer.weight.device,
            fuse_wgrad_accumulation=True,
            delay_wgrad_compute=True,
        )
        names = [f"weight{expert}" for expert in range(layer.experts)] if grouped else ["weight"]
        self.weights = [getattr(self.module, name).requires_grad_(layer.weight.requires_grad) for name in names]
        # Between calls the module has weights of the right shape that take no memory, and spoil any result.
        self.lent = self.nothing = layer.weight.new_full((), torch.nan).expand(layer.experts, rows, columns)
        for weight in self.weights:
            weight.main_grad = weight.new_empty(0)
        self.overwrites: deque[bool] = deque()  # for each wgrad that waits in the module's queue

    def lend(self, weights: Tensor) -> None:
        """Points the module's parameters at `weights` [E, out, in]."""
        self.lent = weights
        for weight, values in zip(self.weights, weights, strict=True):
            weight.data = values

    def __call__(self, x: Tensor, splits: list[int] | None) -> Tensor:
        """The forward GEMM of x [T, in]. For experts, `splits` has the rows of each."""
        layer, precision, tokens = self.layer, self.precision, len(x)
        self.count_underflow(x, backward=False)
        padding = -tokens % TILE if tokens else TILE
        if padding:  # rows of zeros change no scale and no gradient
            x = F.pad(x, (0, 0, 0, padding))
            if splits:
                splits = [*splits[:-1], splits[-1] + padding]
        # A "first micro-batch" renews the cached FP8 weight, and its gradient overwrites. None turns the cache off.
        first = self.stale if precision.keeps_weights else None
        self.stale = False
        x = _DeliverGradient.apply(x, layer.weight, self, bool(first))
        if splits and not precision.keeps_weights:  # GroupedLinear always saves its FP8 weights for backward
            y = checkpoint(self.forward, x, splits, first, use_reentrant=False, preserve_rng_state=False)
        else:
            y = self.forward(x, splits, first)
        if y.requires_grad:
            y.register_hook(self.before_backward)
        return y[:tokens] if padding else y

    def forward(self, x: Tensor, splits: list[int] | None, first: bool | None) -> Tensor:
        before = self.lent  # something, if this is a recomputation in the middle of our own backward
        self.lend(self.layer.by_expert(self.layer.weight.detach()))
        # Outside torch's autocast it refuses FP32 weights beside BF16 inputs.
        with torch.autocast(x.device.type, x.dtype), self.precision.te.autocast(recipe=self.precision.te_recipe):
            y = self.module(x, *([splits] if splits else []), is_first_microbatch=first)
        self.lend(before)
        return y

    def before_backward(self, grad: Tensor) -> None:
        self.count_underflow(grad, backward=True)
        self.lend(self.layer.by_expert(self.layer.weight.detach()))

    def count_underflow(self, x: Tensor, backward: bool) -> None:
        if self.precision.watches(self.layer, backward):
            rows: Any = self.layer.kernels.cast(x.detach().contiguous(), self.precision.recipe.activations).rows
            self.precision.count_underflow(self.layer, x.detach(), rows)
            self.precision.release(self.layer)  # type: ignore[arg-type]

    def weight_gradient(self, out: Tensor, accumulate: bool) -> None:
        """Runs the oldest wgrad in the module's queue."""
        overwrites = self.overwrites.popleft()
        if not accumulate:
            target = out.zero_()
        elif overwrites:  # the module would wipe out the sum so far
            target = torch.zeros_like(out)
        else:
            target = out
        for weight, grad in zip(self.weights, self.layer.by_expert(target), strict=True):
            weight.main_grad.data = grad  # the queue holds this very tensor object
        self.module.backward_dw()
        for weight in self.weights:
            weight.main_grad.data = out.new_empty(0)
        if target is not out:
            out += target


class _DeliverGradient(torch.autograd.Function):
    """Stands before the module, so its backward follows the module's, which has queued the weight gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, twin: _Twin, first: bool) -> Tensor:
        ctx.weight, ctx.twin, ctx.first = weight, twin, first
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        twin = ctx.twin
        twin.lend(twin.nothing)
        if not ctx.needs_input_grad[1]:
            return grad, None, None, None
        twin.overwrites.append(ctx.first)
        return grad, twin.precision.deliver_gradient(ctx.weight, twin.weight_gradient), None, None


class _SwiGlu(torch.autograd.Function):
    """An MLP's activation with the routing weights, on our unquantised kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        routing_weights: Tensor | None,
        groups: Groups | None,
        kernels: TorchKernels,
        activation: Activation,
    ) -> Tensor:
        ctx.save_for_backward(h, routing_weights)
        ctx.groups, ctx.kernels, ctx.activation = groups, kernels, activation
        return kernels.swiglu(h, routing_weights, groups, False, activation)[0].data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, routing_weights = ctx.saved_tensors
        h = QuantizedTensor(h, None, ctx.kernels.recipe.activations)
        h_grad, _, routing_grad = ctx.kernels.swiglu_backward(
            grad.contiguous(), h, routing_weights, ctx.groups, ctx.activation
        )
        return h_grad.rows.data, routing_grad, None, None, None


class _Permute(torch.autograd.Function):
    """Copies tokens into rows sorted by expert, or adds such rows up by token. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, kernels: Any, outward: bool) -> Tensor:
        ctx.reverse = groups, kernels, not outward
        if outward:
            return kernels.permute(QuantizedTensor(x.contiguous(), None, kernels.recipe.activations), groups).rows.data
        return kernels.combine(x.contiguous(), groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(grad, *ctx.reverse), None, None, None


@torch.compiler.disable
def _gemm(x: Tensor, layer: Any, splits: list[int] | None = None) -> Tensor:
    twins = layer.precision.twins
    if layer not in twins:
        twins[layer] = _Twin(layer, layer.precision, grouped=splits is not None)
    return twins[layer](x, splits)


def _takes(*layers: LinearLayer) -> bool:
    weights = [layer.by_expert(layer.weight).shape[1:] for layer in layers]
    if layers[0].precision.chosen.get(layer_name(weights)) == OURS:  # they were timed, and are faster
        return False
    return not any(layer.protected for layer in layers) and all(fits(*weight) for weight in weights)


class _Layers(FusedLayers):
    """A layer that Transformer Engine does not take runs on our kernels."""

    def __init__(self, experts: bool) -> None:
        self.takes_experts = experts

    def linear(self, x: Tensor, layer: LinearLayer, norm: NormLayer | None) -> Tensor:
        if not _takes(layer):
            return super().linear(x, layer, norm)
        return _gemm(x if norm is None else norm(x), layer)

    def quantize_once(self, x: Tensor, layer: LinearLayer) -> Operand | None:
        return None if _takes(layer) else super().quantize_once(x, layer)

    def mlp(
        self, x: Tensor, gate_up: LinearLayer, down: LinearLayer, norm: NormLayer | None, tiles: Operand | None = None
    ) -> Tensor:
        if not _takes(gate_up, down):
            return super().mlp(x, gate_up, down, norm, tiles)
        h = self.linear(x, gate_up, norm)
        return _gemm(_SwiGlu.apply(h, None, None, down.precision.plain_kernels, gate_up.activation), down)

    def experts(
        self,
        x: Tensor | Handover,
        expert_ids: Tensor,
        routing_weights: Tensor,
        gate_up: LinearLayer,
        down: LinearLayer,
        assignments: int,
        tiles: Operand | None = None,
    ) -> Tensor:
        if not (self.takes_experts and _takes(gate_up, down)):
            return super().experts(x, expert_ids, routing_weights, gate_up, down, assignments, tiles)
        # GroupedLinear can be silently wrong unless each expert's rows are a multiple of 128.
        kernels = down.precision.plain_kernels
        groups = kernels.padded_groups(expert_ids, gate_up.experts, assignments)
        splits = groups.starts.diff().tolist()  # it needs these on the host
        rows = sum(splits)
        groups = groups._replace(
            slot_of_row=groups.slot_of_row[:rows], expert_of_tile=groups.expert_of_tile[: rows // TILE]
        )
        h = _gemm(_Permute.apply(x, groups, kernels, True), gate_up, splits)
        y = _gemm(_SwiGlu.apply(h, routing_weights, groups, kernels, gate_up.activation), down, splits)
        return _Permute.apply(y, groups, kernels, False)
