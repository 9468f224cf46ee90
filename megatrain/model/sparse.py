"""DeepSeek's sparse attention: latent attention over the keys that the indexer selects.

The up-projections are absorbed into the queries and the output, so all heads read one copy of each selected key.
The indexer sees detached inputs and targets: its KL loss trains it alone, and the language loss all the rest.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatrain.config import ModelConfig
from megatrain.kernels import matmul, sparse_attention
from megatrain.kernels.matmul import compute_dtype
from megatrain.model.attention import LatentAttention
from megatrain.model.cache import LatentCache, Rows, Storage, Window
from megatrain.model.context import Context
from megatrain.model.indexer import Indexer
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.precision import Linear, Precision, RMSNorm


class _Absorb(torch.autograd.Function):
    """x [T, H, ·] times each head's key rows of `layer`, or times the transpose of its value rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Linear, rows: slice) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.layer, ctx.rows = weight, layer, rows
        return _by_head(x, layer, rows, transposed=rows.start > 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), layer, rows = ctx.saved_tensors, ctx.layer, ctx.rows
        narrow, latent = (grad, x) if rows.start else (x, grad)

        def product(out: Tensor, accumulate: bool) -> None:
            by_head = (out if accumulate else out.zero_()).unflatten(0, (x.shape[1], -1))
            by_head[:, rows] += narrow.float().permute(1, 2, 0) @ latent.float().transpose(0, 1)

        weight_grad = layer.precision.deliver_gradient(ctx.weight, product) if ctx.needs_input_grad[1] else None
        return _by_head(grad, layer, rows, transposed=rows.start == 0), weight_grad, None, None


def _by_head(x: Tensor, layer: Linear, rows: slice, transposed: bool) -> Tensor:
    weight = layer.dequantized(x.dtype).unflatten(0, (x.shape[1], -1))[:, rows]
    return matmul(x.transpose(0, 1), weight.mT if transposed else weight).transpose(0, 1)


class SparseAttention(LatentAttention):
    def __init__(self, config: ModelConfig, precision: Precision, depth: int) -> None:
        """At MTP depth k, the last k positions are not real."""
        super().__init__(config, precision)
        self.indexer, self.split = Indexer(config, precision), SequenceParallel()
        self.topk, self.all_heads, self.depth = config.index_topk or 0, config.num_attention_heads, depth
        self.warms_up = False

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        """The output, and with gradients enabled the indexer's loss: its mean over each sequence, summed."""
        q_latent, latent, k_rope = self.latent_proj(x, norm).split([self.q_rank, self.kv_rank, self.rope_dim], -1)
        assert self.q_a_layernorm is not None
        with torch.no_grad():
            inputs = norm(x), self.q_a_layernorm(q_latent)
        index: tuple[Tensor, Tensor, Tensor] = self.indexer(*inputs, context)
        q = self.q_proj(q_latent, self.q_a_layernorm)
        if context.window is not None:
            return self.o_proj(self.attend_cached(q, latent, k_rope, self.narrow(*index, context.window))), None
        heads = self.attend(*self.heads(q, latent, k_rope, context), context) if self.warms_up else None
        trains = torch.is_grad_enabled() and index[0].requires_grad
        if heads is not None and not trains:
            return self.o_proj(heads), None
        q, keys = self.absorbed(q, latent, k_rope, context)
        length, documents = context.shape[1], None if context.documents is None else context.documents.flatten()
        if heads is not None:
            widest = max(self.all_heads, self.indexer.heads)
            targets = sparse_attention.dense_targets(q, keys, self.scale, length, documents, widest)
        else:
            selection = sparse_attention.select(*index, self.topk, length, documents)
            mixed, mass = sparse_attention.attend(q, keys, selection, self.kv_rank, self.scale)
            heads = self._absorb(mixed, slice(self.nope_dim, None)).flatten(1)
            targets = sparse_attention.selected_targets(selection, mass, max(index[0].shape[1:]))
        loss = None
        if trains:
            live = length - self.depth
            real = torch.arange(len(q), device=q.device) % length < live
            # Holders of different heads all see every token, so each takes its share of the same loss.
            all_heads = ((*where, self.split.stack(mass).sum(0)) for *where, mass in targets)
            loss = sparse_attention.indexer_kl(*index, all_heads, real * (q.shape[1] / self.all_heads / live))  # type: ignore[arg-type]
        return self.o_proj(heads), loss

    def new_state(self, storage: Storage) -> LatentCache:
        state, plain = super().new_state(storage), "fp32" if storage.format == "fp32" else "bf16"
        state.index_keys = Rows(storage, self.indexer.head_dim, "fp4" if self.indexer.precision.fp4_indexer else plain)
        return state

    def narrow(self, q: Tensor, key: Tensor, weights: Tensor, window: Window) -> Window:
        """Caches the indexer's keys. In the window that it gives, each token reads only the rows that it selects."""
        shape, dtype = window.positions.shape, compute_dtype(q)
        keys = window.states[self].index_keys.update(key.to(dtype), window).unflatten(0, (shape[0], -1))
        scores = sparse_attention.index_scores(q.to(dtype).unflatten(0, shape), keys, weights.unflatten(0, shape))
        columns = torch.arange(keys.shape[1], device=q.device)
        best = sparse_attention.best_keys(scores, columns > window.positions[..., None], self.topk)
        rows = columns + window.read.start if isinstance(window.read, slice) else window.read
        read = rows.view(shape[0], -1).gather(1, best.clamp(min=0).flatten(1)).flatten()
        mask = torch.where(best < 0, -torch.inf, 0.0).to(dtype).view(len(q), 1, 1, -1)
        return replace(window, slots=[slot for slot in window.slots for _ in range(shape[1])], read=read, mask=mask)

    def absorbed(self, q: Tensor, latent: Tensor, k_rope: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Queries [T, H, kv_rank + rope_dim], and the keys [T, kv_rank + rope_dim] that all heads share."""
        q_nope, q_rope = q.view(len(q), -1, self.nope_dim + self.rope_dim).split([self.nope_dim, self.rope_dim], -1)
        rope = torch.cat([q_rope, k_rope[:, None]], 1).unflatten(0, context.shape)
        rope = torch.cat(context.rotate(rope), -1).flatten(0, 1)
        q = torch.cat([self._absorb(q_nope, slice(0, self.nope_dim)), rope[:, :-1]], -1)
        return q, torch.cat([self.kv_a_layernorm(latent), rope[:, -1]], -1)

    def _absorb(self, x: Tensor, rows: slice) -> Tensor:
        return _Absorb.apply(x, self.kv_b_proj.weight, self.kv_b_proj, rows)
