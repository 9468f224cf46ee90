"""Weighted sums of the several vectors, or streams, that a token may have side by side in one row.

`gate_streams` weights them by gates that it projects from the whole row, and `add_to_streams` adds one vector to each
with a weight. `pool_streams` weights them by a softmax of their own scores. All work in FP32, and round each result
once.

Each pass is defined here in plain torch, and on the Triton back end goes to `triton/streams.py`. The cases at the end
compare the two.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, case_of, random_inputs
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu
from megatrain.kernels.torch_private import function_output


class GateRule(NamedTuple):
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


def _launches() -> Any:
    """The Triton back end's module. Only its use imports Triton, which may be missing."""
    from megatrain.kernels.triton import streams

    return streams


def gate_streams(
    kernels: TorchKernels, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The `x`, `mixed` and `post` of `gate_forward`, as a step of autograd."""
    return _GateStreams.apply(streams, weight, base, scale, rule, kernels)


class _GateStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule, kernels: TorchKernels
    ) -> tuple[Tensor | None, ...]:
        out = gate_forward(kernels, streams, weight, base, scale, rule)
        ctx.save_for_backward(streams, weight, base, scale, out.projected, out.rstd, out.matrix, out.divisors)
        ctx.rule, ctx.kernels = rule, kernels
        return tuple(None if y is None else function_output(y) for y in (out.x, out.mixed, out.post))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return *_gate_backward(ctx.kernels, grads, ctx.saved_tensors, ctx.rule), None, None


def gate_forward(
    kernels: TorchKernels, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule
) -> Gated:
    """Gates `streams` [T, n·d] by the logits scale·(weight·rms(streams)) + base, for a `weight` [gates, n·d].

    The first n logits give pre = σ + ε. If there are more, the next n give post = 2σ, and the last n² give C: a
    softmax along its rows, plus ε, whose columns and rows are then normalised in turn. Each sort has one `scale`.
    """
    if isinstance(kernels, Gpu):
        return Gated(*_launches().launch_gate_streams(streams, weight, base, scale, rule))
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


def _gate_backward(kernels: TorchKernels, grads: Sequence[Any], saved: Sequence[Any], rule: GateRule) -> Any:
    """From the gradients of `x`, `mixed` and `post`, those of the streams, the weight, the base and the scales."""
    if isinstance(kernels, Gpu):
        return _launches().launch_gate_streams_backward(grads, saved, rule)
    (x_grad, mixed_grad, post_grad), (streams, weight, base, scale, projected, rstd, matrix, divisors) = grads, saved
    n, values, scales = rule.streams, streams.float(), _for_each_gate(scale, rule.streams)
    logits, by_stream, x_grad = projected * scales + base, values.unflatten(1, (n, -1)), x_grad.float()
    pre = logits[:, :n].sigmoid()
    grad = (pre + rule.eps)[..., None] * x_grad[:, None]
    logit_grads = [(by_stream @ x_grad[..., None]).squeeze(2) * pre * (1 - pre)]
    if matrix is not None:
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
    kernels: TorchKernels, streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`_add_forward`, as a step of autograd."""
    return _AddToStreams.apply(streams, weights, first, second, kernels)


class _AddToStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None, kernels: TorchKernels
    ) -> tuple[Tensor, Tensor]:
        total, sums = _add_forward(kernels, streams, weights, first, second)
        ctx.save_for_backward(weights, first, second)
        ctx.kernels = kernels
        ctx.mark_non_differentiable(sums)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return function_output(total), sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        weights, first, second = ctx.saved_tensors
        weights_grad, update_grad = _add_backward(ctx.kernels, grad, weights, first, second)
        return grad, weights_grad, update_grad, None if second is None else update_grad, None


def _add_forward(
    kernels: TorchKernels, streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
) -> tuple[Tensor, Tensor]:
    """streams [T, n·d] + weights [T, n] ⊗ (first + second) [T, d]; and a few numbers that add up to its sum."""
    if isinstance(kernels, Gpu):
        return _launches().launch_add_to_streams(streams, weights, first, second)
    total = (streams + (weights[..., None] * _sum(first, second)[:, None]).flatten(1)).to(streams.dtype)
    return total, total.sum(dtype=torch.float32)


def _add_backward(
    kernels: TorchKernels, grad: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the weights, and of either addend. That of the streams is `grad` itself."""
    if isinstance(kernels, Gpu):
        return _launches().launch_add_to_streams_backward(grad, weights, first, second)
    by_stream = grad.float().unflatten(1, (weights.shape[1], -1))
    weights_grad = (by_stream @ _sum(first, second)[..., None]).squeeze(2)
    return weights_grad, (weights[:, None] @ by_stream).squeeze(1).to(first.dtype)


def pool_streams(
    kernels: TorchKernels, last: Tensor, others: Tensor | None, query: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The vector of `pool_forward`, and then `last` and `others` for their later readers.

    Those two have passed through this step. So it gets their gradients, and its backward kernel adds them, where
    autograd would make a pass of its own. A compiled Function may not return its arguments.
    """
    if torch.compiler.is_compiling():
        return _PoolStreams.apply(last, others, query, eps, kernels, False), last, others
    return _PoolStreams.apply(last, others, query, eps, kernels, True)


class _PoolStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, last: Tensor, others: Tensor | None, query: Tensor, eps: float, kernels: TorchKernels, passes_on: bool
    ) -> Any:
        pooled, statistics = pool_forward(kernels, last, others, query, eps)
        ctx.save_for_backward(last, others, query, statistics)
        ctx.kernels = kernels
        if not passes_on:
            return function_output(pooled)
        ctx.set_materialize_grads(False)
        return pooled, last, others

    @staticmethod
    def backward(ctx: Any, grad: Tensor, last_grad: Tensor | None = None, others_grad: Tensor | None = None) -> Any:
        return *_pool_backward(ctx.kernels, (grad, last_grad, others_grad), ctx.saved_tensors), None, None, None


def pool_forward(
    kernels: TorchKernels, last: Tensor, others: Tensor | None, query: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Σ softmax(query·rms(v))·v over the vectors v of `others` [T, k·d] and `last` [T, d], for a `query` [d].

    For backward it also returns [T, 2, k + 1]: each vector's score, and its 1 / RMS.
    """
    if isinstance(kernels, Gpu):
        return _launches().launch_pool_streams(last, others, query, eps)
    values = _side_by_side(last, others)
    rstd = (values.square().mean(2) + eps).rsqrt()
    scores = (values @ query) * rstd
    return (scores.softmax(1)[:, None] @ values).squeeze(1).to(last.dtype), torch.stack([scores, rstd], 1)


def _pool_backward(kernels: TorchKernels, given: Sequence[Any], saved: Sequence[Any]) -> Any:
    """The gradients of `last`, `others` and the query. The first two include any that are `given` after the sum's."""
    if isinstance(kernels, Gpu):
        return _launches().launch_pool_streams_backward(given, saved)
    (grad, last_grad, others_grad), (last, others, query, statistics) = given, saved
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


def gating_cases(kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]) -> Iterator[Case]:
    """Each pass of `gate_streams` and of `add_to_streams`. `sizes` are a stream's channels, and the streams."""
    (hidden, n), (random, _) = sizes, random_inputs(kernels, device)
    rule, definition = GateRule(n, 20, 1e-6, 1e-6), TorchKernels(kernels.recipe)
    streams, grad = random(tokens, n * hidden), random(tokens, n * hidden)
    first, second, weights = random(tokens, hidden), random(tokens, hidden), random(tokens, n, dtype=torch.float32)
    for note, gates, sorts, grads in (("", n * (n + 2), 3, (grad, weights)), (", only to read", n, 1, (None, None))):
        weight = random(gates, n * hidden, dtype=torch.float32) / (4 * n * hidden) ** 0.5
        inputs = streams, weight, random(gates, dtype=torch.float32) / 2, random(sorts, dtype=torch.float32).sigmoid()
        moved = streams.nbytes * (1 + (sorts > 1)) + first.nbytes
        yield case_of(f"gate_streams{note}", kernels, moved, gate_forward, *inputs, rule)
        arguments = (first, *grads), (*inputs, *gate_forward(definition, *inputs, rule)[3:]), rule
        yield case_of(f"gate_streams_backward{note}", kernels, moved + streams.nbytes, _gate_backward, *arguments)

    def add(each: TorchKernels, *updates: Any) -> Tensor:
        return _add_forward(each, streams, weights, *updates)[0]

    for note, updates in (("", (first, None)), (", two updates", (first, second))):
        yield case_of(f"add_to_streams{note}", kernels, 2 * streams.nbytes + first.nbytes, add, *updates)
        moved = grad.nbytes + 2 * first.nbytes
        yield case_of(f"add_to_streams_backward{note}", kernels, moved, _add_backward, grad, weights, *updates)


def pooling_cases(kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]) -> Iterator[Case]:
    """Each pass of `pool_streams`. `sizes` are a vector's channels, and how many `others` there are."""
    (hidden, count), (random, _) = sizes, random_inputs(kernels, device)
    last, grad, last_grad = (random(tokens, hidden) for _ in range(3))
    others, others_grad = (random(tokens, count * hidden) for _ in range(2))
    query = random(hidden, dtype=torch.float32) / hidden**0.5
    for note, inputs, given in (("", (last, others), (last_grad, others_grad)), (", alone", (last, None), (None,) * 2)):
        moved = sum(x.nbytes for x in (*inputs, grad) if x is not None)
        yield case_of(f"pool_streams{note}", kernels, moved, pool_forward, *inputs, query, 1e-5)
        statistics = pool_forward(TorchKernels(kernels.recipe), last, inputs[1], query, 1e-5)[1]
        arguments = (grad, *given), (*inputs, query, statistics)
        yield case_of(f"pool_streams_backward{note}", kernels, 3 * moved, _pool_backward, *arguments)
