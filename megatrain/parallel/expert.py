"""Expert parallelism by all-to-all.

A token crosses to a rank once, with the ids and weights of the experts that it chose there, and comes back as their
weighted sum. Under `fp8`, tokens and output gradients go out in FP8; sums come back in BF16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.model import Model
from megatrain.model.experts import Experts
from megatrain.model.layers.moe import MoE
from megatrain.parallel.mesh import Axis
from megatrain.precision import Precision
from megatrain.precision.fused import Wire


def insert_dispatcher(model: Model, ep: Axis) -> None:
    """Has each MoE layer send its tokens to the ranks that hold their experts."""
    for moe in model.block_layers():
        if isinstance(moe, MoE):
            moe.dispatcher = partial(_AllToAllExchange, ep, model.precision, moe.experts.down_proj.experts)


def exchange_counts(counts: Tensor, ep: Axis) -> list[list[int]]:
    """From [ranks, n] counts bound for each rank to n lists of those, then n of what comes in. It is a host sync."""
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts, group=ep.group)
    return torch.cat([counts, incoming], 1).T.tolist()


class _Route:
    """The paths of one layer's tokens. Forward and backward both use them, out and back."""

    def __init__(self, ids: Tensor, experts_per_rank: int, ep: Axis, precision: Precision) -> None:
        self.ep, self.precision = ep, precision
        self.wire = Wire() if precision.fp8 and not precision.layers.takes_experts else None
        owner = ids // experts_per_rank  # [T, K]
        choices = ids.new_zeros(len(ids), ep.size).scatter_add_(1, owner, torch.ones_like(ids))
        goes = choices > 0  # [T, ranks]
        self.sent, _, self.received, incoming = exchange_counts(torch.stack([goes.sum(0), choices.sum(0)], 1), ep)
        self.assignments = sum(incoming)
        # A row is one token's visit to one rank. Rows are in order of rank, then of token.
        rank, self.token = torch.nonzero_static(goes.T, size=sum(self.sent)).unbind(1)
        self.ids = (ids % experts_per_rank)[self.token].where(owner[self.token] == rank[:, None], -1)
        self.rows_by_token = self.token.argsort(stable=True)
        self.first_row = goes.sum(1).cumsum(0) - goes.sum(1)
        self.arrive: Callable[[], list[Tensor]] | None = None

    def start(self, parts: list[Tensor], outward: bool) -> None:
        """Sends rows of several types as one message of bytes."""
        sent, received = (self.sent, self.received) if outward else (self.received, self.sent)
        dtypes, raw = [part.dtype for part in parts], [part.contiguous().view(torch.uint8) for part in parts]
        widths, message = [part.shape[1] for part in raw], torch.cat(raw, 1) if len(raw) > 1 else raw[0]
        inbox = message.new_empty(sum(received), sum(widths))
        work = dist.all_to_all_single(inbox, message, received, sent, self.ep.group, async_op=True)

        def arrive() -> list[Tensor]:
            work.wait()
            fields = inbox.split(widths, 1)
            if len(fields) > 1:  # a fresh copy is aligned for any type
                fields = tuple(field.clone(memory_format=torch.contiguous_format) for field in fields)
            return [field.view(dtype) for field, dtype in zip(fields, dtypes, strict=True)]

        self.arrive = arrive

    def finish(self) -> list[Tensor]:
        arrive, self.arrive = self.arrive, None
        assert arrive is not None
        return arrive()

    def pack(self, x: Tensor) -> Tensor:
        self.width = x.shape[1]
        return (self.precision.to_wire(x) if self.precision.fp8 else x)[self.token]

    def unpack(self, rows: Tensor) -> Tensor:
        return self.precision.from_wire(rows, self.width, self.wire) if self.precision.fp8 else rows

    def add_up(self, rows: Tensor) -> Tensor:
        """Each token's rows, in a fixed order: a scatter's atomic additions would differ from run to run."""
        return nn.functional.embedding_bag(self.rows_by_token, rows, self.first_row, mode="sum")


# The dispatch is two nodes joined by an empty ticket. What runs between them, the shared expert, overlaps the
# transfer in forward; autograd reverses the order, so it overlaps the returning gradient too.
class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, x: Tensor, weights: Tensor) -> Tensor:
        ctx.route = route
        route.start([route.pack(x), weights[route.token], route.ids.short()], outward=True)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor, Tensor]:
        dx, dweights = ctx.route.finish()
        return None, ctx.route.add_up(dx), ctx.route.add_up(dweights)


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, ticket: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.route = route
        x, weights, ids = route.finish()
        return route.unpack(x), ids.long(), weights

    @staticmethod
    def backward(ctx: Any, dx: Tensor, _: Any, dweights: Tensor) -> tuple[None, Tensor]:
        ctx.route.start([dx, dweights], outward=False)
        return None, dx.new_empty(0)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, y: Tensor) -> Tensor:
        ctx.route = route
        route.start([y], outward=False)
        return route.add_up(route.finish()[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        ctx.route.start([ctx.route.pack(grad)], outward=True)
        return None, ctx.route.unpack(ctx.route.finish()[0])


class _AllToAllExchange:
    def __init__(self, ep: Axis, precision: Precision, local: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.route = _Route(ids, local, ep, precision)
        self.tensor = _Depart.apply(self.route, x, weights)

    def run_experts(self, experts: Experts) -> None:
        self.tensor = experts(*_Arrive.apply(self.route, self.tensor), self.route.assignments, self.route.wire)

    def combine(self) -> Tensor:
        return _Combine.apply(self.route, self.tensor)
