"""Kimi's delta attention (KDA): linear in the length, with a state of fixed size."""

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.kernels.delta_rule import FORGET, chunked, delta_rule, recurrent
from megatrain.model.cache import RecentInputs, Storage, Window
from megatrain.model.context import Context
from megatrain.model.convolution import earlier, short_convolution
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.precision import Linear, Precision, RMSNorm


class DeltaAttention(nn.Module):
    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        super().__init__()
        d, heads, size = config.hidden_size, config.linear_num_heads, config.linear_head_dim
        self.head_dim, self.split = size, SequenceParallel()
        self.qkv_proj = Linear(d, 3 * heads * size, precision)  # rows are [q; k; v]
        self.conv_weight = nn.Parameter(torch.empty(3 * heads * size, config.linear_conv_kernel_dim))
        self.latent_proj = Linear(d, 2 * size + heads, precision)  # [the decay's latent; the output gate's; β]
        self.f_b_proj = Linear(size, heads * size, precision)
        self.dt_bias = nn.Parameter(torch.empty(heads * size))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.g_b_proj = Linear(size, heads * size, precision)
        self.o_norm = RMSNorm(size, config.rms_norm_eps, precision)
        self.o_proj = Linear(heads * size, d, precision)

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> Tensor:
        own, shape = self.split.own, (*context.shape, -1, self.head_dim)  # [B, S, H, D]
        decay, gate, beta = self.latent_proj(x, norm).tensor_split([self.head_dim, 2 * self.head_dim], -1)
        z = (self.f_b_proj(decay) + own(self.dt_bias)).view(shape)
        g = -own(self.A_log).exp()[:, None] * nn.functional.softplus(z)
        beta = own(beta.float().sigmoid(), dim=1).view(shape[:3])
        out = self.mix(self.qkv_proj(x, norm).view(shape[:3]), g, beta, context)
        return self.o_proj(self.o_norm(out).view(len(gate), -1) * self.g_b_proj(gate).sigmoid())

    def mix(self, qkv: Tensor, g: Tensor, beta: Tensor, context: Context) -> Tensor:
        """The part that looks at earlier tokens."""
        if context.window is not None:
            return self.mix_cached(qkv, g, beta, context.window)
        if context.documents is not None:
            starts = earlier(context.documents, 1, None) != context.documents
            g = g.masked_fill(starts[..., None, None], FORGET)
        return delta_rule(*self.heads(qkv, context.documents), g, beta)

    def new_state(self, storage: Storage) -> tuple[RecentInputs, Tensor]:
        """The convolution's inputs, and the state [H, D, D] after each token that may turn out to be the last."""
        (channels, taps), size = self.conv_weight.shape, self.head_dim
        states = storage.zeros(storage.slots, storage.drafts + 1, len(self.A_log), size, size, dtype=torch.float32)
        return RecentInputs(storage, taps - 1, channels, self.o_proj.precision.dtype), states

    def mix_cached(self, qkv: Tensor, g: Tensor, beta: Tensor, window: Window) -> Tensor:
        history, pool = window.states[self]
        kept, pool, first = pool.shape[1], pool.flatten(0, 1), window.positions[:, :1]
        q, k, v = (x[:, history.lag :] for x in self.heads(history.extend(qkv, window), None))
        state = pool[window.ring(first - 1, kept)[:, 0]].masked_fill_(first[..., None, None] == 0, 0)
        inputs = q, k, v, g * window.real[..., None, None], beta * window.real[..., None], state  # padding does nothing
        places = window.ring(window.positions, kept)
        if qkv.shape[1] > kept:  # part of a prompt, which is never taken back
            out, pool[places[:, -1]] = chunked(*inputs)
        else:
            out, states = recurrent(*inputs)
            pool[places] = torch.stack(states, 1)
        return out.contiguous()

    def heads(self, qkv: Tensor, documents: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """From the projection [B, S, 3·H·D] to scaled unit queries, unit keys, and values, each [B, S, H, D]."""
        taps = self.split.own(self.conv_weight.unflatten(0, (3, -1)), dim=1).flatten(0, 1)
        q, k, v = short_convolution(qkv, taps, documents).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        q, k = (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        return q * self.head_dim**-0.5, k, v
