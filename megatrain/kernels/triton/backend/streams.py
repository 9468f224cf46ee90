"""Launches the kernels that weight and sum a token's streams, for `definitions/streams.py`.

The gates' projection is a torch GEMM. As in the router's, BF16 streams meet an FP32 weight as two BF16 terms.
"""

import torch
from torch import Tensor

from megatrain.kernels.definitions.streams import Gated, GateRule
from megatrain.kernels.matmul import matmul_into
from megatrain.kernels.triton import streams as kernels
from megatrain.kernels.triton.backend.linear import LinearLaunches, _next_power_of_two
from megatrain.kernels.triton.backend.routing import _ceil_div, _split
from megatrain.kernels.triton.launch import add_layer_kernels, launch

_POOLED_AT_ONCE = 8  # tokens that share a row of the query's gradient

add_layer_kernels(
    kernels.gate_streams,
    kernels.gate_streams_backward,
    kernels.add_to_streams,
    kernels.add_to_streams_backward,
    kernels.pool_streams,
    kernels.pool_streams_backward,
)


class StreamLaunches(LinearLaunches):
    """The operations on streams, each with its backward pass."""

    def gate_streams(self, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, rule: GateRule) -> Gated:
        (tokens, width), n, gates = streams.shape, rule.streams, weight.shape[0]
        if in_terms := streams.dtype == torch.bfloat16:
            products = matmul_into(weight.new_empty(tokens, 2 * gates), streams, _split(weight)[: 2 * gates].T)
        else:
            products = streams @ weight.T
        mixes, new = gates > n, weight.new_empty
        out = Gated(
            streams.new_empty(tokens, width // n),
            streams.new_empty(tokens, width) if mixes else None,
            new(tokens, n) if mixes else None,
            new(tokens, gates),
            new(tokens, 1),
            new(tokens, n, n) if mixes else None,
            new(tokens, 2 * rule.rounds - 1, n) if mixes else None,
        )
        reads = {"STREAMS": streams, "PRODUCTS": products, "BASE": base, "SCALE": scale}
        writes = dict(zip(("X", "MIXED", "POST", "PROJECTED", "RSTD", "MATRIX", "DIVISORS"), out, strict=True))
        numbers = {"rounds": rule.rounds, "eps": rule.eps, "norm_eps": rule.norm_eps, "G": gates, "IN_TERMS": in_terms}
        launch("gate_streams", (tokens,), reads, writes, **numbers, **_blocks(n, width))
        return out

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
        (tokens, width), gates, in_terms = streams.shape, weight.shape[0], streams.dtype == torch.bfloat16
        grad, product_grad = streams.new_empty(tokens, width), streams.new_empty(tokens, gates * (3 if in_terms else 1))
        small_grads = weight.new_empty(tokens, gates + scale.shape[0])
        reads = {"X_GRAD": x_grad, "MIXED_GRAD": mixed_grad, "POST_GRAD": post_grad, "STREAMS": streams, "BASE": base}
        reads |= {"SCALE": scale, "PROJECTED": projected, "RSTD": rstd, "MATRIX": matrix, "DIVISORS": divisors}
        writes = {"GRAD": grad, "PRODUCT_GRAD": product_grad, "SMALL_GRADS": small_grads}
        numbers = {"rounds": rule.rounds, "eps": rule.eps, "G": gates, "IN_TERMS": in_terms}
        launch("gate_streams_backward", (tokens,), reads, writes, **numbers, **_blocks(rule.streams, width))
        base_grad, scale_grad = small_grads[:, :gates].sum(0), small_grads[:, gates:].sum(0)
        grad = matmul_into(grad, product_grad, _split(weight) if in_terms else weight, accumulate=True)
        if not in_terms:
            return grad, product_grad.T @ streams, base_grad, scale_grad
        by_term = matmul_into(weight.new_empty(2 * gates, width), product_grad[:, gates:].T, streams)
        return grad, by_term[:gates] + by_term[gates:], base_grad, scale_grad

    def add_to_streams(
        self, streams: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        tokens, width = streams.shape
        total, sums = streams.new_empty(tokens, width), weights.new_empty(tokens)
        reads = {"STREAMS": streams, "WEIGHTS": weights, "FIRST": first, "SECOND": second}
        launch("add_to_streams", (tokens,), reads, {"OUT": total, "SUMS": sums}, **_blocks(weights.shape[1], width))
        return total, sums

    def add_to_streams_backward(
        self, grad: Tensor, weights: Tensor, first: Tensor, second: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (tokens, width), n = grad.shape, weights.shape[1]
        weights_grad, update_grad = weights.new_empty(tokens, n), first.new_empty(first.shape)
        reads = {"GRAD": grad, "WEIGHTS": weights, "FIRST": first, "SECOND": second}
        writes = {"WEIGHTS_GRAD": weights_grad, "UPDATE_GRAD": update_grad}
        launch("add_to_streams_backward", (tokens,), reads, writes, **_blocks(n, width))
        return weights_grad, update_grad

    def pool_streams(self, last: Tensor, others: Tensor | None, query: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        (tokens, width), numbers = last.shape, _whole_rows(last, others)
        pooled, statistics = last.new_empty(tokens, width), query.new_empty(tokens, 2, numbers["others"] + 1)
        reads, writes = {"LAST": last, "OTHERS": others, "QUERY": query}, {"OUT": pooled, "STATISTICS": statistics}
        launch("pool_streams", (tokens,), reads, writes, eps=eps, **numbers)
        return pooled, statistics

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
        (tokens, width), numbers = last.shape, _whole_rows(last, others)
        programs = _ceil_div(tokens, _POOLED_AT_ONCE)
        grads = last.new_empty(last.shape), None if others is None else others.new_empty(others.shape)
        query_grad_by_program = query.new_empty(programs, width)
        reads = {"GRAD": grad, "LAST": last, "OTHERS": others, "QUERY": query, "STATISTICS": statistics}
        reads |= {"GIVEN_LAST": last_grad, "GIVEN_OTHERS": others_grad}
        writes = {"LAST_GRAD": grads[0], "OTHERS_GRAD": grads[1], "QUERY_GRAD": query_grad_by_program}
        numbers |= {"T": tokens, "SPAN": max(16, _next_power_of_two(numbers["others"] + 1)), "HEIGHT": _POOLED_AT_ONCE}
        launch("pool_streams_backward", (programs,), reads, writes, **numbers)
        return *grads, query_grad_by_program.sum(0)


def _blocks(n: int, width: int) -> dict[str, int]:
    """For rows of n streams. Each thread gets 8 channels of every stream, so sums over streams stay in a thread."""
    channels = min(1024, _next_power_of_two(width // n))
    return {"N": n, "D": width // n, "SPAN": _next_power_of_two(n), "WIDTH": channels, "num_warps": 4}


def _whole_rows(last: Tensor, others: Tensor | None) -> dict[str, int]:
    width, block = last.shape[1], _next_power_of_two(last.shape[1])
    count = 0 if others is None else others.shape[1] // width
    return {"others": count, "D": width, "WIDTH": block, "num_warps": min(16, max(1, block // 256))}
