"""Expert parallelism: each rank holds some of the routed experts, and tokens reach them by all-to-all.

*Dispatch* brings a token once to each rank on which it chose experts, with its experts' ids and routing weights.
*Combine* brings back the weighted sum from each such rank, and adds them up. In backward, gradients take the same two
paths in reverse. Under a quantised recipe, what goes out (tokens, then output gradients) is quantised once, as the
experts' GEMMs need it; what comes back is BF16, and is added in FP32. `routes.py` moves the rows.

Each transfer lies between two autograd nodes, so other work can run in between:

    Node             Forward                                     Backward
    _StartDispatch   the counts are on their way                 waits for their gradients
      [the shared expert]
    _AwaitDispatch   reads the counts, sends, waits for tokens   starts their gradients
      [the local experts]
    _StartCombine    starts sums                                 waits for their gradients
    _AwaitCombine    waits for sums                              starts their gradients

The host needs the counts to size the messages. The shared expert is queued first, so the GPU is busy while it waits.
The nodes of a pair are joined by a *ticket*, an empty tensor that only makes autograd keep their order.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.operands import QuantizedTensor
from megatrain.model import Model
from megatrain.model.experts import Experts
from megatrain.model.layers.moe import MoE
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.routes import ExpertGroup, TokenRoute
from megatrain.precision import Precision
from megatrain.precision.transfer import Handover, fields_of
from megatrain.recipes import Format


def insert_dispatcher(model: Model, mesh: Mesh) -> None:
    """Has each MoE layer send its tokens to the ranks that hold their experts."""
    for moe in model.block_layers():
        if isinstance(moe, MoE):
            group = ExpertGroup(mesh.ep, mesh.relays, moe.experts.down_proj.experts)
            moe.dispatcher = partial(AllToAllExchange, group, model.precision)


class AllToAllExchange:
    """One MoE layer's pass through the experts of all ranks. Making it starts the dispatch of x [T, d].

    `expert_ids` and `routing_weights` are [T, K], and the ids count over all ranks' experts. `rows` are x's row tiles,
    if the layer has made them already.
    """

    def __init__(
        self,
        group: ExpertGroup,
        precision: Precision,
        x: Tensor,
        expert_ids: Tensor,
        routing_weights: Tensor,
        rows: QuantizedTensor | None = None,
    ) -> None:
        self._shared = _Shared(TokenRoute(group, precision.kernels, expert_ids), precision)
        tokens = fields_of(precision.kernels, x, precision.recipe.activations, rows)
        self._shared.unsent = *tokens, routing_weights.detach(), expert_ids
        self._ticket = _StartDispatch.apply(self._shared.route, x, routing_weights)

    def run_experts(self, experts: Experts) -> None:
        """Waits for the tokens, runs this rank's experts on them, and starts the sums on their way back."""
        shared = self._shared
        x, expert_ids, routing_weights = _AwaitDispatch.apply(shared, self._ticket)
        y = experts(shared.handover or x, expert_ids, routing_weights, shared.route.assignments)
        self._ticket = _StartCombine.apply(shared, y)

    def combine(self) -> Tensor:
        """Waits for the sums, and gives [T, d]: each token's weighted sum over all its experts."""
        return _AwaitCombine.apply(self._shared.route, self._shared.precision, self._ticket)


class _Shared:
    """What the nodes of one exchange share: its route, and the way in which rows pass to the experts and back."""

    def __init__(self, route: TokenRoute, precision: Precision) -> None:
        self.route, self.precision = route, precision
        self.unsent: Sequence[Tensor] = ()
        """The fields of the tokens, until the counts are read."""
        reads_quantized_rows = precision.kernels.quantized and not precision.layers.takes_experts
        self.handover = Handover() if reads_quantized_rows else None

    def to_experts(self, fields: Sequence[Tensor], format: Format) -> Tensor:
        """What autograd carries to the experts for the fields of `fields_of`. It is empty if the handover has them."""
        if not format.quantized:
            return fields[0]
        codes, scales = fields
        rows = QuantizedTensor(codes, scales, format)
        if self.handover is None:
            return self.precision.kernels.dequantize(rows)
        self.handover.put(rows)
        return codes.new_empty(0, dtype=self.precision.dtype)

    def from_experts(self, carried: Tensor) -> Tensor:
        """The rows that the experts made, given what autograd carried from them."""
        return carried if self.handover is None else self.handover.take()


class _StartDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: TokenRoute, x: Tensor, routing_weights: Tensor) -> Tensor:
        ctx.route = route
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor, Tensor]:
        x_grad, routing_grad = ctx.route.finish()
        return None, x_grad, routing_grad


class _AwaitDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, ticket: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.shared, route, precision = shared, shared.route, shared.precision
        route.wait_for_sizes()
        route.start_outward(shared.unsent)
        shared.unsent = ()
        *tokens, routing_weights, expert_ids = route.finish()
        experts = route.group.experts_per_rank
        own = precision.kernels.own_choices(expert_ids, routing_weights, route.group.ep.rank * experts, experts)
        return shared.to_experts(tokens, precision.recipe.activations), *own

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, _: Any, routing_grad: Tensor) -> tuple[None, Tensor]:
        ctx.shared.route.start_back([ctx.shared.from_experts(x_grad), routing_grad])
        return None, x_grad.new_empty(0)


class _StartCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, y: Tensor) -> Tensor:
        ctx.shared = shared
        shared.route.start_back([shared.from_experts(y).detach()])
        return y.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor]:
        shared = ctx.shared
        return None, shared.to_experts(shared.route.finish(), shared.precision.recipe.gradients)


class _AwaitCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: TokenRoute, precision: Precision, ticket: Tensor) -> Tensor:
        ctx.route, ctx.precision = route, precision
        return route.finish()[0]

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[None, None, Tensor]:
        ctx.route.start_outward(fields_of(ctx.precision.kernels, y_grad, ctx.precision.recipe.gradients))
        return None, None, y_grad.new_empty(0)
