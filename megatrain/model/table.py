"""A table too large for dense gradients: a step touches only the rows that it read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.kernels.rows import add_rows

# The rows wanted of this holder; how their values reach the askers; how gradients come back.
Lookup = tuple[Tensor, Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def all_here(rows: Tensor) -> Lookup:
    return rows, torch.clone, torch.clone


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: "Table", rows: Tensor, dtype: torch.dtype, _: Tensor) -> Tensor:
        ctx.table = table
        ctx.rows, deliver, ctx.collect = table.exchange(rows)
        return deliver(table.weight.index_select(0, ctx.rows).to(dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if ctx.table.trainable:
            ctx.table.pending.append((ctx.rows, ctx.collect(grad)))
        return None, None, None, None


class Table(nn.Module):
    """The weight is a buffer, which keeps it from autograd and from the engines' gathering and reducing."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(rows, width))
        self.exchange: Callable[[Tensor], Lookup] = all_here
        self.trainable = False
        self.pending: list[tuple[Tensor, Tensor]] = []
        self.summed: tuple[Tensor, Tensor] | None = None

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return _Read.apply(self, rows, dtype, rows.new_empty(0, dtype=dtype).requires_grad_(self.trainable))

    def gradient(self) -> tuple[Tensor, Tensor] | None:
        """The rows read, sorted, and a gradient for each. Repeats stay, with zeros, so that no size needs a sync."""
        if self.pending:
            rows, grads = map(torch.cat, zip(*self.pending, *filter(None, [self.summed]), strict=True))
            ordered, total = rows.sort().values, torch.zeros_like(grads, dtype=torch.float32)
            add_rows(total, torch.searchsorted(ordered, rows), grads)
            self.pending, self.summed = [], (ordered, total)
        return self.summed

    def drop_gradient(self) -> None:
        self.pending, self.summed = [], None
