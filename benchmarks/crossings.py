"""Counts what DeepSeek-V3's expert exchange sends over the network and inside nodes: `python -m benchmarks.crossings`.

One MoE layer runs forward and backward on 64 Gloo ranks, in nodes of 8, and every all-to-all is intercepted. The
router, a token's width and the `fp8` recipe are V3's. The router's weights and the tokens are random, and the experts
are narrow, which changes no message. Each rank has only a few tokens, so bytes are scaled to a micro-batch of 4,096.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.config import Config, load_config
from megatrain.model.builder import Builder
from megatrain.model.router import Router
from megatrain.parallel.expert import AllToAllExchange
from megatrain.parallel.mesh import Axis
from megatrain.parallel.routes import ExpertGroup
from megatrain.precision import Linear, Precision, routed_experts
from megatrain.spec.costs import Workload
from megatrain.spec.layers.moe import MoESpec
from megatrain.spec.routing import relays_in_node
from tests.ranks import run_ranks

MICRO_BATCH_TOKENS = 4096
EXPERT_WIDTH = 2
TRANSFERS = 4
"""In a block: tokens, sums, and the gradients of both."""


def count_on_rank(config: Config, tokens: int, node_size: int) -> list[Counter[str]]:
    """This rank's rows of tokens and its bytes, by where they go: with one hop, and then with two."""
    model, rank, ranks = config.model, dist.get_rank(), dist.get_world_size()
    precision = Precision(config.precision, torch.device("cpu"))
    width, experts = model.hidden_size, model.n_routed_experts // ranks
    parameters = {parameter.name: parameter for parameter in MoESpec(model, 0).parameters()}
    router = Router(model, Builder(parameters, precision, 0).under("gate")).requires_grad_(False)
    router.weight.normal_(0, width**-0.5, generator=torch.Generator().manual_seed(ranks))
    router.e_score_correction_bias.zero_()
    layers = Linear(width, 2 * EXPERT_WIDTH, precision, experts), Linear(EXPERT_WIDTH, width, precision, experts)
    for layer in layers:
        layer.requires_grad_(False).weight.zero_()
    x = torch.randn(tokens, width, generator=torch.Generator().manual_seed(rank)).to(precision.dtype)
    routing_weights, routing = router(x)

    found = []
    for relays in (1, relays_in_node(ranks, node_size)):
        group, sent = ExpertGroup(Axis(rank, ranks, dist.group.WORLD), relays, experts), Counter[str]()
        with mock.patch.object(dist, "all_to_all_single", _counting(sent, node_size, width)):
            exchange = AllToAllExchange(group, precision, x.requires_grad_(), routing.expert_ids, routing_weights)
            exchange.run_experts(lambda x, ids, weights, n: routed_experts(x, ids, weights, *layers, n))
            exchange.combine().sum().backward()
        found.append(sent)
    return found


def _counting(sent: Counter[str], node_size: int, width: int) -> Callable[..., Any]:
    """`all_to_all_single`, which also adds up in `sent` what leaves this rank. The counts' few bytes are left out."""
    all_to_all, rank = dist.all_to_all_single, dist.get_rank()

    def counted(
        inbox: Tensor, message: Tensor, received: Any = None, rows_to: Any = (), *rest: Any, **keys: Any
    ) -> Any:
        for peer, rows in enumerate(rows_to):
            if peer != rank:
                where = "node" if peer // node_size == rank // node_size else "network"
                sent[f"{where} bytes"] += rows * message.shape[1] * message.itemsize
                sent[f"{where} rows"] += rows * (message.shape[1] >= width)  # not the routing weights' gradients
        return all_to_all(inbox, message, received, rows_to or None, *rest, **keys)

    return counted


def planned_megabytes(config: Config, ranks: int, node_size: int) -> tuple[float, float]:
    """What the planner expects over the network and inside the node, for one block and micro-batch."""
    tokens, recipe = MICRO_BATCH_TOKENS, config.precision.formats
    work = Workload(tokens, tokens, recipe, tp=1, ep=ranks, recompute="none", node_size=node_size)
    sent = MoESpec(config.model, 0).expert_exchange(work)
    total = (sent.tokens + 2 * sent.outputs + sent.output_gradients + sent.routing_gradients) / 1e6
    return total * sent.network_share, total * (1 - sent.network_share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ep", type=int, default=64, help="ranks to start")
    parser.add_argument("--node-size", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="on each rank")
    options = parser.parse_args()
    config = load_config(["deepseek-v3", "precision.recipe=fp8", "precision.backend=torch"])
    if config.model.n_routed_experts % options.ep:
        parser.error(f"--ep must divide the {config.model.n_routed_experts} experts")
    by_rank = run_ranks(options.ep, count_on_rank, config, options.tokens, options.node_size)

    tokens = options.ep * options.tokens
    print("| Exchange | Network crossings a token | Network, MB a block | In the node, MB a block |\n|---|--:|--:|--:|")
    for name, counts in zip(("To each rank", "To each node"), zip(*by_rank, strict=True), strict=True):
        sent = sum(counts, Counter[str]())
        network, node = (sent[f"{where} bytes"] / tokens * MICRO_BATCH_TOKENS / 1e6 for where in ("network", "node"))
        print(f"| {name} | {sent['network rows'] / TRANSFERS / tokens:.2f} | {network:,.0f} | {node:,.0f} |")
    network, node = planned_megabytes(config, options.ep, options.node_size)
    print(f"\nThe planner expects {network:,.0f} MB over the network and {node:,.0f} MB in the node.")


if __name__ == "__main__":
    main()
