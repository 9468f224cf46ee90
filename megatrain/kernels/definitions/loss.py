"""The cross-entropy of one chunk of logits, and its gradient, defined in plain torch.

A token's loss is weight * (cross-entropy + z_weight * lse²), where lse is the log of the sum of its exponentiated
logits. The second term is the z-loss, which keeps the logits from drifting away from zero together.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.matmul import compute_dtype

Gather = Callable[[Tensor], Tensor]
"""Stacks a small tensor from all the ranks that share the vocabulary."""


class LossDefinitions(LinearDefinitions):
    """`precision/head.py` puts these between the head's GEMMs."""

    def cross_entropy(
        self,
        scores: Tensor,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        z_weight: Tensor,
        gather: Gather | None = None,
        out: Tensor | None = None,
    ) -> Tensor | None:
        """Scores FP32 `logits` [n, V], which it may overwrite. Given the tokens' `weights`, it returns their gradient.

        `scores` [n, 3] gets each token's cross-entropy, 1 if its target has the largest logit, and lse². All three are
        0 for a target of -1, which is ignored or lies in another rank's part of the vocabulary. The gradient is
        written to `out` if that is given, which must be contiguous and in the dtype of unquantised activations.
        """
        stats = self.softmax_stats(logits, targets)
        shards = stats[None] if gather is None else gather(stats)
        found, rivals, sums = stats[:, 0], shards[..., 1], shards[..., 2]
        lse = (shards[..., :2].amax(2) + sums.log()).logsumexp(0)
        torch.stack([lse - found, found > rivals.amax(0), lse.square()], 1, out=scores)
        scores.masked_fill_(targets[:, None] < 0, 0)
        return None if weights is None else self.softmax_gradient(logits, stats, targets, lse, weights, z_weight, out)

    def softmax_stats(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[n, 3]: the target's logit, the best other logit, and the sum of exp(logit - the larger of these two).

        A target that is not among the columns is -1, and its logit is -inf. FP32 `logits` [n, V] is scratch space from
        here on, to be passed to `softmax_gradient`.
        """
        index, absent = targets.clamp_min(0)[:, None], targets[:, None] < 0
        found = logits.gather(1, index)
        rival = logits.scatter_(1, index, torch.where(absent, found, -torch.inf)).amax(1, keepdim=True)
        total = logits.scatter_(1, index, found).sub_(torch.maximum(found, rival)).exp_().sum(1, keepdim=True)
        return torch.cat([torch.where(absent, -torch.inf, found), rival, total], dim=1)

    def softmax_gradient(
        self,
        logits: Tensor,
        stats: Tensor,
        targets: Tensor,
        lse: Tensor,
        weights: Tensor,
        z_weight: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:
        """Each token's weight * (softmax * (1 + 2 * z_weight * lse) - one-hot). `lse` is over the whole vocabulary."""
        softmax_weights = weights * (1 + 2 * z_weight * lse)
        logits.mul_((softmax_weights * (stats[:, :2].amax(1) - lse).exp())[:, None])
        logits.scatter_add_(1, targets.clamp_min(0)[:, None], torch.where(targets < 0, 0.0, -weights)[:, None])
        if out is not None:
            return out.copy_(logits)
        grad = logits.to(self.dtype)
        return grad if compute_dtype(grad) == self.dtype else logits.copy_(grad)
