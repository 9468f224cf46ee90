"""Multi-head latent attention."""

from functools import partial

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.kernels.attention import attention, pad_heads
from megatrain.kernels.matmul import compute_dtype
from megatrain.model.cache import LatentCache, Storage, Window
from megatrain.model.context import Context
from megatrain.model.recompute import attend_recomputing_inputs
from megatrain.model.rope import softmax_scale
from megatrain.precision import Linear, Precision, RMSNorm

LATENT_NORM_EPS = 1e-6


class LatentAttention(nn.Module):
    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        super().__init__()
        d, heads = config.hidden_size, config.num_attention_heads
        self.q_rank, self.kv_rank = config.q_lora_rank or 0, config.kv_lora_rank
        self.nope_dim, self.rope_dim, self.v_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.scale = softmax_scale(config)
        # One product gives [query latent, if there is a query rank; key-value latent; the shared rotary key].
        self.latent_proj = Linear(d, self.q_rank + self.kv_rank + self.rope_dim, precision)
        self.q_a_layernorm = RMSNorm(self.q_rank, LATENT_NORM_EPS, precision) if self.q_rank else None
        self.q_proj = Linear(self.q_rank or d, heads * config.qk_head_dim, precision)
        self.kv_a_layernorm = RMSNorm(self.kv_rank, LATENT_NORM_EPS, precision)
        self.kv_b_proj = Linear(self.kv_rank, heads * (self.nope_dim + self.v_dim), precision)
        self.o_proj = Linear(heads * self.v_dim, d, precision)

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> Tensor:
        sizes = [self.q_rank, self.kv_rank, self.rope_dim]
        q_latent, latent, k_rope = self.latent_proj(x, norm).split_with_sizes(sizes, -1)
        q_input, q_norm = (q_latent, self.q_a_layernorm) if self.q_rank else (x, norm)
        if context.window is not None:
            return self.o_proj(self.attend_cached(self.q_proj(q_input, q_norm), latent, k_rope, context.window))

        def heads(q_input: Tensor, latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.heads(self.q_proj(q_input, q_norm), latent, k_rope, context)

        attend = partial(self.attend, context=context)
        if context.recompute == "projections":
            return self.o_proj(attend_recomputing_inputs(attend, heads, q_input, latent, k_rope))
        return self.o_proj(attend(*heads(q_input, latent, k_rope)))

    def heads(self, q: Tensor, latent: Tensor, k_rope: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [B, H, S, ·], just as the attention kernel reads them."""
        q = q.view(*context.shape, -1, self.nope_dim + self.rope_dim)  # [B, S, H, ·]
        kv = self.kv_b_proj(latent, self.kv_a_layernorm).view(*context.shape, -1, self.nope_dim + self.v_dim)
        q_nope, q_rope = q.split([self.nope_dim, self.rope_dim], -1)
        k_nope, v = kv.split([self.nope_dim, self.v_dim], -1)
        shared_key = torch.cat(context.rotate(k_rope.view(*context.shape, 1, -1)), -1)
        q = torch.cat([q_nope, *context.rotate(q_rope)], -1)
        k = torch.cat([k_nope, shared_key.expand(-1, -1, q.shape[2], -1)], -1)
        # As a view, v would keep the keys' half of kv alive until backward.
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.contiguous().transpose(1, 2)
        return pad_heads(q, k, v, context.mask is not None)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        out = attention(q, k, v, self.scale, context.mask)[..., : self.v_dim]
        return out.transpose(1, 2).reshape(-1, q.shape[1] * self.v_dim)

    def new_state(self, storage: Storage) -> LatentCache:
        up = self.kv_b_proj.dequantized().to(self.kv_b_proj.precision.dtype)
        up = up.to(compute_dtype(up)).view(-1, self.nope_dim + self.v_dim, self.kv_rank)
        up_key, up_value = up.split([self.nope_dim, self.v_dim], 1)
        return LatentCache(storage, self.kv_rank, self.rope_dim, up_key, up_value.mT)

    def attend_cached(self, q: Tensor, latent: Tensor, k_rope: Tensor, window: Window) -> Tensor:
        """With the up-projections absorbed into query and output, every head attends to the same cached rows."""
        state, tokens, width = window.states[self], q.shape[0], self.kv_rank + self.rope_dim
        heads, folded = state.up_key.shape[0], (len(window.slots), 1, -1, width)
        q = q.view(tokens, heads, -1).type_as(state.up_key)
        q_nope, q_rope = q.split_with_sizes([self.nope_dim, self.rope_dim], 2)
        absorbed = torch.bmm(q_nope.transpose(0, 1), state.up_key).transpose(0, 1)
        # The key rides along as one more head, so that each step is one operation: [B·S, heads + 1, ·].
        content = torch.cat([absorbed, self.kv_a_layernorm(latent).unsqueeze(1)], 1)
        turned = window.rotate(torch.cat([q_rope, k_rope.unsqueeze(1)], 1))
        q, key = torch.cat([content, turned], 2).split_with_sizes([heads, 1], 1)
        rows = state.update(key.squeeze(1), window).view(folded)
        out = nn.functional.scaled_dot_product_attention(q.reshape(folded), rows, rows, window.mask, scale=self.scale)
        out = torch.bmm(out.reshape(tokens, heads, width).transpose(0, 1).narrow(2, 0, self.kv_rank), state.up_value)
        return out.transpose(0, 1).reshape(tokens, -1)
