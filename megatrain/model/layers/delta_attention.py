"""Kimi's delta attention (KDA): linear attention, whose cost grows only in proportion to the length.

Each head keeps a matrix S as its memory. For each token, S decays by e^g along each key channel, is corrected at the
rate β so that it maps the token's key to its value (the delta rule), and is then read with the query. Queries, keys and
values first pass a short causal convolution, and the output passes a norm and a sigmoid gate. For a time step z and a
head's rate e^A, Kimi-Linear has g = −e^A·softplus(z), and Kimi K3 the bounded g = lower bound·σ(e^A·z).

Under context parallelism, each chunk of a sequence is first run by itself. It turns the memory that reaches it into
M·S + Z, for two matrices M and Z. A scan over those finds the memory that reaches each chunk, and the chunk then adds
what its queries read of that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels import convolution, gates
from megatrain.kernels.cases import Case
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.delta_rule import (
    FORGET,
    chunked,
    delta_rule,
    delta_rule_from_any_state,
    recurrent,
    states_before,
)
from megatrain.kernels.matmul import matmul
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.context_parallel import ContextParallel
from megatrain.model.convolution import earlier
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
        self.head_dim, self.lower_bound, self.has_full_gate = spec.head_dim, spec.lower_bound, spec.has_full_gate
        self.qkv_proj = build.linear("qkv_proj")
        self.conv_weight = build.tensor("conv_weight")
        self.latent_proj = build.linear("latent_proj")
        self.f_b_proj = build.linear("f_b_proj")
        self.dt_bias = build.tensor("dt_bias")
        self.A_log = build.tensor("A_log")
        if self.has_full_gate:
            self.g_proj = build.linear("g_proj")
        else:
            self.g_b_proj = build.linear("g_b_proj")
        self.o_norm = build.norm("o_norm")
        self.o_proj = build.linear("o_proj")

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        own_heads, (sequences, length), size = self.sequence_parallel.own, context.shape, self.head_dim
        widths = [size, 0 if self.has_full_gate else size, self.A_log.shape[0]]
        decay_latent, gate_latent, beta = self.latent_proj(x, norm).split_with_sizes(widths, -1)
        log_decay = self.log_decay(self.f_b_proj(decay_latent).view(sequences, length, -1, size), context)
        beta = own_heads(beta.float().sigmoid(), dim=1).view(sequences, length, -1)  # [B, S, H]
        qkv = self.qkv_proj(x, norm).view(sequences, length, -1)
        if context.window is None:
            out = self.mix(qkv, log_decay, beta, context)
        else:
            out = self.mix_cached(qkv, log_decay, beta, context.window)
        gate = self.g_proj(x, norm) if self.has_full_gate else self.g_b_proj(gate_latent)
        return LayerOutput(self.o_proj(gates.gated_norm(self.precision.kernels, out, gate, self.o_norm)))

    def log_decay(self, time_step: Tensor, context: Context) -> Tensor:
        """g [B, S, H, D] in FP32, from the time step before its bias. At a document's start it wipes the memory."""
        own_heads, starts = self.sequence_parallel.own, None
        if context.whole is not None and (documents := context.whole.documents) is not None:
            starts = context.context_parallel.own(earlier(documents, 1, None) != documents)
        bias, rates = own_heads(self.dt_bias), own_heads(self.A_log).exp()
        return gates.log_decay(self.precision.kernels, time_step, bias, rates, self.lower_bound, starts, FORGET)

    def mix(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, context: Context) -> Tensor:
        """The delta rule over whole sequences, [B, S, H, D]."""
        ranks = context.context_parallel
        if ranks.size == 1:
            return delta_rule(*self.convolve(qkv, context.documents), log_decay, beta)
        rows = self.conv_weight.shape[1] - 1
        heads = self.convolve(ranks.by_chunk(qkv), context.chunk_documents(rows), ranks.rows_before(qkv, rows))
        inputs = *heads, ranks.by_chunk(log_decay), ranks.by_chunk(beta)
        return _delta_rule_across_ranks(inputs, ranks).view(log_decay.shape)

    def convolve(
        self, qkv: Tensor, documents: Tensor | None, past: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From the projection [B, S, 3·H·D] to scaled unit queries, unit keys, and values, each [B, S, H, D]."""
        filters = self.sequence_parallel.own(self.conv_weight.unflatten(0, (3, -1)), dim=1).flatten(0, 1)
        return convolution.convolved_heads(self.precision.kernels, qkv, filters, documents, self.head_dim, past)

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


def cases(kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]) -> Iterator[Case]:
    """For the self-check. `sizes` are the heads, their channels and the convolution's taps."""
    heads, head_dim, taps = sizes
    yield from convolution.cases(kernels, device, tokens, heads, head_dim, taps)
    yield from gates.cases(kernels, device, tokens, heads, head_dim)


def _delta_rule_across_ranks(inputs: tuple[Tensor, ...], ranks: ContextParallel) -> Tensor:
    """`delta_rule` for this rank's chunks of each sequence, which are laid out as sequences: [B·chunks, C, ...]."""
    outputs, maps = delta_rule_from_any_state(*inputs)
    incoming = ranks.scan(lambda all_maps: states_before(all_maps).to(outputs.dtype), maps)
    identity = torch.eye(incoming.shape[-1], dtype=incoming.dtype, device=incoming.device).expand_as(incoming)
    # o + R·S is one GEMM with [I, S]. It reads a chunk's heads where they lie, but would copy those of several chunks.
    chunks = zip(outputs.unbind(), torch.cat([identity, incoming], 2).unbind(), strict=True)
    return torch.stack([matmul(output.transpose(0, 1), memory).transpose(0, 1) for output, memory in chunks])
