"""The token embedding and the output head. One class is both, so that a model with tied weights needs one module."""

from typing import Any

import torch
from torch import Tensor, nn

from megatrain.precision import Linear, Precision


def _table(layer: Linear) -> Tensor:
    """Rounding the rows that are read gives what reading a rounded table does, so either table serves."""
    return layer.weight if layer.gathered is None else layer.dequantized()


class _Embed(torch.autograd.Function):
    """Its backward adds into the rows that were read, where torch's builds a new table for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, layer: Linear) -> Tensor:
        ctx.weight, ctx.ids, ctx.shape, ctx.in_place = weight, ids, weight.shape, layer.precision.accumulate_in_place
        ctx.kernels = layer.kernels
        return layer.kernels.look_up(_table(layer), ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        total = ctx.weight.grad if ctx.in_place else None
        if total is None:
            total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        ctx.kernels.add_rows(total, ctx.ids, grad)
        if ctx.in_place:
            ctx.weight.grad = total
        return None if ctx.in_place else total, None, None


class Vocabulary(Linear):
    """A matrix with a row for each token. `embed` looks rows up, and calling it gives logits.

    Under tensor parallelism a rank holds only the rows from `first_id` on, as many as `weight` has.
    """

    def __init__(self, size: int, width: int, precision: Precision) -> None:
        super().__init__(width, size, precision, protected=True)
        self.size = size
        self.first_id = 0

    def embed(self, ids: Tensor) -> Tensor:
        """The rows [T, d] of ids [T]. An id whose row another rank holds gives zeros, so the ranks' results add up."""
        held = len(self.weight)
        if held == self.size and not torch.is_grad_enabled():  # a Function's call costs more than one token's lookup
            return nn.functional.embedding(ids, _table(self)).to(self.precision.dtype)
        if held == self.size:
            return _Embed.apply(self.weight, ids, self)
        row = ids - self.first_id
        return _Embed.apply(self.weight, row.clamp(0, held - 1), self) * ((row >= 0) & (row < held))[:, None]
