"""Runs a linear layer a few of its outputs at a time, for an input with so many rows that all would not fit.

Each part is the three GEMMs of `fused.py` on some rows of the weight's working copy, in the recipe's formats. The
parts' gradients for the input are added up in FP32, as one GEMM would add them.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.operands import QuantizedTensor, block_of
from megatrain.precision.fused import _quantize
from megatrain.precision.interfaces import LinearLayer


def gradient_sum(x: Tensor) -> Tensor:
    """An FP32 stand-in for x, which takes no memory. Autograd sums there the gradients of `summed_in`'s results."""
    return _GradientSum.apply(x)


def summed_in(total: Tensor, values: Tensor) -> Tensor:
    """x again, from `gradient_sum(x)` and `x.detach()`."""
    return _SummedIn.apply(total, values)


def linear_part(layer: LinearLayer, x: Tensor, outputs: slice) -> Tensor:
    """x @ weight[outputs].T, for x [T, K]. The slice must not cut through a block of the recipe's scales."""
    return _LinearPart.apply(x.contiguous(), layer.weight, layer, outputs)


class _GradientSum(torch.autograd.Function):
    """In both this and `_SummedIn`, autograd casts the gradient to the input's dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros((), dtype=torch.float32).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _SummedIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, values: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _rows_of(weight: QuantizedTensor | None, rows: slice) -> QuantizedTensor:
    """A dense copy of some rows of a working copy [1, N, K], with the same order in memory."""
    assert weight is not None
    scale = weight.scale
    if scale is not None:
        height, _ = block_of(weight.format, weight.by_columns)
        assert rows.start % height == 0
        scale = scale[:, rows.start // height : -(-rows.stop // height)].clone()
    return weight._replace(data=weight.data[:, rows].clone(), scale=scale, matrices=())


class _LinearPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: LinearLayer, outputs: slice) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.layer, ctx.outputs = weight, layer, outputs
        tiles = _quantize(layer, x, is_gradient=False, rows=True, columns=False).rows
        assert tiles is not None
        working_copy = layer.precision.working_copy(layer, backward=layer.gathered is None)
        return layer.kernels.gemm(tiles, _rows_of(working_copy.rows, outputs), None)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), layer, outputs = ctx.saved_tensors, ctx.layer, ctx.outputs
        kernels, (needs_dgrad, needs_wgrad) = layer.kernels, ctx.needs_input_grad[:2]
        grad = _quantize(layer, y_grad.contiguous(), is_gradient=True, rows=needs_dgrad, columns=needs_wgrad)
        x_grad = weight_grad = None
        if needs_dgrad:
            weight = _rows_of(layer.precision.working_copy(layer, backward=True).columns, outputs)
            x_grad = kernels.gemm(grad.rows, weight, None, transposed=True)
        if needs_wgrad:  # it is never put off, as that would keep the gradients of all parts
            part = x.new_empty(1, y_grad.shape[1], x.shape[1], dtype=torch.float32)
            columns = kernels.cast(x, kernels.recipe.activations, False, True).columns
            kernels.weight_gradient(part, grad.columns, columns, None, False)

            def add_part(out: Tensor, accumulate: bool) -> None:
                (out if accumulate else out.zero_())[outputs] += part[0]

            weight_grad = layer.precision.deliver_gradient(ctx.weight, add_part)
        return x_grad, weight_grad, None, None
