"""Makes the random inputs on which the kernels that weight and sum a token's streams are checked and timed."""

from collections.abc import Callable, Iterator
from operator import methodcaller

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.streams import GateRule


def stream_cases(
    kernels: TorchKernels, device: torch.device, tokens: int, hidden: int, gated: int, pooled: int
) -> Iterator[Case]:
    """For rows of `gated` streams, if those are several; and for pooling `pooled` other vectors, if there are any."""
    random, _ = random_inputs(kernels, device)
    if gated > 1:
        yield from _gating_cases(kernels, random, tokens, hidden, GateRule(gated, 20, 1e-6, 1e-6))
    if pooled:
        yield from _pooling_cases(kernels, random, tokens, hidden, pooled)


def _gating_cases(
    kernels: TorchKernels, random: Callable[..., Tensor], tokens: int, hidden: int, rule: GateRule
) -> Iterator[Case]:
    n, close, definition = rule.streams, tolerance_of(kernels), TorchKernels(kernels.recipe)
    streams, grad = random(tokens, n * hidden), random(tokens, n * hidden)
    first, second, weights = random(tokens, hidden), random(tokens, hidden), random(tokens, n, dtype=torch.float32)
    for note, gates, sorts, grads in (("", n * (n + 2), 3, (grad, weights)), (", only to read", n, 1, (None, None))):
        weight = random(gates, n * hidden, dtype=torch.float32) / (4 * n * hidden) ** 0.5
        inputs = streams, weight, random(gates, dtype=torch.float32) / 2, random(sorts, dtype=torch.float32).sigmoid()
        moved = streams.nbytes * (1 + (sorts > 1)) + first.nbytes
        yield Case(f"gate_streams{note}", kernels, methodcaller("gate_streams", *inputs, rule), close, 0, moved)
        saved = definition.gate_streams(*inputs, rule)[3:]
        backward = methodcaller("gate_streams_backward", first, *grads, *inputs, *saved, rule)
        yield Case(f"gate_streams_backward{note}", kernels, backward, close, 0, moved + streams.nbytes)

    for note, updates in (("", (first, None)), (", two updates", (first, second))):

        def add(k: TorchKernels, updates: tuple[Tensor, Tensor | None] = updates) -> Tensor:
            return k.add_to_streams(streams, weights, *updates)[0]

        yield Case(f"add_to_streams{note}", kernels, add, close, 0, 2 * streams.nbytes + first.nbytes)
        backward = methodcaller("add_to_streams_backward", grad, weights, *updates)
        yield Case(f"add_to_streams_backward{note}", kernels, backward, close, 0, grad.nbytes + 2 * first.nbytes)


def _pooling_cases(
    kernels: TorchKernels, random: Callable[..., Tensor], tokens: int, hidden: int, count: int
) -> Iterator[Case]:
    close, definition = tolerance_of(kernels), TorchKernels(kernels.recipe)
    last, grad, last_grad = (random(tokens, hidden) for _ in range(3))
    others, others_grad = (random(tokens, count * hidden) for _ in range(2))
    query = random(hidden, dtype=torch.float32) / hidden**0.5
    for note, inputs, given in (("", (last, others), (last_grad, others_grad)), (", alone", (last, None), (None,) * 2)):
        moved = sum(x.nbytes for x in (*inputs, grad) if x is not None)
        yield Case(f"pool_streams{note}", kernels, methodcaller("pool_streams", *inputs, query, 1e-5), close, 0, moved)
        statistics = definition.pool_streams(last, inputs[1], query, 1e-5)[1]
        backward = methodcaller("pool_streams_backward", grad, *inputs, query, statistics, *given)
        yield Case(f"pool_streams_backward{note}", kernels, backward, close, 0, 3 * moved)
