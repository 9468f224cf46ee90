"""Kimi's delta attention (KDA): linear attention, whose cost grows only in proportion to the length.

Each head keeps a matrix S as its memory. For each token, S decays by e^g along each key channel, is corrected at the
rate β so that it maps the token's key to its value (the delta rule), and is then read with the query. Queries, keys and
values first pass a short causal convolution, and the output passes a norm and a sigmoid gate.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatrain.kernels.delta_rule import FORGET, chunked, delta_rule, recurrent
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.convolution import earlier, short_convolution
from megatrain.model.kv_cache import RecentInputs, Storage, Window
from megatrain.model.layer import Layer, LayerOutput
from megatrain.precision import RMSNorm
from megatrain.spec.layers.delta_attention import DeltaAttentionSpec


class DeltaState(NamedTuple):
    """What generation remembers."""

    convolution_inputs: RecentInputs
    memories: Tensor
    """[slots, drafts + 1, H, D, D]: S after each recent token, since any may turn out to be the last one kept."""


class DeltaAttention(Layer):
    replayable = True

    def __init__(self, spec: DeltaAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.head_dim = spec.head_dim
        self.qkv_proj = build.linear("qkv_proj")
        self.conv_weight = build.tensor("conv_weight")
        self.latent_proj = build.linear("latent_proj")
        self.f_b_proj = build.linear("f_b_proj")
        self.dt_bias = build.tensor("dt_bias")
        self.A_log = build.tensor("A_log")
        self.g_b_proj = build.linear("g_b_proj")
        self.o_norm = build.norm("o_norm")
        self.o_proj = build.linear("o_proj")

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        own_heads, (sequences, length), size = self.sequence_parallel.own, context.shape, self.head_dim
        decay_latent, gate_latent, beta = self.latent_proj(x, norm).tensor_split([size, 2 * size], -1)
        time_step = (self.f_b_proj(decay_latent) + own_heads(self.dt_bias)).view(sequences, length, -1, size)
        log_decay = -own_heads(self.A_log).exp()[:, None] * nn.functional.softplus(time_step)  # [B, S, H, D]
        beta = own_heads(beta.float().sigmoid(), dim=1).view(sequences, length, -1)  # [B, S, H]
        qkv = self.qkv_proj(x, norm).view(sequences, length, -1)
        if context.window is None:
            out = self.mix(qkv, log_decay, beta, context.documents)
        else:
            out = self.mix_cached(qkv, log_decay, beta, context.window)
        gated = self.o_norm(out).view(sequences * length, -1) * self.g_b_proj(gate_latent).sigmoid()
        return LayerOutput(self.o_proj(gated))

    def mix(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None) -> Tensor:
        """The delta rule over whole sequences, [B, S, H, D]. At the start of a document the memory is wiped."""
        if documents is not None:
            starts = earlier(documents, 1, None) != documents
            log_decay = log_decay.masked_fill(starts[..., None, None], FORGET)
        return delta_rule(*self.convolve(qkv, documents), log_decay, beta)

    def convolve(self, qkv: Tensor, documents: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """From the projection [B, S, 3·H·D] to scaled unit queries, unit keys, and values, each [B, S, H, D]."""
        filters = self.sequence_parallel.own(self.conv_weight.unflatten(0, (3, -1)), dim=1).flatten(0, 1)
        q, k, v = short_convolution(qkv, filters, documents).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        q, k = (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        return q * self.head_dim**-0.5, k, v

    def new_state(self, storage: Storage) -> DeltaState:
        (channels, taps), size = self.conv_weight.shape, self.head_dim
        memories = storage.zeros(storage.slots, storage.drafts + 1, len(self.A_log), size, size, dtype=torch.float32)
        return DeltaState(RecentInputs(storage, taps - 1, channels, self.precision.dtype), memories)

    def mix_cached(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, window: Window) -> Tensor:
        """`mix` for the tokens of one pass of generation, going on from each sequence's stored memory."""
        recent, memories = window.states[self]
        kept, memories, first = memories.shape[1], memories.flatten(0, 1), window.positions[:, :1]
        q, k, v = (x[:, recent.lag :] for x in self.convolve(recent.extend(qkv, window), None))
        memory = memories[window.ring(first - 1, kept)[:, 0]].masked_fill_(first[..., None, None] == 0, 0)
        # With no decay and β = 0, padding leaves the memory as it is.
        inputs = q, k, v, log_decay * window.real[..., None, None], beta * window.real[..., None], memory
        places = window.ring(window.positions, kept)
        if qkv.shape[1] > kept:  # part of a prompt, which is never taken back
            out, memories[places[:, -1]] = chunked(*inputs)
        else:
            out, after_each_token = recurrent(*inputs)
            memories[places] = torch.stack(after_each_token, 1)
        return out.contiguous()
