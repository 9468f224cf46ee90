"""Stands in for the counts that the expert exchange reads on the host, where tensors have no values."""

from megatrain.parallel.routes import ExpertGroup, Hop, Sizes
from megatrain.schema.model import ModelConfig
from megatrain.spec.routing import ranks_visited


def even_sizes(model: ModelConfig, tokens: int, group: ExpertGroup) -> Sizes:
    """What `read_sizes` would give under routing so even that each rank receives what it sends."""
    ranks, nodes = group.ep.size, group.ep.size // group.relays

    def hop(peers: slice, peer_count: int, visits: float) -> Hop:
        rows = [max(1, round(tokens * visits / peer_count))] * peer_count
        return Hop.among(peers, ranks, rows, rows)

    hops = [hop(group.network_peers, nodes, ranks_visited(model, nodes))]
    if group.relays > 1:
        hops.append(hop(group.node_peers, group.relays, ranks_visited(model, ranks)))
    return Sizes(hops, tokens * model.num_experts_per_tok)
