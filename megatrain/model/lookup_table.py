"""An embedding table too large for a dense gradient: a step reads a few of its rows, and updates only those.

The ranks of a stage share its rows and never gather it. Row numbers travel to the ranks that hold them, and values
travel back; `parallel/tables.py` supplies that exchange.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.kernels.rows import add_rows


class Lookup(NamedTuple):
    """One lookup, as the holder of some rows sees it."""

    rows: Tensor
    """The rows that are asked of it."""
    deliver: Callable[[Tensor], Tensor]
    """Sends their values to the askers, and returns the values that this rank asked for."""
    collect: Callable[[Tensor], Tensor]
    """The reverse, for gradients."""


def look_up_locally(rows: Tensor) -> Lookup:
    """The exchange of a rank that holds the whole table."""
    return Lookup(rows, torch.clone, torch.clone)


class _Read(torch.autograd.Function):
    """Its backward hands the gradient to the table. The last input is empty, and only makes autograd call it."""

    @staticmethod
    def forward(ctx: Any, table: "LookupTable", rows: Tensor, dtype: torch.dtype, _: Tensor) -> Tensor:
        ctx.table = table
        ctx.rows, deliver, ctx.collect = table.exchange(rows)
        return deliver(table.weight.index_select(0, ctx.rows).to(dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if ctx.table.trainable:
            ctx.table.pending.append((ctx.rows, ctx.collect(grad)))
        return None, None, None, None


class LookupTable(nn.Module):
    """The weight is a buffer, which keeps it from autograd and from the engines' gathering and reducing."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(rows, width))
        self.exchange: Callable[[Tensor], Lookup] = look_up_locally
        self.trainable = False
        self.pending: list[tuple[Tensor, Tensor]] = []  # rows and gradients, from each backward pass
        self.summed: tuple[Tensor, Tensor] | None = None

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The values [N, width] of rows [N]."""
        return _Read.apply(self, rows, dtype, rows.new_empty(0, dtype=dtype).requires_grad_(self.trainable))

    def gradient(self) -> tuple[Tensor, Tensor] | None:
        """The rows that were read since `drop_gradient`, sorted, and a gradient for each.

        A row that was read twice is listed twice, with its whole gradient first and then zeros. Dropping the repeats
        would make the size depend on the data, and the host wait for the device.
        """
        if self.pending:
            rows, grads = map(torch.cat, zip(*self.pending, *filter(None, [self.summed]), strict=True))
            ordered, total = rows.sort().values, torch.zeros_like(grads, dtype=torch.float32)
            add_rows(total, torch.searchsorted(ordered, rows), grads)
            self.pending, self.summed = [], (ordered, total)
        return self.summed

    def drop_gradient(self) -> None:
        self.pending, self.summed = [], None
