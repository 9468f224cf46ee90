"""DeepSeek-V3.2's sparse attention: latent attention over only the keys that the lightning indexer selects.

The indexer scores every earlier key cheaply, and each query attends to its `index_topk` best. As in generation, the
up-projections are absorbed into the queries and the output, so all heads read one copy of each selected latent.

Selecting has no gradient. So the indexer learns from a loss of its own, the KL divergence of its scores from the
attention's probabilities. Its inputs and that target are detached: the KL trains it alone, and the language-modelling
loss trains all the rest. During the indexer's warm-up, attention is still dense.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config import Config
from megatrain.kernels import matmul, sparse_attention
from megatrain.kernels.matmul import compute_dtype
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage, TokenCache, Window
from megatrain.model.layer import LayerOutput
from megatrain.model.layers.latent_attention import LatentAttention, LatentCache
from megatrain.precision import Linear, RMSNorm
from megatrain.spec.layers.sparse_attention import (
    IndexedAttentionSpec,
    IndexerKeys,
    SparseAttentionSpec,
    indexer_element,
    warms_up,
)


class Index(NamedTuple):
    """The indexer's output. Token t gives key s the score Σ_h head_weights[t, h] · ReLU(queries[t, h] · keys[s])."""

    queries: Tensor  # [T, H, D]
    keys: Tensor  # [T, D]
    head_weights: Tensor  # [T, H] in FP32, with the factor 1/√(H·D)


class LightningIndexer(nn.Module):
    """The sizes and number formats of any indexer. A subclass has the projections that make its `Index`."""

    def __init__(self, spec: IndexedAttentionSpec, build: Builder) -> None:
        super().__init__()
        self.heads, self.head_dim, self.precision = spec.index_heads, spec.index_head_dim, build.precision

    @property
    def element(self) -> str | None:
        """What its queries and keys are rounded to at this step, if anything."""
        return indexer_element(self.precision.config, self.precision.recipe)

    def cache_format(self, storage: Storage) -> str:
        """Of its keys in generation."""
        return "fp4" if self.element == "e2m1" else "fp32" if storage.format == "fp32" else "bf16"


class Indexer(LightningIndexer):
    """With one key for each token."""

    def __init__(self, spec: SparseAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.rope_dim, self.interleaved = (
            spec.model.qk_rope_head_dim,
            IndexerKeys.of(spec.model).indexer_rope_interleave,
        )
        self.wq_b = build.linear("wq_b")
        self.wk = build.linear("wk")
        self.k_norm = nn.LayerNorm(self.head_dim, eps=1e-6)
        self.weights_proj = build.linear("weights_proj")

    def forward(self, x: Tensor, q_latent: Tensor, context: Context) -> Index:
        """Both inputs are normed already."""
        q = self.wq_b(q_latent).unflatten(1, (self.heads, -1))
        key = self.k_norm(self.wk(x).float()).to(q.dtype).unsqueeze(1)
        both = torch.cat([q, key], 1)  # the key is treated as one more head
        rotate = replace(context.rotate, interleaved=self.interleaved)
        both = torch.cat([*rotate(both[..., : self.rope_dim]), both[..., self.rope_dim :]], -1)
        if self.element:
            both = sparse_attention.rotate_and_round(self.precision.kernels, both, self.element)
        return Index(both[:, :-1], both[:, -1], self.weights_proj(x).float() * (self.heads * self.head_dim) ** -0.5)


class SparseAttention(LatentAttention):
    replayable = True

    def __init__(self, spec: SparseAttentionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.indexer = Indexer(spec, build.under("indexer"))
        self.topk, self.all_heads = spec.topk, spec.model.num_attention_heads
        self.depth = spec.model.depth_of(spec.block)
        self.warms_up = False

    def prepare_training(self, config: Config) -> None:
        self.warms_up = warms_up(config)

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        q_latent, kv_latent, k_rope = self.latents(x, norm)
        assert self.q_a_layernorm is not None
        with torch.no_grad():
            detached = norm(x), self.q_a_layernorm(q_latent)
        index: Index = self.indexer(*detached, context)
        q = self.q_proj(q_latent, self.q_a_layernorm)
        if context.window is not None:
            window = self.select_cached(index, context.window)
            out = self.attend_cached(q, kv_latent, k_rope, context.rotate, window)
            return LayerOutput(self.project_output(out, x, norm))

        assert context.whole is not None
        kernels, ranks, whole = self.precision.kernels, context.context_parallel, context.whole
        positions = ranks.positions(context.shape[1], x.device), ranks.latest_positions(context.shape[1])
        visible = sparse_attention.causal_ranges(*positions, (len(whole), whole.ids.shape[1]), whole.documents)
        keys = self.shared_keys(kv_latent, k_rope, context)
        index = index._replace(keys=ranks.gather(index.keys.unflatten(0, context.shape)).flatten(0, 1))
        indexer_trains = torch.is_grad_enabled() and index.queries.requires_grad
        if self.warms_up:
            if ranks.size > 1:
                out = self.attend_gathered(self.rotate_queries(q, context), keys, context)
            else:
                out = self.attend(*self.expand_heads(q.clone(), kv_latent, k_rope, context), context)
            if not indexer_trains:
                return LayerOutput(self.project_output(out, x, norm))
            q, keys = self.absorb_keys(q, context), keys.flatten(0, 1)
            most_heads = max(self.all_heads, self.indexer.heads)
            targets = sparse_attention.dense_targets(q, keys, self.scale, visible, most_heads)
        else:
            q, keys = self.absorb_keys(q, context), keys.flatten(0, 1)
            selection = sparse_attention.select(kernels, *index, self.topk, visible, bool(self.indexer.element))
            sums, probabilities, logits = sparse_attention.attend(kernels, q, keys, selection, self.kv_rank, self.scale)
            if self.records_logits:
                self.record_logits(logits)
            out = _UpProjection.apply(sums, self.kv_b_proj.weight, self.kv_b_proj, self.nope_dim, True).flatten(1)
            targets = sparse_attention.selected_targets(selection, probabilities, max(index.queries.shape[1:]))
        loss = self.indexer_kl(index, targets, q.shape[1], context) if indexer_trains else None
        return LayerOutput(self.project_output(out, x, norm), loss)

    def absorb_keys(self, q: Tensor, context: Context) -> Tensor:
        """Queries [T, H, kv_rank + rope_dim] in the latent space, where all heads read `shared_keys`."""
        q_nope, q_rope = q.view(len(q), -1, self.nope_dim + self.rope_dim).split([self.nope_dim, self.rope_dim], -1)
        absorbed = _UpProjection.apply(q_nope, self.kv_b_proj.weight, self.kv_b_proj, self.nope_dim, False)
        return torch.cat([absorbed, *context.rotate(q_rope)], -1)

    def indexer_kl(
        self, index: Index, targets: Iterator[sparse_attention.Target], own_heads: int, context: Context
    ) -> Tensor:
        """The indexer's loss: its mean over each sequence's real positions, summed over the sequences.

        Every tensor-parallel rank has all tokens here. They add up their heads' probabilities, and so all compute the
        same loss, of which each counts only its share.
        """
        assert context.padding is not None and context.whole is not None
        over_all_heads = (
            (queries, keys, unseen, self.sequence_parallel.stack(probabilities).sum(0))
            for queries, keys, unseen, probabilities in targets
        )
        weight = own_heads / self.all_heads / max(1, context.whole.ids.shape[1] - self.depth)
        counted = ~context.padding[self.depth].flatten() * weight
        return sparse_attention.indexer_kl(self.precision.kernels, *index, over_all_heads, counted)

    def new_state(self, storage: Storage) -> LatentCache:
        cache = super().new_state(storage)
        cache.beside = TokenCache(storage, self.indexer.head_dim, self.indexer.cache_format(storage))
        return cache

    def select_cached(self, index: Index, window: Window) -> Window:
        """Caches the indexer's keys. Returns a window in which each token reads only the rows that it selects."""
        (sequences, length), dtype = window.positions.shape, compute_dtype(index.queries)
        keys = window.states[self].beside.update(index.keys.to(dtype), window).unflatten(0, (sequences, -1))
        queries, head_weights = (
            x.unflatten(0, (sequences, length)) for x in (index.queries.to(dtype), index.head_weights)
        )
        columns = torch.arange(keys.shape[1], device=keys.device)
        scores = sparse_attention.index_scores(queries, keys, head_weights)
        best = sparse_attention.best_keys(scores, columns > window.positions[..., None], self.topk)
        read = (window.starts + best.clamp(min=0).flatten(1)).flatten()
        mask = torch.where(best < 0, -torch.inf, 0.0).to(dtype).view(sequences * length, 1, 1, -1)
        return replace(window, read=read, mask=mask)


class _UpProjection(torch.autograd.Function):
    """Applies one half of `kv_b_proj` to x [T, H, ·], each head with its own rows.

    A head's first `nope_dim` rows make its key from the latent, and the rest its value. With `of_values`, x is a sum
    of latents and becomes a value. Otherwise x is a query, and the key's rows take it into the latent space.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Linear, nope_dim: int, of_values: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.layer, ctx.of_values = weight, layer, of_values
        ctx.rows = slice(nope_dim, None) if of_values else slice(0, nope_dim)
        return _gemm_by_head(x, layer, ctx.rows, from_latent=of_values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), layer, rows = ctx.saved_tensors, ctx.layer, ctx.rows
        head_side, latent_side = (grad, x) if ctx.of_values else (x, grad)

        def wgrad(out: Tensor, accumulate: bool) -> None:
            by_head = (out if accumulate else out.zero_()).unflatten(0, (x.shape[1], -1))
            a, b = head_side.permute(1, 2, 0), latent_side.transpose(0, 1)
            from_bf16 = x.is_cuda and x.dtype == torch.bfloat16  # only cuBLAS can write FP32 from those
            by_head[:, rows] += torch.bmm(a, b, out_dtype=torch.float32) if from_bf16 else a.float() @ b.float()

        weight_grad = layer.precision.deliver_gradient(ctx.weight, wgrad) if ctx.needs_input_grad[1] else None
        return _gemm_by_head(grad, layer, rows, from_latent=not ctx.of_values), weight_grad, None, None, None


def _gemm_by_head(x: Tensor, layer: Linear, rows: slice, from_latent: bool) -> Tensor:
    weight = layer.dequantized(x.dtype).unflatten(0, (x.shape[1], -1))[:, rows]  # [H, head size, kv_rank]
    return matmul(x.transpose(0, 1), weight.mT if from_latent else weight).transpose(0, 1)
