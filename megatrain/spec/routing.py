"""How many ranks and nodes a token visits under expert parallelism, which sets the size of the all-to-alls.

No formula says how group-limited routing spreads a token's choices over the groups that it keeps. So this samples
tokens, with a fixed seed, whose router scores are independent and identically distributed.
"""

import random
from functools import lru_cache
from heapq import nlargest

from megatrain.schema.model import ModelConfig

MOST_TOKENS, MOST_SCORES = 8000, 200_000
"""Limits on the sample."""


def relays_in_node(ep: int, node_size: int) -> int:
    """An expert group's ranks in each node, if its tokens go to a node first and are spread there; otherwise 1.

    Two hops need a group that is several whole nodes.
    """
    return node_size if node_size < ep and ep % node_size == 0 else 1


@lru_cache
def ranks_visited(model: ModelConfig, ep: int) -> float:
    """The mean number of the `ep` ranks that hold one or more of a token's experts. It serves for nodes too."""
    if ep == 1:
        return 1.0
    choices, experts_per_rank = _sample_choices(model), model.n_routed_experts // ep
    return sum(len({expert // experts_per_rank for expert in chosen}) for chosen in choices) / len(choices)


@lru_cache(4)
def _sample_choices(model: ModelConfig) -> list[list[int]]:
    """The experts that each sampled token chooses."""
    draw, experts = random.Random(0).random, model.n_routed_experts
    group_size = experts // model.n_group
    best = 1 if model.scoring_func == "softmax" else 2  # a group ranks by the sum of this many of its scores
    choices = []
    for _ in range(min(MOST_TOKENS, MOST_SCORES // experts)):
        scores = [draw() for _ in range(experts)]
        starts = range(0, experts, group_size)
        groups = [(sum(sorted(scores[start : start + group_size])[-best:]), start) for start in starts]
        kept = nlargest(model.topk_group, groups)
        allowed = [expert for _, start in kept for expert in range(start, start + group_size)]
        choices.append(sorted(allowed, key=scores.__getitem__)[-model.num_experts_per_tok :])
    return choices
