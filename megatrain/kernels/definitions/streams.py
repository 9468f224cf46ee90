"""Weighted sums of the several vectors, or streams, that a token may have side by side in one row.

`gate_streams` weights them by gates that it projects from the whole row, and `add_to_streams` adds one vector to each
with a weight. `pool_streams` weights them by a softmax of their own scores. All work in FP32, and round each result
once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions


@dataclass(frozen=True)
class GateRule:
    """The constants of `gate_streams`."""

    streams: int
    rounds: int
    """Of Sinkhorn's normalisation."""
    eps: float
    """Added to `pre`, to the softmax, and to each sum that Sinkhorn divides by."""
    norm_eps: float


class Gated(NamedTuple):
    """What gating T rows X of n streams gives. With only the n gates `pre`, all that concerns the others is None."""

    x: Tensor
    """[T, d]: pre·X."""
    mixed: Tensor | None
    """[T, n·d]: Cᵀ·X."""
    post: Tensor | None
    """[T, n]"""
    projected: Tensor
    """[T, gates]: the projection of the normalised row. This and the rest are for backward."""
    rstd: Tensor
    """[T, 1]"""
    matrix: Tensor | None
    """[T, n, n]: C."""
    divisors: Tensor | None
    """[T, 2·rounds − 1, n]: the sums that C was divided by, of its columns and of its rows in turn."""


class StreamDefinitions(LinearDefinitions):
    """The operations on streams, each with its backward pass."""

    def gate_streams(self, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule) -> Gated:
        """Gates `streams` [T, n·d] by the logits scale·(weight·rms(streams)) + base, for a `weight` [gates, n·d].

        The first n logits give pre = σ + ε. If there are more, the next n give post = 2σ, and the last n² give C: a
        softmax along its rows, plus ε, whose columns and rows are then normalised in turn. Each sort has one `scale`.
        """
        n, values = rule.streams, streams.float()
        rstd = (values.square().mean(1, keepdim=True) + rule.norm_eps).rsqrt()
        projected = (values @ weight.T) * rstd
        logits, values = projected * _for_each_gate(scale, n) + base, values.unflatten(1, (n, -1))
        x = ((logits[:, None, :n].sigmoid() + rule.eps) @ values).squeeze(1).to(streams.dtype)
        if len(weight) == n:
            return Gated(x, None, None, projected, rstd, None, None)
        matrix, divisors = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2) + rule.eps, []
        for step in range(2 * rule.rounds - 1):
            divisors.append(matrix.sum(1 + step % 2) + rule.eps)
            matrix = matrix / divisors[-1].unsqueeze(1 + step % 2)
        mixed, post = (matrix.mT @ values).flatten(1).to(streams.dtype), 2 * logits[:, n : 2 * n].sigmoid()
        return Gated(x, mixed, post, projected, rstd, matrix, torch.stack(divisors, 1))

    def gate_streams_backward(
        self,
        x_grad: Tensor,
        mixed_grad: Tensor | None,
        post_grad: Tensor | None,
        streams: Tensor,
        weight: Tensor,
        base: Tensor,
        scale: Tensor,
        projected: Tensor,
        rstd: Tensor,
        matrix: Tensor | None,
        divisors: Tensor | None,
        rule: GateRule,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the streams, the weight, the base and the scales."""
        n, values, scales = rule.streams, streams.float(), _for_each_gate(scale, rule.streams)
        logits, by_stream, x_grad = projected * scales + base, values.unflatten(1, (n, -1)), x_grad.float()
        pre = logits[:, :n].sigmoid()
        grad = (pre + rule.eps)[..., None] * x_grad[:, None]
        logit_grads = [(by_stream @ x_grad[..., None]).squeeze(2) * pre * (1 - pre)]
        if matrix is not None:
            assert mixed_grad is not None and post_grad is not None and divisors is not None
            mixed_grad, post = mixed_grad.float().unflatten(1, (n, -1)), logits[:, n : 2 * n].sigmoid()
            grad, matrix_grad = grad + matrix @ mixed_grad, by_stream @ mixed_grad.mT
            for step in reversed(range(2 * rule.rounds - 1)):  # each division is undone, so no other matrix is saved
                divisor = divisors[:, step].unsqueeze(1 + step % 2)
                matrix_grad = (matrix_grad - (matrix_grad * matrix).sum(1 + step % 2, keepdim=True)) / divisor
                matrix = matrix * divisor
            shares = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2)
            logit_grads += [2 * post_grad * post * (1 - post), _through_softmax(matrix_grad, shares).flatten(1)]
        logits_grad = torch.cat(logit_grads, 1)
        by_sort = (logits_grad * projected).sum(0).split([part.shape[1] for part in logit_grads])
        product_grad = logits_grad * scales * rstd
        through_norm = (product_grad * projected).sum(1, keepdim=True) * rstd / values.shape[1]
        grad = grad.flatten(1) - through_norm * values + product_grad @ weight
        scale_grad = torch.stack([part.sum() for part in by_sort])
        return grad.to(streams.dtype), product_grad.T @ values, logits_grad.sum(0), scale_grad

    def add_to_streams(
        self, streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """streams [T, n·d] + weights [T, n] ⊗ (first + second) [T, d]; and a few numbers that add up to its sum."""
        total = (streams + (weights[..., None] * _sum(first, second)[:, None]).flatten(1)).to(streams.dtype)
        return total, total.sum(dtype=torch.float32)

    def add_to_streams_backward(
        self, grad: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the weights, and of either addend. That of the streams is `grad` itself."""
        by_stream = grad.float().unflatten(1, (weights.shape[1], -1))
        weights_grad = (by_stream @ _sum(first, second)[..., None]).squeeze(2)
        return weights_grad, (weights[:, None] @ by_stream).squeeze(1).to(first.dtype)

    def pool_streams(self, last: Tensor, others: Tensor | None, query: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Σ softmax(query·rms(v))·v over the vectors v of `others` [T, k·d] and `last` [T, d], for a `query` [d].

        For backward it also returns [T, 2, k + 1]: each vector's score, and its 1 / RMS.
        """
        values = _side_by_side(last, others)
        rstd = (values.square().mean(2) + eps).rsqrt()
        scores = (values @ query) * rstd
        return (scores.softmax(1)[:, None] @ values).squeeze(1).to(last.dtype), torch.stack([scores, rstd], 1)

    def pool_streams_backward(
        self,
        grad: Tensor,
        last: Tensor,
        others: Tensor | None,
        query: Tensor,
        statistics: Tensor,
        last_grad: Tensor | None,
        others_grad: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The gradients of `last`, `others` and the query. The first two include those that are given."""
        values, grad, (scores, rstd) = _side_by_side(last, others), grad.float(), statistics.unbind(1)
        shares = scores.softmax(1)
        product_grad = _through_softmax((values @ grad[..., None]).squeeze(2), shares) * rstd
        through_norm = product_grad * scores * rstd / len(query)
        grads = shares[..., None] * grad[:, None] + product_grad[..., None] * query - through_norm[..., None] * values
        return (
            _sum(grads[:, -1], last_grad).to(last.dtype),
            None if others is None else _sum(grads[:, :-1].flatten(1), others_grad).to(others.dtype),
            product_grad.flatten() @ values.flatten(0, 1),
        )


def _for_each_gate(scale: Tensor, n: int) -> Tensor:
    return torch.cat([scale[sort].expand(count) for sort, count in enumerate((n, n, n * n)[: len(scale)])])


def _through_softmax(grad: Tensor, shares: Tensor) -> Tensor:
    return shares * (grad - (grad * shares).sum(-1, keepdim=True))


def _sum(first: Tensor, second: Tensor | None) -> Tensor:
    return first.float() if second is None else first.float() + second


def _side_by_side(last: Tensor, others: Tensor | None) -> Tensor:
    """[T, k + 1, d], in FP32."""
    return (last if others is None else torch.cat([others, last], 1)).float().unflatten(1, (-1, last.shape[1]))
