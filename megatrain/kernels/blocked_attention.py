"""Causal attention in plain torch, a block of queries at a time. Memory is linear in the length.

This is what a CPU runs. torch's fused CPU kernel needs equal head sizes and a whole S x S mask for documents, and
does much of the masked half of the work.

Scores, their softmax and all sums are in FP32. For BF16 inputs on a CPU with BF16 instructions, backward rounds the
probabilities and the scores' gradients to BF16 before it multiplies them, as flash attention does.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.matmul import batched_matmul_into, compute_dtype
from megatrain.kernels.torch_private import is_traced

QUERIES = 64
SCORES_AT_ONCE = 1 << 18  # so that they stay in the cache


def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Tensor | None, positions: Tensor | None = None
) -> Tensor:
    """`attention` on a CPU. The last two arguments are those of `document_mask`, if there is one."""
    run = _attention_op if torch.is_grad_enabled() or is_traced(q) else _attention
    return run(q, k, v, scale, documents, positions)


def _head_sets(k: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of (sequences, heads) whose scores for one block of queries fit in the cache together."""
    batch, heads, length, _ = k.shape
    fit = max(1, SCORES_AT_ONCE // (QUERIES * length))
    rows = max(1, fit // heads)
    for b, h in product(range(0, batch, rows), range(0, heads, fit)):
        yield slice(b, b + rows), slice(h, h + fit)


def _product_dtype(q: Tensor) -> torch.dtype:
    """What the probabilities and the scores' gradients are multiplied in."""
    return compute_dtype(q) if q.dtype == torch.bfloat16 else torch.float32


def _gather(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """x [B, H, S, d] as a contiguous [B * H, S, d], by default in FP32."""
    return x.to(dtype or torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(0, 1)


def _products(keys: Tensor, queries: Tensor, widened: bool, factor: float = 1.0) -> Tensor:
    """[heads, keys, queries]: the dot products of all pairs. This way round, oneDNN repacks only the few queries."""
    out = keys.new_empty(len(keys), keys.shape[1], queries.shape[1])
    return batched_matmul_into(out, keys, queries.mT, widened, factor=factor)


def _probabilities(
    q: Tensor, k: Tensor, scale: float, documents: Tensor | None, positions: Tensor | None, widened: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block of q [heads, S, dq]: its rows, the keys that it may see, and the softmax [heads, keys, rows]."""
    future = q.new_full((QUERIES, QUERIES), -torch.inf).tril_(-1)
    for rows, at in _blocks(q.shape[1], positions):
        size, first = at.stop - at.start, 0
        if documents is not None:  # whole blocks of earlier documents are skipped
            first = int((documents < documents[:, at.start, None]).sum(1).min()) // QUERIES * QUERIES
        keys = slice(first, at.stop)
        scores = _products(k[:, keys], q[:, rows], widened, scale)
        scores[:, -size:].add_(future[:size, :size])
        if documents is not None:
            apart = torch.where(documents[:, None, keys, None] == documents[:, None, None, at], 0.0, -torch.inf)
            scores.unflatten(0, (len(documents), -1)).add_(apart)
        yield rows, keys, scores.softmax(1)


def _blocks(queries: int, positions: Tensor | None) -> Iterator[tuple[slice, slice]]:
    """Blocks of queries at consecutive positions: their rows, and those positions."""
    gaps = [] if positions is None else (positions.diff() != 1).nonzero()[:, 0].add_(1).tolist()
    for first, end in pairwise([0, *gaps, queries]):
        shift = 0 if positions is None else int(positions[first]) - first
        for start in range(first, end, QUERIES):
            stop = min(start + QUERIES, end)
            yield slice(start, stop), slice(start + shift, stop + shift)


def _empty_heads(x: Tensor, size: int | None = None) -> Tensor:
    """Shaped like x [B, H, S, d], or with `size` for d. It is stored as [B, S, H, d], as the projections read it."""
    batch, heads, length, own_size = x.shape
    return x.new_empty(batch, length, heads, size or own_size).transpose(1, 2)


def for_every_head(x: Tensor, heads: int) -> Tensor:
    """Keys or values [B, G, S, d] as [B, heads, S, d]: each is repeated for the query heads that share it."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _sum_by_group(grad: Tensor, groups: int) -> Tensor:
    """The backward pass of `for_every_head`."""
    if grad.shape[1] == groups:
        return grad
    return grad.transpose(1, 2).unflatten(2, (groups, -1)).sum(3).transpose(1, 2)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Tensor | None, positions: Tensor | None = None
) -> Tensor:
    k, v = for_every_head(k, q.shape[1]), for_every_head(v, q.shape[1])
    out, dtype = _empty_heads(q, v.shape[3]), _product_dtype(q)
    widened = dtype == torch.bfloat16
    for at in _head_sets(k):
        values, part = _gather(v[at]), out[at]
        ids = None if documents is None else documents[at[0]]
        for rows, keys, p in _probabilities(_gather(q[at]), _gather(k[at]), scale, ids, positions, widened):
            part[:, :, rows] = (p.mT @ values[:, keys]).unflatten(0, part.shape[:2])
    return out


def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scale: float,
    documents: Tensor | None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. As in flash attention, the probabilities are recomputed."""
    groups, k, v = k.shape[1], for_every_head(k, q.shape[1]), for_every_head(v, q.shape[1])
    results, dtype = (_empty_heads(q), _empty_heads(k), _empty_heads(v)), _product_dtype(q)
    widened, zero = dtype == torch.bfloat16, q.new_zeros((), dtype=dtype)
    for at in _head_sets(k):
        g, queries, all_keys, values = (_gather(x[at]) for x in (grad, q, k, v))
        narrow_keys = all_keys.to(dtype)
        mean = _gather(out[at]).mul_(g).sum(2)[:, None]  # of the probabilities' gradients, under the softmax
        q_grad, k_grad, v_grad = torch.empty_like(queries), torch.zeros_like(all_keys), torch.zeros_like(values)
        ids = None if documents is None else documents[at[0]]
        for rows, keys, p in _probabilities(queries, all_keys, scale, ids, positions, widened):
            score_grad = _products(values[:, keys], g[:, rows], widened).sub_(mean[..., rows]).mul_(p)
            narrow_grad = score_grad.to(dtype)
            q_grad[:, rows] = torch.baddbmm(zero, narrow_grad.mT, narrow_keys[:, keys], beta=0, alpha=scale)
            if widened:  # the sums over blocks are FP32 GEMMs of the rounded values
                score_grad.copy_(narrow_grad)
                p.copy_(p.to(dtype))
            batched_matmul_into(v_grad[:, keys], p, g[:, rows], widened, accumulate=True)
            batched_matmul_into(k_grad[:, keys], score_grad, queries[:, rows], widened, accumulate=True)
        for result, part in zip(results, (q_grad, k_grad.mul_(scale), v_grad), strict=True):
            result[at] = part.view(result[at].shape)
    return results[0], _sum_by_group(results[1], groups), _sum_by_group(results[2], groups)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.scale, documents, positions = inputs
    ctx.save_for_backward(q, k, v, output, documents, positions)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, documents, positions = ctx.saved_tensors
    return *_gradients_op(grad, *tensors, ctx.scale, documents, positions), None, None, None


def _register(name: str, function: Any, fake: Any) -> Any:
    """Makes `function` one operation, like a GPU's fused kernel, so backward keeps only its inputs and output.

    `custom_op` would spend a second importing the compiler at its first call.
    """
    torch.library.define(f"megatrain::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"megatrain::{name}", "cpu", function)
    torch.library.register_fake(f"megatrain::{name}", fake)
    return getattr(torch.ops.megatrain, name).default


_attention_op = _register("attention", _attention, lambda q, k, v, *_: _empty_heads(q, v.shape[3]))
_gradients_op = _register(
    "attention_backward", _gradients, lambda grad, q, k, v, *_: (_empty_heads(q), _empty_heads(k), _empty_heads(v))
)
torch.library.register_autograd(_attention_op, _backward, setup_context=_save)
