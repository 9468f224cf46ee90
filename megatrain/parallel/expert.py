"""Expert parallelism: each rank holds some of the routed experts, and tokens reach them by all-to-all.

*Dispatch* sends a token once to each rank on which it chose experts, with those experts' ids and routing weights.
*Combine* brings back one weighted sum from each such rank, and adds them up. In backward, gradients take the same two
paths in reverse. Under a quantised recipe, what goes out (tokens, then output gradients) is quantised as the experts'
GEMMs need it; what comes back is BF16.

Each transfer is started by one autograd node and awaited by the next, so other work can run in between:

    Node             Forward               Backward
    _StartDispatch   starts tokens         waits for their gradients
      [the shared expert]
    _AwaitDispatch   waits for tokens      starts their gradients
      [the local experts]
    _StartCombine    starts sums           waits for their gradients
    _AwaitCombine    waits for sums        starts their gradients

The nodes of a pair are joined by a *ticket*, an empty tensor that only makes autograd keep their order.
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
from megatrain.precision.transfer import Handover, pack_rows, unpack_rows
from megatrain.recipes import Format


def insert_dispatcher(model: Model, ep: Axis) -> None:
    """Has each MoE layer send its tokens to the ranks that hold their experts."""
    for moe in model.block_layers():
        if isinstance(moe, MoE):
            moe.dispatcher = partial(AllToAllExchange, ep, model.precision, moe.experts.down_proj.experts)


class AllToAllExchange:
    """One MoE layer's pass through the experts of all ranks. Making it starts the dispatch of x [T, d].

    `expert_ids` and `routing_weights` are [T, K], and the ids count over all ranks' experts.
    """

    def __init__(
        self,
        ep: Axis,
        precision: Precision,
        experts_per_rank: int,
        x: Tensor,
        expert_ids: Tensor,
        routing_weights: Tensor,
    ) -> None:
        self._route = _Route(ep, precision, experts_per_rank, expert_ids, x.shape[1])
        self._ticket = _StartDispatch.apply(self._route, x, routing_weights)

    def run_experts(self, experts: Experts) -> None:
        """Waits for the tokens, runs this rank's experts on them, and starts the sums on their way back."""
        route = self._route
        x, expert_ids, routing_weights = _AwaitDispatch.apply(route, self._ticket)
        y = experts(route.handover or x, expert_ids, routing_weights, route.assignments)
        self._ticket = _StartCombine.apply(route, y)

    def combine(self) -> Tensor:
        """Waits for the sums, and gives [T, d]: each token's weighted sum over all its experts."""
        return _AwaitCombine.apply(self._route, self._ticket)


def exchange_counts(counts: Tensor, ep: Axis) -> list[list[int]]:
    """Swaps `counts` [ranks, n], whose row r is bound for rank r. It is a host sync.

    Gives 2n lists with an entry for each rank: the n columns that went out, then the n that came in.
    """
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts, group=ep.group)
    return torch.cat([counts, incoming], 1).T.tolist()


class _Route:
    """The paths of one layer's tokens, which all four of its transfers take. One transfer is under way at a time.

    A *row* is one token's visit to one rank. Rows are in order of rank, then of token.
    """

    def __init__(self, ep: Axis, precision: Precision, experts_per_rank: int, expert_ids: Tensor, width: int) -> None:
        self.ep, self.precision, self.width = ep, precision, width
        reads_quantized_rows = precision.kernels.quantized and not precision.layers.takes_experts
        self.handover = Handover() if reads_quantized_rows else None

        owner = expert_ids // experts_per_rank  # [T, K]
        choices = expert_ids.new_zeros(len(expert_ids), ep.size).scatter_add_(1, owner, torch.ones_like(expert_ids))
        visits = choices > 0  # [T, ranks]
        outgoing = torch.stack([visits.sum(0), choices.sum(0)], 1)
        self.rows_sent, _, self.rows_received, choices_received = exchange_counts(outgoing, ep)
        self.assignments = sum(choices_received)

        rank_of_row, self.token_of_row = torch.nonzero_static(visits.T, size=sum(self.rows_sent)).unbind(1)
        # Each row's choices as its destination numbers them, with -1 for an expert on another rank.
        local_ids = (expert_ids % experts_per_rank)[self.token_of_row]
        self.expert_ids = local_ids.where(owner[self.token_of_row] == rank_of_row[:, None], -1)
        self.rows_by_token = self.token_of_row.argsort(stable=True)
        self.first_row_of_token = visits.sum(1).cumsum(0) - visits.sum(1)
        self._wait: Callable[[], list[Tensor]] | None = None

    def start(self, parts: list[Tensor], outward: bool) -> None:
        """Starts an all-to-all, to the experts' ranks if `outward`. Parts of any dtypes go as one message of bytes."""
        sent, received = (self.rows_sent, self.rows_received) if outward else (self.rows_received, self.rows_sent)
        dtypes = [part.dtype for part in parts]
        raw = [part.contiguous().view(torch.uint8) for part in parts]
        widths = [part.shape[1] for part in raw]
        message = torch.cat(raw, 1) if len(raw) > 1 else raw[0]
        inbox = message.new_empty(sum(received), sum(widths))
        work = dist.all_to_all_single(inbox, message, received, sent, self.ep.group, async_op=True)

        def wait() -> list[Tensor]:
            work.wait()
            fields = inbox.split(widths, 1)
            if len(fields) > 1:  # a fresh copy is aligned for any type
                fields = tuple(field.clone(memory_format=torch.contiguous_format) for field in fields)
            return [field.view(dtype) for field, dtype in zip(fields, dtypes, strict=True)]

        self._wait = wait

    def finish(self) -> list[Tensor]:
        """Waits for the transfer that was started last, and gives the parts that arrived."""
        wait, self._wait = self._wait, None
        assert wait is not None
        return wait()

    def pack(self, x: Tensor, format: Format) -> Tensor:
        """The rows to send out for x [T, d]. Each token is quantised once, however many ranks it visits."""
        if format.quantized:
            x = pack_rows(self.precision.kernels, x, format)
        return x[self.token_of_row]

    def to_experts(self, rows: Tensor, format: Format) -> Tensor:
        """What autograd carries to the experts for rows that `pack` made. It is empty if the handover has them."""
        if not format.quantized:
            return rows
        quantized = unpack_rows(rows, self.width, format)
        if self.handover is None:
            return self.precision.kernels.dequantize(quantized)
        self.handover.put(quantized)
        return rows.new_empty(0, dtype=self.precision.dtype)

    def from_experts(self, carried: Tensor) -> Tensor:
        """The rows that the experts made, given what autograd carried from them."""
        return carried if self.handover is None else self.handover.take()

    def sum_by_token(self, rows: Tensor) -> Tensor:
        """Adds up each token's rows, in a fixed order: a scatter's atomic additions would differ from run to run."""
        return nn.functional.embedding_bag(self.rows_by_token, rows, self.first_row_of_token, mode="sum")


class _StartDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, x: Tensor, routing_weights: Tensor) -> Tensor:
        ctx.route = route
        rows = route.pack(x, route.precision.recipe.activations)
        route.start([rows, routing_weights[route.token_of_row], route.expert_ids.short()], outward=True)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor, Tensor]:
        x_grad, routing_grad = ctx.route.finish()
        return None, ctx.route.sum_by_token(x_grad), ctx.route.sum_by_token(routing_grad)


class _AwaitDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, ticket: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.route = route
        rows, routing_weights, expert_ids = route.finish()
        return route.to_experts(rows, route.precision.recipe.activations), expert_ids.long(), routing_weights

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, _: Any, routing_grad: Tensor) -> tuple[None, Tensor]:
        ctx.route.start([ctx.route.from_experts(x_grad), routing_grad], outward=False)
        return None, x_grad.new_empty(0)


class _StartCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, y: Tensor) -> Tensor:
        ctx.route = route
        route.start([route.from_experts(y)], outward=False)
        return y.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor]:
        route = ctx.route
        return None, route.to_experts(route.finish()[0], route.precision.recipe.gradients)


class _AwaitCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, ticket: Tensor) -> Tensor:
        ctx.route = route
        return route.sum_by_token(route.finish()[0])

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[None, Tensor]:
        route = ctx.route
        route.start([route.pack(y_grad, route.precision.recipe.gradients)], outward=True)
        return None, y_grad.new_empty(0)
