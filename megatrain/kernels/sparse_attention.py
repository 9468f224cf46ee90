"""The kernels of DeepSeek Sparse Attention (DSA), in plain torch.

The lightning indexer scores every earlier key for each query (`index_scores`), and keeps the k best (`select`).
Attention then reads only those (`attend`). The indexer learns to predict attention's probabilities (`indexer_kl`).

Queries are [T, H, W] and keys [T, W], for the T = B·S tokens of a micro-batch; all heads share the keys. A selection
[T, k] holds token numbers, and -1 where a query sees fewer than k keys. Everything goes a *run* of queries at a time,
so nothing here is as large as S × S.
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


def _masked(queries: slice, keys: slice, documents: Tensor | None, device: torch.device) -> Tensor:
    """[queries, keys]: True where the key is ahead of the query, or in another document."""
    query, key = (torch.arange(run.start, run.stop, device=device) for run in (queries, keys))
    ahead = key > query[:, None]
    return ahead if documents is None else ahead | (documents[keys] != documents[queries, None])


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().to(compute_dtype(x)).contiguous() for x in tensors]


def _gather_keys(keys: Tensor, selection: Tensor) -> Tensor:
    return keys.index_select(0, selection.flatten().clamp(min=0)).unflatten(0, selection.shape)


def _scatter_add(total: Tensor, selection: Tensor, rows: Tensor) -> None:
    """total[selection] += rows.

    An empty slot's row is zero, and may go anywhere. Those are spread out, as a GPU adds to one row serially.
    """
    index = selection.flatten()
    anywhere = torch.arange(len(index), device=index.device) % len(total)
    add_rows(total, index.where(index >= 0, anywhere), rows.flatten(0, 1))


def _softmax(q: Tensor, keys: Tensor, masked: Tensor, scale: float) -> Tensor:
    return (q @ keys.mT).float().mul_(scale).masked_fill_(masked[:, None], -torch.inf).softmax(-1)


def index_scores(q: Tensor, keys: Tensor, head_weights: Tensor) -> Tensor:
    """Σ_h head_weights[t, h]·ReLU(q[t, h]·key), for q [..., t, H, W] and keys [..., L, W]."""
    dots = (q.flatten(-3, -2) @ keys.mT).relu_().unflatten(-2, q.shape[-3:-1])
    return (head_weights[..., None, :] @ dots.float()).squeeze(-2)


def best_keys(scores: Tensor, masked: Tensor, k: int) -> Tensor:
    """The columns of the k best scores in each row, with -1 in place of a masked one.

    ReLU makes ties common. They go to the latest key, whatever the batch or the KV cache.
    """
    bits = (scores + 0.0).masked_fill(masked, -torch.inf).view(torch.int32).long()  # adding 0 turns -0 into 0
    # One integer for each score, that orders as the floats do in its high half and as the columns in its low half.
    ranks = (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | torch.arange(scores.shape[-1], device=scores.device)
    best = ranks.topk(min(k, scores.shape[-1]), sorted=False).indices
    return best.masked_fill(masked.expand_as(scores).gather(-1, best), -1)


def select(q: Tensor, keys: Tensor, head_weights: Tensor, k: int, length: int, documents: Tensor | None) -> Tensor:
    """Each query's k best keys by `index_scores`, as [T, k], within sequences of `length` tokens."""
    q, keys = _widen(q, keys)
    selection = torch.full((len(q), min(k, length)), -1, dtype=torch.int32, device=q.device)
    for rows, seen in _runs(q, length, q.shape[1] * length):
        scores = index_scores(q[rows], keys[seen], head_weights[rows].detach())
        best = best_keys(scores, _masked(rows, seen, documents, q.device), k)
        selection[rows, : best.shape[1]] = best.where(best < 0, best + seen.start)
    return selection


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, selection: Tensor, width: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], width)
        probabilities = q.new_empty(selection.shape, dtype=torch.float32)
        ctx.save_for_backward(q, keys, selection)
        ctx.scale = scale
        ctx.mark_non_differentiable(probabilities)
        for rows, _, taken, p in _selected(q, keys, selection, scale):
            out[rows] = p.to(taken.dtype) @ taken[..., :width]
            probabilities[rows] = p.sum(1)
        return out, probabilities

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, selection = ctx.saved_tensors
        width = grad.shape[-1]
        q_grad, keys_grad = torch.empty_like(q), torch.zeros_like(keys, dtype=torch.float32)
        for rows, queries, taken, p in _selected(q, keys, selection, ctx.scale):
            g = grad[rows].to(taken.dtype)
            weighted = p * (g @ taken[..., :width].mT)
            score_grad = weighted.addcmul_(p, weighted.sum(-1, keepdim=True), value=-1).mul_(ctx.scale).to(g.dtype)
            q_grad[rows] = score_grad @ taken
            both = torch.cat([score_grad, p.to(g.dtype)], 1).mT  # as a key and as a value, in one GEMM
            g = torch.nn.functional.pad(g, (0, q.shape[-1] - width))
            _scatter_add(keys_grad, selection[rows], both @ torch.cat([queries, g], 1))
        return q_grad, keys_grad.to(keys.dtype), None, None, None


def largest_logits(q: Tensor, keys: Tensor, selection: Tensor) -> Tensor:
    """[H] in FP32: each head's largest q·k over the selected keys."""
    q, keys = _widen(q, keys)
    found = []
    for rows, _ in _runs(q, len(q), selection.shape[1] * max(q.shape[1:])):
        scores = (q[rows] @ _gather_keys(keys, selection[rows]).mT).float()
        found.append(scores.masked_fill_(selection[rows, None] < 0, -torch.inf).amax((0, 2)))
    return torch.stack(found).amax(0)


def _selected(
    q: Tensor, keys: Tensor, selection: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each run: its rows, queries, selected keys [t, k, W] and probabilities [t, H, k]."""
    (keys,) = _widen(keys)
    for rows, _ in _runs(q, len(q), selection.shape[1] * max(q.shape[1:])):
        queries, taken = q[rows].to(keys.dtype), _gather_keys(keys, selection[rows])
        yield rows, queries, taken, _softmax(queries, taken, selection[rows] < 0, scale)


def attend(q: Tensor, keys: Tensor, selection: Tensor, width: int, scale: float) -> tuple[Tensor, Tensor]:
    """Attention over the selected keys, whose first `width` channels are also the values, as in absorbed MLA.

    Gives the output [T, H, width], and each selected key's probability summed over the heads, [T, k].
    """
    return _Attend.apply(q, keys, selection, width, scale)


Target = tuple[slice, slice | Tensor, Tensor, Tensor]
"""What the indexer learns from in one run: the queries, their keys, which of those are masked, their probabilities."""


def dense_targets(
    q: Tensor, keys: Tensor, scale: float, length: int, documents: Tensor | None, heads: int
) -> Iterator[Target]:
    """Dense attention's probabilities, summed over its heads, in runs that suit `heads` heads."""
    q, keys = _widen(q, keys)
    for rows, seen in _runs(q, length, heads * length):
        masked = _masked(rows, seen, documents, q.device)
        yield rows, seen, masked, _softmax(q[rows], keys[seen], masked, scale).sum(1)


def selected_targets(selection: Tensor, probabilities: Tensor, width: int) -> Iterator[Target]:
    """The probabilities that `attend` gave, in runs that suit `width` values for each selected key."""
    for rows, _ in _runs(probabilities, len(probabilities), selection.shape[1] * width):
        yield rows, selection[rows], selection[rows] < 0, probabilities[rows]


def indexer_kl(q: Tensor, keys: Tensor, head_weights: Tensor, targets: Iterator[Target], counted: Tensor) -> Tensor:
    """The indexer's loss: Σ_t counted[t]·KL(target[t] ‖ softmax of the index scores).

    It computes the gradients as it goes, so that no scores are kept for backward.
    """
    inputs, total = (q, keys, head_weights), head_weights.new_zeros(())
    q_grad, keys_grad, head_weights_grad = grads = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
    with torch.no_grad():
        q, keys = _widen(q, keys)
        for rows, seen, masked, probabilities in targets:
            taken = keys[seen] if isinstance(seen, slice) else _gather_keys(keys, seen)
            dots = (q[rows] @ taken.mT).relu_().float()  # [t, H, keys]
            scores = (head_weights[rows, None] @ dots)[:, 0]
            log_p = scores.masked_fill_(masked, -torch.inf).log_softmax(-1)
            target = probabilities / probabilities.sum(-1, keepdim=True)
            total += (target.xlogy(target) - target * log_p.masked_fill(masked, 0)).sum(-1) @ counted[rows]
            score_grad = (log_p.exp() - target) * counted[rows, None]
            head_weights_grad[rows] = (dots @ score_grad[..., None])[..., 0]
            dot_grad = dots.sign_().mul_(head_weights[rows, :, None]).mul_(score_grad[:, None]).to(q.dtype)
            q_grad[rows] = dot_grad @ taken
            if isinstance(seen, slice):
                keys_grad[seen] += dot_grad.flatten(0, 1).T @ q[rows].flatten(0, 1)
            else:
                _scatter_add(keys_grad, seen, dot_grad.mT @ q[rows])
    for x, grad in zip(inputs, grads, strict=True):  # each term is 0, and has this gradient
        total = total + ((x - x.detach()) * grad.to(x.dtype)).sum()
    return total
