"""Computes a rank's part of the gradient norm, for clipping and for the guard against spikes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain.parallel.shards import Shard

SUMMED_AT_ONCE = 1 << 18


def sum_of_squares(shards: Sequence[Shard]) -> Tensor | float:
    """This rank's part of the squared norm. Only primary shards count, so the ranks' parts add up to the whole."""
    grads = [shard.grad for shard in shards if shard.primary and shard.grad is not None and len(shard.grad)]
    if not grads:
        return 0.0
    if grads[0].is_cuda:
        return torch.stack(torch._foreach_norm(grads)).double().square().sum()
    # The CPU's norm adds in one long FP32 chain, which is off by a percent at 10⁸ elements.
    chunks = (chunk for grad in grads for chunk in grad.split(SUMMED_AT_ONCE))
    return torch.stack([(chunk * chunk).sum() for chunk in chunks]).double().sum()
