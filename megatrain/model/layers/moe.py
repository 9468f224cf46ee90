"""DeepSeekMoE: the shared experts, plus the few routed experts that each token chooses. No token is dropped."""

import torch
from torch import Tensor, nn

from megatrain.kernels.operands import Operand
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.experts import Dispatcher, Experts, LocalExchange
from megatrain.model.kv_cache import Storage
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.router import Router, own_segments
from megatrain.precision import RMSNorm, swiglu_mlp
from megatrain.precision.shared_norm import norm_for_readers
from megatrain.spec.layers.moe import MoESpec


class SharedExperts(nn.Module):
    """The experts that every token visits, as one dense MLP."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        self.gate_up_proj = build.linear("gate_up_proj")
        self.down_proj = build.linear("down_proj")

    def forward(self, x: Tensor, tiles: Operand | None = None) -> Tensor:
        return swiglu_mlp(x, self.gate_up_proj, self.down_proj, tiles=tiles)


class MoE(Layer):
    shares_norm = True
    replayable = True

    def __init__(self, spec: MoESpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.depth = spec.model.depth_of(spec.block)
        self.gate = Router(spec.model, build.under("gate"))
        self.experts = Experts(build.under("experts"))
        self.shared_experts = SharedExperts(build.under("shared_experts")) if spec.model.n_shared_experts else None
        self.dispatcher: Dispatcher = LocalExchange

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        """Routes the tokens, starts their dispatch, and meanwhile runs the shared experts. The block does the rest."""
        if self.shared_experts is None:
            for_experts, for_router = norm_for_readers(norm, x, 2)
            tiles = None
        else:
            for_experts, for_shared, for_router = norm_for_readers(norm, x, 3)
            tiles = self.precision.layers.quantize_once(for_shared, self.shared_experts.gate_up_proj)
        routing_weights, routing = self.gate(for_router, self._padding(context))
        rows = None if tiles is None else tiles.rows
        exchange = self.dispatcher(for_experts, routing.expert_ids, routing_weights, rows)
        shared = None if self.shared_experts is None else self.shared_experts(for_shared, tiles)
        return LayerOutput(shared, routing=routing, exchange=exchange)

    def _padding(self, context: Context) -> Tensor | None:
        """What the router needs to take the balancing's sums, which only training wants."""
        if context.padding is None or not torch.is_grad_enabled():
            return None
        return own_segments(context.padding[self.depth], self.sequence_parallel)

    def new_state(self, storage: Storage) -> None:
        return None
