"""The transformer block, and the multi-token-prediction (MTP) module, which is a block with a projection before it.

A block runs in four phases: attention, dispatch, experts and combine. Each takes a `BlockState` and returns the next,
so a schedule can run them apart, and do other work while the tokens travel between expert-parallel ranks. A dense MLP
runs whole in the dispatch phase, and leaves the last two nothing to wait for.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.experts import ExpertExchange
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.residual import add_and_norm, add_updates, run_branch
from megatrain.model.router import Routing
from megatrain.precision.layers import Normed
from megatrain.spec.block import BlockSpec
from megatrain.spec.layer import LayerSpec


class BlockState(NamedTuple):
    """A micro-batch on its way through a block, or at its end."""

    hidden: Tensor
    """The residual stream, [T, d]."""
    losses: tuple[tuple[str, Tensor], ...] = ()
    """The layers' auxiliary losses, each with its name."""
    routing: Routing | None = None
    pending_update: Tensor | None = None
    """Between dispatch and combine: the part of the MLP's output that is ready."""
    exchange: ExpertExchange | None = None
    """Between dispatch and combine: the tokens that are with the routed experts."""
    partial_sums: Tensor | None = None
    """At the end: a few numbers that add up to the sum of `hidden`, if the kernel that wrote it gave them."""
    normed: Normed | None = None
    """Between attention and dispatch: the MLP's norm of `hidden`, if the kernel that wrote `hidden` gave it."""


class Block(nn.Module):
    def __init__(self, spec: BlockSpec, build: Builder) -> None:
        super().__init__()
        self.spec = spec
        # A plain list, since each is also a child under its spec's path, which is in its tensors' names.
        self.before_attention = [self._add_layer(layer, build) for layer in spec.before_attention]
        self.input_layernorm = build.norm("input_layernorm")
        self.self_attn: Any = self._add_layer(spec.attention, build)
        self.post_attention_layernorm = build.norm("post_attention_layernorm")
        self.mlp: Any = self._add_layer(spec.mlp, build)

    def _add_layer(self, spec: LayerSpec, build: Builder) -> Layer:
        layer = resolve_name(spec.module)(spec, build.under(spec.path))
        self.add_module(spec.path, layer)
        return layer

    @property
    def layers(self) -> list[Layer]:
        """In the order in which they run."""
        return [*self.before_attention, self.self_attn, self.mlp]

    def forward(self, x: Tensor, context: Context, future: Tensor | None = None) -> BlockState:
        """Runs the block on the residual stream x [T, d]. Only an MTP module reads `future`."""
        if context.recompute == "blocks":
            return checkpoint(self.compute, x, context, future, use_reentrant=False, preserve_rng_state=False)
        return self.compute(x, context, future)

    def compute(self, x: Tensor, context: Context, future: Tensor | None) -> BlockState:
        """All four phases. This is what `train.recompute=blocks` repeats, and what `train.compile` compiles."""
        state = self.attention(x, context, future)
        state = self.dispatch(state, context)
        state = self.experts(state)
        return self.combine(state)

    def attention(self, x: Tensor, context: Context, future: Tensor | None) -> BlockState:
        """Everything before the MLP."""
        state = BlockState(x)
        for layer in self.before_attention:
            state = _add_output(state, layer, layer(state.hidden, context))
        hidden, out = run_branch(self.self_attn, state.hidden, self.input_layernorm, context)
        if not self.mlp.shares_norm:
            return _add_output(BlockState(hidden, state.losses), self.self_attn, out)
        assert out.update is not None
        hidden, normed = add_and_norm(hidden, out.update, self.post_attention_layernorm)
        return BlockState(hidden, _losses_with(state, self.self_attn, out), normed=normed)

    def dispatch(self, state: BlockState, context: Context) -> BlockState:
        """Starts the tokens on their way to the routed experts, and runs the part of the MLP that stays here."""
        hidden, out = run_branch(self.mlp, state.hidden, self.post_attention_layernorm, context, state.normed)
        return BlockState(hidden, _losses_with(state, self.mlp, out), out.routing, out.update, out.exchange)

    def experts(self, state: BlockState) -> BlockState:
        """Runs this rank's routed experts, and starts their results on the way back."""
        if state.exchange is not None:
            state.exchange.run_experts(self.mlp.experts)
        return state

    def combine(self, state: BlockState) -> BlockState:
        """Waits for the routed experts' results, and adds the whole MLP's output to the residual stream."""
        hidden, sums = add_updates(self.mlp.precision.plain_kernels, state.hidden, self.mlp_output(state))
        return BlockState(hidden, state.losses, state.routing, partial_sums=sums)

    def mlp_output(self, state: BlockState) -> list[Tensor]:
        """The parts of the MLP's output: what ran here, and what the routed experts send back."""
        parts = [] if state.pending_update is None else [state.pending_update]
        return parts if state.exchange is None else [*parts, state.exchange.combine()]


def _add_output(state: BlockState, layer: Layer, out: LayerOutput) -> BlockState:
    assert out.update is not None
    return BlockState(state.hidden + out.update, _losses_with(state, layer, out))


def _losses_with(state: BlockState, layer: Layer, out: LayerOutput) -> tuple[tuple[str, Tensor], ...]:
    if out.loss is None:
        return state.losses
    if layer.spec.auxiliary_loss is None:
        raise TypeError(f"{type(layer).__name__} returns a loss, so its spec must name it in `auxiliary_loss`")
    return *state.losses, (layer.spec.auxiliary_loss, out.loss)


class MtpModule(Block):
    """MTP depth k, whose output at position i goes through the shared head to predict token i + k + 1.

    In DeepSeek's chain it reads the output of depth k − 1 at position i, and as `future` the embedding of token i + k.
    As a parallel head it reads the trunk's output at position i instead, and no later token.
    """

    def __init__(self, spec: BlockSpec, build: Builder) -> None:
        super().__init__(spec, build)
        if spec.is_chained:
            self.enorm, self.hnorm = build.norm("enorm"), build.norm("hnorm")
            self.eh_proj = build.linear("eh_proj")
        self.norm = build.norm("norm")

    def attention(self, x: Tensor, context: Context, future: Tensor | None) -> BlockState:
        if self.spec.is_chained:
            x = self.eh_proj(torch.cat([self.enorm(future), self.hnorm(x)], -1))
        return super().attention(x, context, future)

    def combine(self, state: BlockState) -> BlockState:
        state = super().combine(state)
        return BlockState(self.norm(state.hidden), state.losses, state.routing)
