"""Multi-head latent attention (MLA), from DeepSeek-V2.

Each token is compressed to a key-value latent, and to one rotary key that all heads share. Training expands the latent
into every head's key and value, and runs ordinary causal attention. Generation keeps only the latent and the rotary key
in the KV cache, and never expands them: it absorbs the key's up-projection into the query, and the value's into the
output, which gives the same result.

Under context parallelism a rank gathers the latents of all tokens, and attends with its own queries. All heads' keys
and values would take as much memory as on one rank. So it expands a few heads at a time, and again in backward.
"""

from functools import partial

import torch
from torch import Tensor

from megatrain.kernels.attention import attention, least_head_size, pad_heads
from megatrain.kernels.matmul import compute_dtype
from megatrain.kernels.rotation import Rotation
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage, TokenCache, Window
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.recompute import attend_recomputing_inputs
from megatrain.model.rope import softmax_scale
from megatrain.precision import RMSNorm
from megatrain.precision.heads import assemble_heads
from megatrain.precision.linear_parts import gradient_sum, linear_part, summed_in
from megatrain.spec.layers.latent_attention import LATENT_NORM_EPS, LatentAttentionSpec, heads_at_once


class LatentCache:
    """One layer's KV cache: each token's normed latent and rotated key. Beside an FP8 latent, the key stays BF16."""

    def __init__(self, storage: Storage, rank: int, rope_dim: int, up_key: Tensor, up_value: Tensor) -> None:
        self.up_key, self.up_value = up_key, up_value  # [heads, nope_dim, rank] and [heads, rank, v_dim]
        self.keys = TokenCache(storage, rope_dim, "bf16") if storage.format == "fp8" else None
        self.latents = TokenCache(storage, rank if self.keys else rank + rope_dim, storage.format)
        self.beside: TokenCache | None = None
        """For what a subclass caches of each token."""

    def update(self, new: Tensor, window: Window) -> Tensor:
        """Stores this pass's rows [B·S, rank + rope_dim], and returns those that the window reads."""
        if self.keys is None:
            return self.latents.update(new, window)
        latent, key = new.tensor_split([self.latents.width], 1)
        return torch.cat([self.latents.update(latent, window), self.keys.update(key, window)], 1)


class LatentAttention(Layer):
    """Under tensor parallelism it has fewer heads than the config, so their number is read from the tensors."""

    replayable = True

    def __init__(self, spec: LatentAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        config = spec.model
        self.q_rank, self.kv_rank = config.q_lora_rank or 0, config.kv_lora_rank
        self.nope_dim, self.rope_dim, self.v_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.scale = softmax_scale(config)
        self.latent_proj = build.linear("latent_proj")
        self.q_a_layernorm = build.norm("q_a_layernorm", LATENT_NORM_EPS) if self.q_rank else None
        self.q_proj = build.linear("q_proj")
        self.kv_a_layernorm = build.norm("kv_a_layernorm", LATENT_NORM_EPS)
        self.kv_b_proj = build.linear("kv_b_proj")
        self.g_proj = build.linear("g_proj") if config.mla_use_output_gate else None
        self.o_proj = build.linear("o_proj")

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        q_latent, kv_latent, k_rope = self.latents(x, norm)
        q_input, q_norm = (q_latent, self.q_a_layernorm) if self.q_rank else (x, norm)

        def project(q_input: Tensor, kv_latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.expand_heads(self.q_proj(q_input, q_norm), kv_latent, k_rope, context)

        def project_queries(q_input: Tensor) -> tuple[Tensor]:
            return (self.rotate_queries(self.q_proj(q_input, q_norm), context),)

        if context.window is not None:
            out = self.attend_cached(self.q_proj(q_input, q_norm), kv_latent, k_rope, context.rotate, context.window)
        elif context.context_parallel.size > 1:
            attend = partial(self.attend_gathered, keys=self.shared_keys(kv_latent, k_rope, context), context=context)
            if context.recompute == "projections":
                out = attend_recomputing_inputs(attend, project_queries, q_input)
            else:
                out = attend(*project_queries(q_input))
        elif context.recompute == "projections":
            out = attend_recomputing_inputs(partial(self.attend, context=context), project, q_input, kv_latent, k_rope)
        else:
            out = self.attend(*project(q_input, kv_latent, k_rope), context)
        return LayerOutput(self.project_output(out, x, norm))

    def project_output(self, heads: Tensor, x: Tensor, norm: RMSNorm) -> Tensor:
        """From the heads' outputs [T, H·v_dim] to the update, through the gate on the layer's input if it has one."""
        return self.o_proj(heads if self.g_proj is None else heads * self.g_proj(x, norm).sigmoid())

    def latents(self, x: Tensor, norm: RMSNorm) -> tuple[Tensor, ...]:
        """From one GEMM: the query latent (empty without a query rank), the key-value latent, and the rotary key."""
        return self.latent_proj(x, norm).split_with_sizes([self.q_rank, self.kv_rank, self.rope_dim], -1)

    def expand_heads(
        self, q: Tensor, kv_latent: Tensor, k_rope: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries, keys and values [B, H, S, ·], just as the attention kernel reads them. It overwrites q."""
        q = q.view(len(q), -1, self.nope_dim + self.rope_dim)  # [T, H, ·]
        kv = self.kv_b_proj(kv_latent, self.kv_a_layernorm).view(len(q), -1, self.nope_dim + self.v_dim)
        masked, kernel = context.mask is not None, self.precision.attention
        v_width = max(self.v_dim, least_head_size(q, self.v_dim, masked, kernel))
        heads = assemble_heads(self.precision.kernels, q, kv, k_rope, context.rotate, v_width)
        q, k, v = (x.unflatten(0, context.shape).transpose(1, 2) for x in heads)
        return pad_heads(q, k, v, masked, kernel)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Causal attention over whole sequences, with the heads side by side in the result: [T, H·v_dim]."""
        if self.records_logits:
            self.record_logits(self._largest_logits(q, k, context))
        return self._attention(q, k, v, context)

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        out = attention(q, k, v, self.scale, context.mask, self.precision.attention)[..., : self.v_dim]
        return out.transpose(1, 2).reshape(-1, q.shape[1] * self.v_dim)

    def _largest_logits(self, q: Tensor, k: Tensor, context: Context) -> Tensor:
        assert context.whole is not None
        places = context.whole.documents, context.query_positions
        return self.scale * self.precision.kernels.largest_logits(q.detach(), k.detach(), *places)

    def rotate_queries(self, q: Tensor, context: Context) -> Tensor:
        """From the projection [T, H·qk_dim] to [B, H, S, qk_dim]."""
        q_nope, q_rope = q.view(len(q), -1, self.nope_dim + self.rope_dim).split([self.nope_dim, self.rope_dim], 2)
        return torch.cat([q_nope, *context.rotate(q_rope)], 2).unflatten(0, context.shape).transpose(1, 2)

    def shared_keys(self, kv_latent: Tensor, k_rope: Tensor, context: Context) -> Tensor:
        """[B, S, kv_rank + rope_dim]: the normed latent and the rotated key of every context-parallel rank's tokens."""
        own = torch.cat([self.kv_a_layernorm(kv_latent), *(x[:, 0] for x in context.rotate(k_rope[:, None]))], 1)
        return context.context_parallel.gather(own.unflatten(0, context.shape))

    def attend_gathered(self, q: Tensor, keys: Tensor, context: Context) -> Tensor:
        """`attend`, for the results of `rotate_queries` and `shared_keys`. Backward keeps no head's keys or values."""
        (sequences, heads, length, _), width = q.shape, self.nope_dim + self.v_dim
        ranks, recipe = context.context_parallel.size, self.precision.recipe
        group = heads_at_once(heads, width, sequences * length, ranks, recipe, not q.is_cpu)

        def expand(first: int, total: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            latent, k_rope = summed_in(total, values).split([self.kv_rank, self.rope_dim], 2)
            kv = linear_part(self.kv_b_proj, latent.flatten(0, 1), slice(first * width, (first + group) * width))
            k_nope, v = kv.view(sequences, -1, group, width).split([self.nope_dim, self.v_dim], 3)
            k = torch.cat([k_nope, k_rope[:, :, None].expand(-1, -1, group, -1)], 3)
            return k.transpose(1, 2), v.transpose(1, 2)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if self.records_logits:
                largest.append(self._largest_logits(q, k, context))
            return self._attention(q, k, v, context)

        largest: list[Tensor] = []
        inputs, groups = (gradient_sum(keys), keys.detach()), q.transpose(1, 2).split(group, 2)
        outputs = [
            attend_recomputing_inputs(partial(attend, queries.transpose(1, 2)), partial(expand, i * group), *inputs)
            for i, queries in enumerate(groups)
        ]
        if largest:
            self.record_logits(torch.cat(largest))
        return torch.cat(outputs, 1)

    def new_state(self, storage: Storage) -> LatentCache:
        up = self.kv_b_proj.dequantized().to(self.precision.dtype)
        up = up.to(compute_dtype(up)).view(-1, self.nope_dim + self.v_dim, self.kv_rank)
        up_key, up_value = up.split([self.nope_dim, self.v_dim], 1)
        return LatentCache(storage, self.kv_rank, self.rope_dim, up_key, up_value.mT)

    def attend_cached(self, q: Tensor, kv_latent: Tensor, k_rope: Tensor, rotate: Rotation, window: Window) -> Tensor:
        """Attention over the KV cache, [T, H·v_dim]. All heads read the same cached rows, as keys and as values."""
        cache: LatentCache = window.states[self]
        tokens, heads, width = q.shape[0], cache.up_key.shape[0], self.kv_rank + self.rope_dim
        q = q if q.dtype == cache.up_key.dtype else q.type_as(cache.up_key)
        q_nope, q_rope = q.view(tokens, heads, -1).split_with_sizes([self.nope_dim, self.rope_dim], 2)
        absorbed = torch.bmm(q_nope.transpose(0, 1), cache.up_key).transpose(0, 1)
        # The key rides along as one more head, so that rotating and joining are one operation each: [T, heads + 1, ·].
        unrotated = torch.cat([absorbed, self.kv_a_layernorm(kv_latent).unsqueeze(1)], 1)
        rotated = rotate(torch.cat([q_rope, k_rope.unsqueeze(1)], 1))
        q, key = torch.cat([unrotated, *rotated], 2).split_with_sizes([heads, 1], 1)
        # The heads of a sequence count as more queries of a single head.
        by_sequence = (1 if window.mask is None else window.mask.shape[0], 1, -1, width)
        rows = cache.update(key.squeeze(1), window).view(by_sequence)
        out = window.attention(q.reshape(by_sequence), rows, rows, heads, self.scale)
        latent_sums = out.reshape(tokens, heads, width).transpose(0, 1).narrow(2, 0, self.kv_rank)
        return torch.bmm(latent_sums, cache.up_value).transpose(0, 1).reshape(tokens, -1)
