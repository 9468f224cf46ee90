"""Forward and backward of a linear layer and of a SwiGLU MLP, dense or routed, written in the kernels' operations.

No weight is saved for backward: sharding may have freed it, so backward asks the layer again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import Groups, Operand, QuantizedTensor, sort_by_expert

if TYPE_CHECKING:
    from megatrain.precision.layers import Linear, RMSNorm

Saved = tuple[Tensor | None, Tensor | None]


class Wire:
    """FP8 rows from another rank, tokens in forward and then their gradients, that go to the experts as they came.

    Autograd carries only a stand-in of their shape, so no BF16 copy is written to be quantised again.
    """

    def __init__(self) -> None:
        self.rows: list[QuantizedTensor] = []


class FusedLayers:
    """The seam for a back end that runs whole layers: override any of these and set `Precision.layers`."""

    takes_experts = False
    """Set by a back end that runs the experts itself, and so reads no `Wire`."""

    def linear(self, x: Tensor, layer: Linear, norm: RMSNorm | None) -> Tensor:
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        if torch.is_grad_enabled():
            return _Linear.apply(x, gain, layer.weight, layer, eps)
        return _product(layer, _read_input(layer, x, gain, eps, None, False)[0], None, False)

    def mlp(self, x: Tensor, gate_up: Linear, down: Linear, norm: RMSNorm | None) -> Tensor:
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        if torch.is_grad_enabled():
            return _Mlp.apply(x, gain, None, gate_up.weight, down.weight, gate_up, down, eps, None, None)
        return _mlp(x, gain, None, gate_up, down, eps, None, False)[0]

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Linear, down: Linear, assignments: int
    ) -> Tensor:
        return fused_experts(x, ids, weights, gate_up, down, assignments, None)


def fused_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Linear, down: Linear, assignments: int, wire: Wire | None
) -> Tensor:
    backward = torch.is_grad_enabled()
    groups = sort_by_expert(ids, gate_up.experts, assignments, gate_up.kernels.alignment(backward))
    if backward:
        return _Mlp.apply(x, None, weights, gate_up.weight, down.weight, gate_up, down, 0.0, groups, wire)
    return _mlp(x, None, weights, gate_up, down, 0.0, groups, False, wire)[0]


def rms_norm(kernels: TorchKernels, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _Norm.apply(x, gain, eps, kernels) if torch.is_grad_enabled() else kernels.norm(x, gain, eps)[0].data


def _present(tiles: QuantizedTensor | None) -> QuantizedTensor:
    assert tiles is not None
    return tiles


def _cast(layer: Linear, x: Tensor, rows: bool, columns: bool, wire: Wire | None = None) -> Operand:
    if wire is not None:
        return Operand(wire.rows.pop(), None)
    watched = layer.precision.watches(layer)
    operand = layer.kernels.cast(QuantizedTensor(x), rows or watched, columns)
    if watched:
        layer.precision.count_underflow(layer, x, _present(operand.rows))
    return operand


def _read_input(
    layer: Linear,
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    groups: Groups | None,
    backward: bool,
    wire: Wire | None = None,
) -> tuple[QuantizedTensor, Saved]:
    """Row tiles for the first product, and the least from which `_input_columns` can give column tiles."""
    kernels = layer.kernels
    if gain is not None:  # the norm's own gradient needs x, so nothing else is kept
        rows, rstd = kernels.norm(x, gain, eps)
        if layer.precision.watches(layer):
            layer.precision.count_underflow(layer, layer.precision.plain_kernels.norm(x, gain, eps)[0].data, rows)
        return rows, (x, rstd)
    operand = _cast(layer, x, True, backward and groups is None, wire)
    rows, kept = _present(operand.rows), operand.columns
    if groups is not None:  # each token is quantised and kept once, however many experts it visits
        rows, kept = _present(kernels.cast(rows, groups=groups).rows), rows
    if not backward:
        return rows, (None, None)
    data, scale = kernels.keep(_present(kept))
    return rows, (data, scale)


def _input_columns(layer: Linear, saved: Any, gain: Tensor | None, groups: Groups | None) -> QuantizedTensor:
    if gain is not None:
        return layer.kernels.norm_columns(saved[0], gain, saved[1])
    if groups is not None:
        return _present(layer.kernels.cast(QuantizedTensor(*saved), False, True, groups).columns)
    return QuantizedTensor(*saved)


def _product(layer: Linear, x: QuantizedTensor, groups: Groups | None, backward: bool) -> Tensor:
    return layer.kernels.product(x, _present(layer.precision.working_copy(layer, backward).rows), groups)


def _input_gradient(layer: Linear, grad: Operand, groups: Groups | None) -> Tensor:
    weight = _present(layer.precision.working_copy(layer, backward=True).columns)
    return layer.kernels.product(_present(grad.rows), weight, groups, transposed=True)


def _weight_gradient(
    layer: Linear, weight: Tensor, grad: Operand, x: QuantizedTensor, groups: Groups | None
) -> Tensor | None:
    columns = _present(grad.columns)

    def product(out: Tensor, accumulate: bool) -> None:
        layer.kernels.weight_gradient(layer.by_expert(out), columns, x, groups, accumulate)

    return layer.precision.deliver_gradient(weight, product)


def _leave(layer: Linear, grad: Operand, saved: Any, gain: Tensor | None, groups: Groups | None) -> Saved:
    """Back through the first product and `_read_input`: the gradients of x and of the norm's gain."""
    x_grad = _input_gradient(layer, grad, groups)
    if gain is not None:
        return layer.kernels.norm_backward(x_grad, saved[0], gain, saved[1])
    return x_grad if groups is None else layer.kernels.combine(x_grad, groups), None


def _live(groups: Groups | None) -> Tensor | None:
    return None if groups is None else groups.slot_of_row >= 0


def _mlp(
    x: Tensor,
    gain: Tensor | None,
    weights: Tensor | None,
    gate_up: Linear,
    down: Linear,
    eps: float,
    groups: Groups | None,
    backward: bool,
    wire: Wire | None = None,
) -> tuple[Tensor, Saved, QuantizedTensor | None]:
    precision, kernels = down.precision, down.kernels
    rows, saved = _read_input(gate_up, x, gain, eps, groups, backward, wire)
    h = _product(gate_up, rows, groups, backward)
    rows, kept = kernels.swiglu(h, weights, groups, backward)
    if precision.watches(down):
        exact = precision.plain_kernels.swiglu(h, weights, groups, False)[0]
        precision.count_underflow(down, exact.data, rows, _live(groups))
    del h
    y = _product(down, rows, groups, backward)
    return y if groups is None else kernels.combine(y, groups), saved, kept


def _output(y: Tensor) -> Tensor:
    """Compiled by torch 2.11, a Function gets zero gradients if its output was last touched in place or by a no-op."""
    return y.clone() if torch.compiler.is_compiling() else y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, kernels: TorchKernels) -> Tensor:
        y, rstd = kernels.norm(x, gain, eps)
        ctx.save_for_backward(x, gain, rstd)
        ctx.kernels = kernels
        return _output(y.data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.norm_backward(grad, *ctx.saved_tensors), None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, weight: Tensor, layer: Linear, eps: float) -> Tensor:
        rows, saved = _read_input(layer, x, gain, eps, None, weight.requires_grad)
        ctx.save_for_backward(gain, *saved)
        ctx.layer, ctx.weight = layer, weight
        return _output(_product(layer, rows, None, True))

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, (gain, *saved) = ctx.layer, ctx.saved_tensors
        to_input, to_weight = ctx.needs_input_grad[0] or ctx.needs_input_grad[1], ctx.needs_input_grad[2]
        grad = _cast(layer, y_grad, to_input, to_weight)
        x_grad, gain_grad = _leave(layer, grad, saved, gain, None) if to_input else (None, None)
        weight_grad = None
        if to_weight:
            weight_grad = _weight_gradient(layer, ctx.weight, grad, _input_columns(layer, saved, gain, None), None)
        return x_grad, gain_grad, weight_grad, None, None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor | None,
        weights: Tensor | None,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        gate_up: Linear,
        down: Linear,
        eps: float,
        groups: Groups | None,
        wire: Wire | None,
    ) -> Tensor:
        y, saved, h = _mlp(x, gain, weights, gate_up, down, eps, groups, True, wire)
        ctx.wire = wire
        ctx.save_for_backward(gain, weights, *saved, *_present(h), *(groups or ()))
        ctx.gate_up, ctx.down, ctx.gate_up_weight, ctx.down_weight = gate_up, down, gate_up_weight, down_weight
        return _output(y)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, down, needs = ctx.gate_up, ctx.down, ctx.needs_input_grad
        precision, kernels = down.precision, down.kernels
        gain, weights, x, x_scale, h, h_scale, *layout = ctx.saved_tensors
        groups = Groups(*layout) if layout else None

        grad = _cast(down, y_grad, True, needs[4] and groups is None, ctx.wire)
        if groups is not None:
            grad = kernels.cast(_present(grad.rows), True, needs[4], groups)
        hidden_grad = _input_gradient(down, grad, groups)
        h_grad, hidden, weights_grad = kernels.swiglu_backward(
            hidden_grad, QuantizedTensor(h, h_scale), weights, groups
        )
        if precision.watches(gate_up):
            exact = precision.plain_kernels.swiglu_backward(hidden_grad, QuantizedTensor(h, h_scale), weights, groups)[
                0
            ]
            precision.count_underflow(gate_up, exact.rows.data, h_grad.rows, _live(groups))
        down_grad = _weight_gradient(down, ctx.down_weight, grad, hidden, groups) if needs[4] else None
        del grad, hidden_grad, hidden

        gate_up_grad = None
        if needs[3]:
            columns = _input_columns(gate_up, (x, x_scale), gain, groups)
            gate_up_grad = _weight_gradient(gate_up, ctx.gate_up_weight, h_grad, columns, groups)
            del columns
        x_grad, gain_grad = _leave(gate_up, h_grad, (x, x_scale), gain, groups) if any(needs[:2]) else (None, None)
        return x_grad, gain_grad, weights_grad, gate_up_grad, down_grad, None, None, None, None, None
