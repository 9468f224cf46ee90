"""Attention over selected keys, and the lightning indexer's selection and loss, a run of queries at a time.

Queries are [T, H, W] and keys [T, W], for the T = B·S tokens of a micro-batch; all heads share the keys. A selection
[T, k] holds token numbers, and -1 where a query sees fewer than k keys. Nothing here is as large as S × S.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.matmul import compute_dtype
from megatrain.kernels.rows import add_rows
from megatrain.spec.layers.sparse_attention import SPARSE_RUN_ON_CPU, SPARSE_RUN_ON_GPU


def _runs(x: Tensor, length: int, per_query: int) -> Iterator[tuple[slice, slice]]:
    """Runs of queries within one sequence, each with the keys from the sequence's start to the run's end."""
    size = max(1, (SPARSE_RUN_ON_CPU if x.is_cpu else SPARSE_RUN_ON_GPU) // per_query)
    for first in range(0, len(x), length):
        for start in range(first, first + length, size):
            stop = min(start + size, first + length)
            yield slice(start, stop), slice(first, stop)


def _unseen(queries: slice, keys: slice, documents: Tensor | None, device: torch.device) -> Tensor:
    query, key = (torch.arange(run.start, run.stop, device=device) for run in (queries, keys))
    ahead = key > query[:, None]
    return ahead if documents is None else ahead | (documents[keys] != documents[queries, None])


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().to(compute_dtype(x)).contiguous() for x in tensors]


def _take(keys: Tensor, selection: Tensor) -> Tensor:
    return keys.index_select(0, selection.flatten().clamp(min=0)).unflatten(0, selection.shape)


def _give(total: Tensor, selection: Tensor, rows: Tensor) -> None:
    """An empty slot's row is zero, and may go anywhere. Those are spread out, as a GPU adds to one row serially."""
    index = selection.flatten()
    anywhere = torch.arange(len(index), device=index.device) % len(total)
    add_rows(total, index.where(index >= 0, anywhere), rows.flatten(0, 1))


def _softmax(q: Tensor, keys: Tensor, unseen: Tensor, scale: float) -> Tensor:
    return (q @ keys.mT).float().mul_(scale).masked_fill_(unseen[:, None], -torch.inf).softmax(-1)


def index_scores(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """Σ_h weights[t, h]·ReLU(q[t, h]·key), for q [..., t, H, W] and keys [..., L, W]."""
    products = (q.flatten(-3, -2) @ keys.mT).relu_().unflatten(-2, q.shape[-3:-1])
    return (weights[..., None, :] @ products.float()).squeeze(-2)


def best_keys(scores: Tensor, unseen: Tensor, k: int) -> Tensor:
    """The k best columns, or -1. ReLU makes ties common; they go to the latest key, whatever the batch or cache."""
    bits = (scores + 0.0).masked_fill(unseen, -torch.inf).view(torch.int32).long()  # adding 0 turns -0 into 0
    ranks = (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | torch.arange(scores.shape[-1], device=scores.device)
    best = ranks.topk(min(k, scores.shape[-1]), sorted=False).indices
    return best.masked_fill(unseen.expand_as(scores).gather(-1, best), -1)


def select(q: Tensor, keys: Tensor, weights: Tensor, k: int, length: int, documents: Tensor | None) -> Tensor:
    q, keys = _widen(q, keys)
    selection = torch.full((len(q), min(k, length)), -1, dtype=torch.int32, device=q.device)
    for rows, seen in _runs(q, length, q.shape[1] * length):
        scores = index_scores(q[rows], keys[seen], weights[rows].detach())
        best = best_keys(scores, _unseen(rows, seen, documents, q.device), k)
        selection[rows, : best.shape[1]] = best.where(best < 0, best + seen.start)
    return selection


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, selection: Tensor, width: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, mass = q.new_empty(*q.shape[:2], width), q.new_empty(selection.shape, dtype=torch.float32)
        ctx.save_for_backward(q, keys, selection)
        ctx.scale = scale
        ctx.mark_non_differentiable(mass)
        for rows, _, taken, p in _selected(q, keys, selection, scale):
            out[rows], mass[rows] = p.to(taken.dtype) @ taken[..., :width], p.sum(1)
        return out, mass

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, selection = ctx.saved_tensors
        q_grad, keys_grad, width = torch.empty_like(q), torch.zeros_like(keys, dtype=torch.float32), grad.shape[-1]
        for rows, queries, taken, p in _selected(q, keys, selection, ctx.scale):
            g = grad[rows].to(taken.dtype)
            weighted = p * (g @ taken[..., :width].mT)
            score_grad = weighted.addcmul_(p, weighted.sum(-1, keepdim=True), value=-1).mul_(ctx.scale).to(g.dtype)
            q_grad[rows] = score_grad @ taken
            both = torch.cat([score_grad, p.to(g.dtype)], 1).mT  # as a key and as a value, in one product
            g = torch.nn.functional.pad(g, (0, q.shape[-1] - width))
            _give(keys_grad, selection[rows], both @ torch.cat([queries, g], 1))
        return q_grad, keys_grad.to(keys.dtype), None, None, None


def _selected(
    q: Tensor, keys: Tensor, selection: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each run: its rows, queries, selected keys [t, k, W] and probabilities [t, H, k]."""
    (keys,) = _widen(keys)
    for rows, _ in _runs(q, len(q), selection.shape[1] * max(q.shape[1:])):
        queries, taken = q[rows].to(keys.dtype), _take(keys, selection[rows])
        yield rows, queries, taken, _softmax(queries, taken, selection[rows] < 0, scale)


def attend(q: Tensor, keys: Tensor, selection: Tensor, width: int, scale: float) -> tuple[Tensor, Tensor]:
    """The values are the keys' first `width` channels. Also gives the selected keys' probability over all heads."""
    return _Attend.apply(q, keys, selection, width, scale)


Target = tuple[slice, slice | Tensor, Tensor, Tensor]  # queries, their keys, which are unseen, their probabilities


def dense_targets(
    q: Tensor, keys: Tensor, scale: float, length: int, documents: Tensor | None, heads: int
) -> Iterator[Target]:
    """Dense attention's probabilities, summed over its heads, in runs that suit `heads` heads."""
    q, keys = _widen(q, keys)
    for rows, seen in _runs(q, length, heads * length):
        unseen = _unseen(rows, seen, documents, q.device)
        yield rows, seen, unseen, _softmax(q[rows], keys[seen], unseen, scale).sum(1)


def selected_targets(selection: Tensor, mass: Tensor, width: int) -> Iterator[Target]:
    for rows, _ in _runs(mass, len(mass), selection.shape[1] * width):
        yield rows, selection[rows], selection[rows] < 0, mass[rows]


def indexer_kl(q: Tensor, keys: Tensor, weights: Tensor, targets: Iterator[Target], counted: Tensor) -> Tensor:
    """Σ_t counted[t]·KL(target[t] ‖ softmax of the index scores). It forms gradients as it goes, keeping no scores."""
    inputs, total = (q, keys, weights), weights.new_zeros(())
    q_grad, keys_grad, weights_grad = grads = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
    with torch.no_grad():
        q, keys = _widen(q, keys)
        for rows, seen, unseen, mass in targets:
            taken = keys[seen] if isinstance(seen, slice) else _take(keys, seen)
            products = (q[rows] @ taken.mT).relu_().float()  # [t, H, keys]
            log_p = (weights[rows, None] @ products)[:, 0].masked_fill_(unseen, -torch.inf).log_softmax(-1)
            target = mass / mass.sum(-1, keepdim=True)
            total += (target.xlogy(target) - target * log_p.masked_fill(unseen, 0)).sum(-1) @ counted[rows]
            score_grad = (log_p.exp() - target) * counted[rows, None]
            weights_grad[rows] = (products @ score_grad[..., None])[..., 0]
            product_grad = products.sign_().mul_(weights[rows, :, None]).mul_(score_grad[:, None]).to(q.dtype)
            q_grad[rows] = product_grad @ taken
            if isinstance(seen, slice):
                keys_grad[seen] += product_grad.flatten(0, 1).T @ q[rows].flatten(0, 1)
            else:
                _give(keys_grad, seen, product_grad.mT @ q[rows])
    for x, grad in zip(inputs, grads, strict=True):  # each term is 0, and has this gradient
        total = total + ((x - x.detach()) * grad.to(x.dtype)).sum()
    return total
