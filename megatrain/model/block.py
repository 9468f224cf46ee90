"""The transformer block, and the multi-token-prediction (MTP) module, which is a block with a projection before it.

A block runs in four phases: attention, dispatch, experts and combine. Each takes a `BlockState` and returns the next,
so a schedule can run them apart, and do other work while the tokens travel between expert-parallel ranks. A dense MLP
runs whole in the dispatch phase, and leaves the last two nothing to wait for.

With the plain residual, each layer reads the stream and adds to it, in the fused kernels of `residual.py`. Otherwise a
`Connection` stands around each layer, and the state may be wider than the model.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.model.builder import Builder
from megatrain.model.connection import Reading, add_connection
from megatrain.model.context import Context
from megatrain.model.experts import ExpertExchange
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.residual import add_and_norm, add_updates, run_branch
from megatrain.model.router import Routing
from megatrain.precision.layers import Normed
from megatrain.spec.block import BlockSpec
from megatrain.spec.connection import Site
from megatrain.spec.layer import LayerSpec


class BlockState(NamedTuple):
    """A micro-batch on its way through a block, or at its end."""

    hidden: Tensor
    """The residual stream [T, d], or several side by side."""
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
    kept: Tensor | None = None
    """The vectors of the residual state that layers only read, if a connection keeps any."""
    reading: Reading | None = None
    """Between dispatch and combine: what the MLP's connection made of the state."""
    head_input: Tensor | None = None
    """At the end of an MTP module: its normed output [T, d]."""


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
        self.connections = {site.name: add_connection(self, each, build) for site, each in spec.connections.items()}

    def _add_layer(self, spec: LayerSpec, build: Builder) -> Layer:
        layer = resolve_name(spec.module)(spec, build.under(spec.path))
        self.add_module(spec.path, layer)
        return layer

    @property
    def layers(self) -> list[Layer]:
        """In the order in which they run."""
        return [*self.before_attention, self.self_attn, self.mlp]

    def forward(
        self, x: Tensor, context: Context, future: Tensor | None = None, kept: Tensor | None = None
    ) -> BlockState:
        """Runs the block on the residual state: x, and any `kept` vectors. Only an MTP module reads `future`."""
        if context.recompute == "blocks":
            return checkpoint(self.compute, x, context, future, kept, use_reentrant=False, preserve_rng_state=False)
        return self.compute(x, context, future, kept)

    def compute(self, x: Tensor, context: Context, future: Tensor | None, kept: Tensor | None) -> BlockState:
        """All four phases. This is what `train.recompute=blocks` repeats, and what `train.compile` compiles."""
        state = self.attention(x, context, future, kept)
        state = self.dispatch(state, context)
        state = self.experts(state)
        return self.combine(state)

    def attention(self, x: Tensor, context: Context, future: Tensor | None, kept: Tensor | None) -> BlockState:
        """Everything before the MLP."""
        state = BlockState(x)
        if self.connections:
            connection = self.connections[Site.ATTENTION.name]
            reading = connection(x, kept)
            out = self.self_attn(reading.input, self.input_layernorm, context)
            hidden, _ = connection.write(reading, [out.update])
            return BlockState(hidden, _losses_with(state, self.self_attn, out), kept=reading.kept)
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
        hidden, norm, reading = state.hidden, self.post_attention_layernorm, None
        if self.connections:
            reading = self.connections[Site.MLP.name](hidden, state.kept)
            out = self.mlp(reading.input, norm, context)
        else:
            hidden, out = run_branch(self.mlp, hidden, norm, context, state.normed)
        losses = _losses_with(state, self.mlp, out)
        return BlockState(hidden, losses, out.routing, out.update, out.exchange, reading=reading)

    def experts(self, state: BlockState) -> BlockState:
        """Runs this rank's routed experts, and starts their results on the way back."""
        if state.exchange is not None:
            state.exchange.run_experts(self.mlp.experts)
        return state

    def combine(self, state: BlockState) -> BlockState:
        """Waits for the routed experts' results, and adds the whole MLP's output to the residual stream."""
        if state.reading is not None:
            hidden, sums = self.connections[Site.MLP.name].write(state.reading, self.mlp_output(state))
            return BlockState(hidden, state.losses, state.routing, partial_sums=sums, kept=state.reading.kept)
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

    Where the trunk has several streams, as in DeepSeek-V4, what it reads and hands on are those streams, before they
    are collapsed and normed for the head.
    """

    def __init__(self, spec: BlockSpec, build: Builder) -> None:
        super().__init__(spec, build)
        if spec.is_chained:
            self.enorm, self.hnorm = build.norm("enorm"), build.norm("hnorm")
            if self.connections:
                self.e_proj, self.h_proj = build.linear("e_proj"), build.linear("h_proj")
            else:
                self.eh_proj = build.linear("eh_proj")
        self.norm = build.norm("norm")

    def attention(self, x: Tensor, context: Context, future: Tensor | None, kept: Tensor | None) -> BlockState:
        if self.spec.is_chained and self.connections:
            streams = x.unflatten(1, (self.spec.state.streams, -1))
            x = (self.h_proj(streams, self.hnorm) + self.e_proj(future, self.enorm)[:, None]).flatten(1)
        elif self.spec.is_chained:
            x = self.eh_proj(torch.cat([self.enorm(future), self.hnorm(x)], -1))
        return super().attention(x, context, future, kept)

    def combine(self, state: BlockState) -> BlockState:
        state = super().combine(state)
        if self.connections:
            normed = self.norm(self.connections[Site.OUTPUT.name](state.hidden, state.kept).input)
            return BlockState(state.hidden, state.losses, state.routing, head_input=normed)
        normed = self.norm(state.hidden)
        return BlockState(normed, state.losses, state.routing, head_input=normed)
