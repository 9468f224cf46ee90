"""Quantile balancing, from Kimi K3: each router bias is set to the value that would have given its expert a fair load.

Let α be a token's best score, with the bias, among the experts that it did not choose. An expert with the score s wins
that token if its bias is above its *shortfall* α − s. So for a share k / E of the tokens, the bias must be that
quantile of its shortfalls over the global batch. Only differences between biases count, so their mean is taken off.

Each rank counts its tokens' shortfalls in a histogram for each expert. The counts are integers, so their sum over the
ranks is exact in any order. Within a bin, the quantile is interpolated.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.model import Model
from megatrain.model.block import BlockState
from megatrain.model.router import Routing
from megatrain.parallel.mesh import Axis

BINS = 1000


class QuantileBalance:
    """Has the routers that train hand out their scores, and sets their biases. `stage` has the ranks that hold them."""

    def __init__(self, model: Model, stage: Axis, device: torch.device) -> None:
        routers = {block: router for block, router in model.routers() if router.weight.requires_grad}
        self.routers, self.stage = list(routers.values()), stage
        shape = len(routers), BINS, model.config.n_routed_experts
        self.histograms = torch.zeros(shape, dtype=torch.int32, device=device)
        """Of this rank's tokens, since they were last zeroed."""
        for number, (block, router) in enumerate(routers.items()):
            router.gives_scores = True
            # After the whole block, so that neither recomputation nor compiled code sees the counting.
            model.layers[str(block)].register_forward_hook(partial(self._count, number))

    def _count(self, number: int, _block: Any, _inputs: Any, state: BlockState) -> None:
        if state.routing is not None and state.routing.padding is not None:
            count_shortfalls(self.histograms[number], state.routing, self.routers[number].e_score_correction_bias)

    def step(self, moves: Tensor) -> None:
        """All ranks call this together, after the last micro-batch. Unless the boolean `moves` is set, biases stay."""
        if self.routers and self.stage.size > 1:
            dist.all_reduce(self.histograms, group=self.stage.group)
        for router, histogram in zip(self.routers, self.histograms, strict=True):
            bias = router.e_score_correction_bias
            bias.copy_(torch.where(moves, balancing_bias(histogram, bias, router.rule.top_k), bias))


def count_shortfalls(histogram: Tensor, routing: Routing, bias: Tensor) -> None:
    """Adds the real tokens to `histogram` [BINS, E]. The first and last bin also take what lies beyond them."""
    scores, padding = routing.scores, routing.padding
    assert scores is not None and padding is not None
    best_unchosen = (scores + bias).scatter_(1, routing.expert_ids, -torch.inf).amax(1, keepdim=True)
    lowest, bin_width = _bins(bias)
    places = (best_unchosen - scores).sub_(lowest).div_(bin_width)
    bins = places.nan_to_num_().clamp_(0, BINS - 1).long()  # a step with a NaN is skipped
    histogram.scatter_add_(0, bins, (~padding).int().reshape(-1, 1).expand_as(bins))


def balancing_bias(histogram: Tensor, bias: Tensor, top_k: int) -> Tensor:
    """The next bias [E], from the global batch's histogram under `bias`. Without a token it stays as it is."""
    running = histogram.cumsum(0)
    fair_load = running[-1:].double() * top_k / len(bias)
    full_bins = (running <= fair_load).sum(0, keepdim=True).clamp_max_(BINS - 1)
    in_next_bin = histogram.gather(0, full_bins)
    places = (full_bins + 1 - (running.gather(0, full_bins) - fair_load) / in_next_bin)[0]
    return torch.where(running[-1] > 0, (places - places.mean()) * _bins(bias)[1], bias).to(bias.dtype)


def _bins(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where the first bin starts, and the width of each. They cover every shortfall of scores between 0 and 1."""
    least, most = bias.aminmax()
    return least - 1, (most - least + 2) / BINS
