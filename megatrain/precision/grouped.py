"""The forward and backward passes around attention whose heads are projected out in groups.

`rotate_heads` leaves each group of heads as a contiguous matrix. `grouped_linear` is a block-diagonal linear layer over
those: for each group it runs the three GEMMs of `fused.py`, in the recipe's formats, with its rows of the weight.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import QuantizedTensor
from megatrain.kernels.rotation import Rotation
from megatrain.precision.fused import SavedInput, _input_columns, _output, _quantize, _quantize_input
from megatrain.precision.interfaces import LinearLayer


def rotate_heads(
    kernels: TorchKernels, x: Tensor, rotation: Rotation, eps: float | None = None, groups: int = 1
) -> Tensor:
    """From x [T, H, D] to [groups, T, H / groups, D], as `kernels/definitions/head_rotation.py` says."""
    if torch.is_grad_enabled():
        return _RotateHeads.apply(x, rotation.cos, rotation.sin, eps, groups, kernels)
    return kernels.rotate_heads(x, rotation.cos, rotation.sin, eps, groups)[0]


class _RotateHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, groups: int, kernels: TorchKernels
    ) -> Tensor:
        out, rstd = kernels.rotate_heads(x, cos, sin, eps, groups)
        out = _output(out)
        ctx.save_for_backward(cos, sin, None if rstd is None else out, rstd)
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.rotate_heads_backward(grad, *ctx.saved_tensors), None, None, None, None, None


def grouped_linear(x: Tensor, layer: LinearLayer) -> Tensor:
    """From x [G, T, K] to [T, G·N]. The layer's `experts` are its G groups, and its weight is [G·N, K]."""
    if torch.is_grad_enabled():
        return _GroupedLinear.apply(x, layer.weight, layer)
    return _forward(x, layer, backward=False, keeps_input=False)[0]


def _forward(x: Tensor, layer: LinearLayer, backward: bool, keeps_input: bool) -> tuple[Tensor, list[SavedInput]]:
    weight = layer.precision.working_copy(layer, backward and layer.gathered is None).rows
    outputs, kept = [], []
    for group, part in enumerate(x.unbind()):
        rows, saved = _quantize_input(layer, part, None, 0.0, None, keeps_input)
        outputs.append(layer.kernels.gemm(rows, _weight_of(weight, group), None))
        kept.append(saved)
    return torch.cat(outputs, 1), kept


def _weight_of(weights: QuantizedTensor | None, group: int) -> QuantizedTensor:
    assert weights is not None
    one = slice(group, group + 1)
    scale = None if weights.scale is None else weights.scale[one]
    return QuantizedTensor(
        weights.data[one], scale, weights.format, weights.by_columns, weights.decoded, weights.matrices[one]
    )


class _GroupedLinear(torch.autograd.Function):
    """`weight` is an argument only so that autograd knows of it. The GEMMs read the layer's working copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: LinearLayer) -> Tensor:
        y, kept = _forward(x, layer, True, weight.requires_grad)
        ctx.save_for_backward(*(tensor for saved in kept for tensor in saved))
        ctx.layer, ctx.weight = layer, weight
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, saved, kernels = ctx.layer, ctx.saved_tensors, ctx.layer.kernels
        needs_dgrad, needs_wgrad = ctx.needs_input_grad[0], ctx.needs_input_grad[1]
        by_group = y_grad.unflatten(1, (layer.experts, -1)).transpose(0, 1).contiguous()
        grads = [_quantize(layer, part, True, needs_dgrad, needs_wgrad) for part in by_group.unbind()]
        x_grad = weight_grad = None
        if needs_dgrad:
            weight = layer.precision.working_copy(layer, backward=True).columns
            parts = [kernels.gemm(grad.rows, _weight_of(weight, i), None, True) for i, grad in enumerate(grads)]
            x_grad = torch.stack(parts)
        if needs_wgrad:
            inputs = [_input_columns(layer, saved[2 * i : 2 * i + 2], None, None) for i in range(layer.experts)]
            operands = [(grad.columns, columns) for grad, columns in zip(grads, inputs, strict=True)]

            def wgrad(out: Tensor, accumulate: bool) -> None:
                for i, (grad_columns, columns) in enumerate(operands):
                    kernels.weight_gradient(layer.by_expert(out)[i : i + 1], grad_columns, columns, None, accumulate)

            weight_grad = layer.precision.deliver_gradient(ctx.weight, wgrad)
        return x_grad, weight_grad, None
