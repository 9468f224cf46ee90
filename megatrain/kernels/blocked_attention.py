"""Causal attention in plain torch, a block of queries at a time. Memory is linear in the length.

This is what a CPU runs. torch's fused CPU kernel needs equal head sizes and a whole S x S mask for documents, and
does much of the masked half of the work.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.torch_private import is_traced

QUERIES = 64
SCORES_AT_ONCE = 1 << 18  # so that they stay in the cache


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Tensor | None) -> Tensor:
    """`attention` on a CPU, computed in FP32. `documents` [B, S] has each token's document, if they are masked."""
    run = _attention_op if torch.is_grad_enabled() or is_traced(q) else _attention
    return run(q, k, v, scale, documents)


def _head_sets(q: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of (sequences, heads) whose scores for one block of queries fit in the cache together."""
    batch, heads, length, _ = q.shape
    fit = max(1, SCORES_AT_ONCE // (QUERIES * length))
    rows = max(1, fit // heads)
    for b, h in product(range(0, batch, rows), range(0, heads, fit)):
        yield slice(b, b + rows), slice(h, h + fit)


def _widen(x: Tensor) -> Tensor:
    """An FP32 copy of x [B, H, S, d], as [B * H, S, d]."""
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(0, 1)


def _probabilities(q: Tensor, k: Tensor, documents: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block of scaled queries [heads, S, dq]: its rows, the keys up to its end, and their softmax."""
    future = q.new_full((QUERIES, QUERIES), -torch.inf).triu_(1)
    for start in range(0, q.shape[1], QUERIES):
        size = min(QUERIES, q.shape[1] - start)
        rows, keys = slice(start, start + size), slice(0, start + size)
        scores = q[:, rows] @ k[:, keys].mT
        scores[..., rows].add_(future[:size, :size])
        if documents is not None:
            apart = torch.where(documents[:, None, rows, None] == documents[:, None, None, keys], 0.0, -torch.inf)
            scores.unflatten(0, (len(documents), -1)).add_(apart)
        yield rows, keys, scores.softmax(2)


def _empty_heads(x: Tensor) -> Tensor:
    """Shaped like x [B, H, S, d] but stored as [B, S, H, d], which the projections read without a copy."""
    batch, heads, length, size = x.shape
    return x.new_empty(batch, length, heads, size).transpose(1, 2)


def _attention(q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Tensor | None) -> Tensor:
    out = _empty_heads(v)
    for at in _head_sets(q):
        values, part = _widen(v[at]), out[at]
        ids = None if documents is None else documents[at[0]]
        for rows, keys, p in _probabilities(_widen(q[at]).mul_(scale), _widen(k[at]), ids):
            part[:, :, rows] = (p @ values[:, keys]).unflatten(0, part.shape[:2])
    return out


def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, documents: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. As in flash attention, the probabilities are recomputed."""
    results = _empty_heads(q), _empty_heads(k), _empty_heads(v)
    for at in _head_sets(q):
        g, queries, all_keys, values = (_widen(x[at]) for x in (grad, q, k, v))
        mean = _widen(out[at]).mul_(g).sum(2, keepdim=True)  # of the probabilities' gradients, under the softmax
        q_grad, k_grad, v_grad = torch.empty_like(queries), torch.zeros_like(all_keys), torch.zeros_like(values)
        ids = None if documents is None else documents[at[0]]
        for rows, keys, p in _probabilities(queries.mul_(scale), all_keys, ids):
            v_grad[:, keys].add_(p.mT @ g[:, rows])
            score_grad = (g[:, rows] @ values[:, keys].mT).sub_(mean[:, rows]).mul_(p)
            q_grad[:, rows] = score_grad @ all_keys[:, keys]
            k_grad[:, keys].add_(score_grad.mT @ queries[:, rows])
        for result, part in zip(results, (q_grad.mul_(scale), k_grad, v_grad), strict=True):
            result[at] = part.view(result[at].shape)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.scale, documents = inputs
    ctx.save_for_backward(q, k, v, output, documents)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, documents = ctx.saved_tensors
    return *_gradients_op(grad, *tensors, ctx.scale, documents), None, None


def _register(name: str, function: Any, fake: Any) -> Any:
    """Makes `function` one operation, like a GPU's fused kernel, so backward keeps only its inputs and output.

    `custom_op` would spend a second importing the compiler at its first call.
    """
    torch.library.define(f"megatrain::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"megatrain::{name}", "cpu", function)
    torch.library.register_fake(f"megatrain::{name}", fake)
    return getattr(torch.ops.megatrain, name).default


_attention_op = _register("attention", _attention, lambda q, k, v, *_: _empty_heads(v))
_gradients_op = _register(
    "attention_backward", _gradients, lambda grad, q, k, v, *_: (_empty_heads(q), _empty_heads(k), _empty_heads(v))
)
torch.library.register_autograd(_attention_op, _backward, setup_context=_save)
