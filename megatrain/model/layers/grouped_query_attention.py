"""Grouped-query attention (GQA), as in Llama, Qwen3, GLM-4.5 and MiniMax-M2.

One GEMM makes every head's query, and one key and one value for each group of heads. One fused operation then adds the
bias, normalises queries and keys if the model does, and rotates them. The keys and values are never repeated for the
heads of their group: the attention kernels take them as they are, and so does the KV cache.
"""

from functools import partial

import torch
from torch import Tensor

from megatrain.kernels.attention import attention, pad_heads
from megatrain.kernels.blocked_attention import for_every_head
from megatrain.kernels.matmul import compute_dtype
from megatrain.kernels.split_heads import HeadNorm, split_heads
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage, TokenCache, Window
from megatrain.model.layer import Layer, LayerOutput
from megatrain.model.recompute import attend_recomputing_inputs
from megatrain.precision import RMSNorm
from megatrain.spec.layers.grouped_query_attention import GroupedQueryAttentionSpec


class GroupedQueryAttention(Layer):
    """Under tensor parallelism it has fewer groups than the config, so their number is read from the tensors."""

    replayable = True

    def __init__(self, spec: GroupedQueryAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.head_dim, self.group_size = spec.head_dim, spec.heads // spec.kv_heads
        self.scale, self.qk_norm = spec.head_dim**-0.5, spec.keys.qk_norm
        self.qkv_bias = build.tensor("qkv_bias") if spec.keys.attention_bias else None
        self.qkv_proj = build.linear("qkv_proj")
        if self.qk_norm:
            self.q_norm, self.k_norm = build.norm("q_norm"), build.norm("k_norm")
        self.o_proj = build.linear("o_proj")

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        def project(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.for_kernel(*self.heads(x, norm, context), context)

        if context.window is not None:
            out = self.attend_cached(*self.heads(x, norm, context), context.window)
        elif context.recompute == "projections":
            out = attend_recomputing_inputs(partial(self.attend, context=context), project, x)
        else:
            out = self.attend(*project(x), context)
        return LayerOutput(self.o_proj(out))

    def heads(self, x: Tensor, norm: RMSNorm, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated queries [T, H, D], and the rotated keys and the values [T, G, D] of the G groups."""
        qkv = self.qkv_proj(x, norm).unflatten(1, (-1, self.head_dim))
        groups = qkv.shape[1] // (self.group_size + 2)
        heads, head_norm = groups * self.group_size, None
        if self.qk_norm:
            gains = (self.q_norm.weight, heads), (self.k_norm.weight, groups)
            gain = torch.cat([weight.view(-1, self.head_dim).expand(count, -1) for weight, count in gains])
            head_norm = HeadNorm(gain, self.q_norm.eps)
        bias = None if self.qkv_bias is None else self.qkv_bias.view(-1, self.head_dim)
        mean_over_ranks = self.mean_over_ranks if self.qk_norm == "all_heads" else None
        return split_heads(self.precision.kernels, qkv, heads, context.rotate, bias, head_norm, mean_over_ranks)

    def mean_over_ranks(self, x: Tensor) -> Tensor:
        """The mean of x [T, ·] over the tensor-parallel ranks, each of which has an equal share of the heads."""
        own = self.sequence_parallel.scatter(x)
        return self.sequence_parallel.gather(own * (own.shape[0] / x.shape[0]))

    def for_kernel(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The heads [B, ·, S, D] as the attention kernel reads them, with all context-parallel ranks' keys."""
        q, k, v = (x.unflatten(0, context.shape) for x in (q, k, v))
        k, v = context.context_parallel.gather(k), context.context_parallel.gather(v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return pad_heads(q, k, v, context.mask is not None, self.precision.attention)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Causal attention over whole sequences, with the heads side by side in the result: [T, H·D]."""
        if self.records_logits:
            assert context.whole is not None
            keys, places = for_every_head(k.detach(), q.shape[1]), (context.whole.documents, context.query_positions)
            self.record_logits(self.scale * self.precision.kernels.largest_logits(q.detach(), keys, *places))
        out = attention(q, k, v, self.scale, context.mask, self.precision.attention)[..., : self.head_dim]
        return out.transpose(1, 2).reshape(-1, q.shape[1] * self.head_dim)

    def new_state(self, storage: Storage) -> tuple[TokenCache, TokenCache]:
        """The keys and the values are cached apart, so that in FP8 they share no scale."""
        keys, values = (TokenCache(storage, int(self.spec.cache_width) // 2, storage.format) for _ in range(2))
        return keys, values

    def attend_cached(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> Tensor:
        """Attention over the KV cache, [T, H·D]. A group's heads count as more queries of one head."""
        (sequences, length), groups, size = window.positions.shape, k.shape[1], self.head_dim
        dtype = compute_dtype(q)
        k, v = (
            cache.update(new.flatten(1).to(dtype), window).view(sequences, -1, groups, size).transpose(1, 2)
            for cache, new in zip(window.states[self], (k, v), strict=True)
        )
        by_group = q.to(dtype).view(sequences, length, groups, self.group_size, size).transpose(1, 2).flatten(2, 3)
        out = window.attention(by_group, k, v, self.group_size, self.scale)
        return out.unflatten(2, (length, -1)).transpose(1, 2).reshape(sequences * length, -1)
