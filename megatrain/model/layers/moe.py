"""DeepSeekMoE: the shared experts, plus the few routed experts that each token chooses. No token is dropped.

In a latent MoE the routed experts are narrower than the model: shared(x) + up(norm(Σ weight · expert(down(x)))). Both
projections run on a token's own rank, so only the narrow rows travel. The router still reads x.
"""

import torch
from torch import Tensor, nn

from megatrain.kernels.operands import Operand
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.experts import Dispatcher, ExpertExchange, Experts, LocalExchange
from megatrain.model.kv_cache import Storage
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.router import HashRouter, Router, own_segments
from megatrain.precision import Linear, RMSNorm, swiglu_mlp
from megatrain.precision.shared_norm import norm_for_readers
from megatrain.spec.activation import Activation
from megatrain.spec.layers.moe import MoESpec


class SharedExperts(nn.Module):
    """The experts that every token visits, as one dense MLP."""

    def __init__(self, build: Builder, activation: Activation) -> None:
        super().__init__()
        self.gate_up_proj = build.linear("gate_up_proj")
        self.gate_up_proj.activation = activation
        self.down_proj = build.linear("down_proj")

    def forward(self, x: Tensor, tiles: Operand | None = None) -> Tensor:
        return swiglu_mlp(x, self.gate_up_proj, self.down_proj, tiles=tiles)


class LatentExchange:
    """An exchange of narrow tokens, whose sums come back at the model's width."""

    def __init__(self, narrow: ExpertExchange, norm: RMSNorm | None, up: Linear) -> None:
        self.narrow, self.norm, self.up = narrow, norm, up

    def run_experts(self, experts: Experts) -> None:
        self.narrow.run_experts(experts)

    def combine(self) -> Tensor:
        return self.up(self.narrow.combine(), self.norm)


class MoE(Layer):
    shares_norm = True
    replayable = True

    def __init__(self, spec: MoESpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.depth = spec.model.depth_of(spec.block)
        self.is_hashed, self.is_latent, activation = spec.is_hashed, spec.is_latent, Activation.of(spec.model)
        self.gate = (HashRouter if spec.is_hashed else Router)(spec.model, build.under("gate"))
        self.experts = Experts(build.under("experts"), activation)
        has_shared = spec.model.n_shared_experts
        self.shared_experts = SharedExperts(build.under("shared_experts"), activation) if has_shared else None
        if spec.is_latent:
            self.routed_expert_down_proj = build.linear("routed_expert_down_proj")
            self.routed_expert_norm = build.norm("routed_expert_norm") if spec.keys.latent_moe_use_norm else None
            self.routed_expert_up_proj = build.linear("routed_expert_up_proj")
        self.dispatcher: Dispatcher = LocalExchange

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        """Routes the tokens, starts their dispatch, and meanwhile runs the shared experts. The block does the rest."""
        if self.shared_experts is None:
            for_experts, for_router = norm_for_readers(norm, x, 2)
            tiles = None
        else:
            for_experts, for_shared, for_router = norm_for_readers(norm, x, 3)
            tiles = self.precision.layers.quantize_once(for_shared, self.shared_experts.gate_up_proj)
        token_ids = [self.sequence_parallel.own(context.ids.flatten())] if self.is_hashed else []
        routing_weights, routing = self.gate(for_router, self._padding(context), *token_ids)
        exchange = self._dispatch(for_experts, routing.expert_ids, routing_weights, tiles)
        shared = None if self.shared_experts is None else self.shared_experts(for_shared, tiles)
        return LayerOutput(shared, routing=routing, exchange=exchange)

    def _dispatch(
        self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, tiles: Operand | None
    ) -> ExpertExchange:
        if not self.is_latent:
            return self.dispatcher(x, expert_ids, routing_weights, None if tiles is None else tiles.rows)
        narrow = self.dispatcher(self.routed_expert_down_proj(x), expert_ids, routing_weights, None)
        return LatentExchange(narrow, self.routed_expert_norm, self.routed_expert_up_proj)

    def _padding(self, context: Context) -> Tensor | None:
        """What the router needs to take the balancing's sums, which only training wants."""
        if context.padding is None or not torch.is_grad_enabled():
            return None
        return own_segments(context.padding[self.depth], self.sequence_parallel)

    def new_state(self, storage: Storage) -> None:
        return None
