"""The output head with its cross-entropy loss, a chunk of tokens at a time, so that all logits never exist at once.

Both gradients are computed in forward, while a chunk's logits are at hand. Backward only scales them by the gradient of
the loss. Under tensor parallelism each rank has a shard of the vocabulary, and the ranks exchange three numbers a token
instead of their logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.matmul import compute_dtype, matmul_into
from megatrain.precision.layers import Linear
from megatrain.spec.sizes import HEAD_CHUNK_ON_CPU, HEAD_CHUNK_ON_GPU

Gather = Callable[[Tensor], Tensor]


def head_loss(
    hidden: Tensor, head: Linear, targets: Tensor, weights: Tensor, vocab_start: int = 0, gather: Gather | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The cross-entropy of `hidden` [T, d] against `targets` [T]. A target of -1 is ignored.

    Gives sum(weights * losses), which alone is differentiable; each token's loss; and 1.0 where the target has the
    largest logit. If `head` holds only the vocabulary's rows from `vocab_start`, `gather` stacks a small tensor [n, 3]
    from all shards. The three results then cover the targets in this shard, and add up over the shards.
    """
    hidden = hidden.to(head.precision.dtype)
    needs_grad = (hidden.requires_grad, head.weight.requires_grad) if torch.is_grad_enabled() else (False, False)
    return _HeadLoss.apply(hidden, head.weight, head, targets, weights.float(), vocab_start, gather, needs_grad)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        head: Linear,
        targets: Tensor,
        weights: Tensor,
        vocab_start: int,
        gather: Gather | None,
        needs_grad: tuple[bool, bool],
    ) -> tuple[Tensor, Tensor, Tensor]:
        needs_dgrad, needs_wgrad = needs_grad
        kernels, dtype = head.precision.plain_kernels, compute_dtype(hidden)
        matrix = head.dequantized(dtype)  # [V, d]
        tokens, vocab = hidden.shape[0], matrix.shape[0]
        in_shard = (targets >= vocab_start) & (targets < vocab_start + vocab)
        columns = torch.where(in_shard, targets - vocab_start, -1)
        weights = torch.where(targets < 0, 0.0, weights)

        chunk = HEAD_CHUNK_ON_CPU if hidden.is_cpu else HEAD_CHUNK_ON_GPU
        scratch = hidden.new_empty((min(chunk, tokens), vocab), dtype=torch.float32)
        losses, correct = weights.new_empty(tokens), weights.new_empty(tokens)
        hidden_grad = hidden.new_empty(hidden.shape) if needs_dgrad else None
        weight_grad = None
        if needs_wgrad:  # the first chunk overwrites it, if there is one
            weight_grad = weight.new_empty(weight.shape) if tokens else weight.new_zeros(weight.shape)
        for start in range(0, tokens, chunk):
            rows = slice(start, start + chunk)
            x = hidden[rows].to(dtype)
            logits = matmul_into(scratch[: x.shape[0]], x, matrix.T)
            stats = kernels.softmax_stats(logits, columns[rows])
            shards = stats[None] if gather is None else gather(stats)
            # `stats` has the target's logit, the best other logit, and the sum of exp(logit - the larger of those).
            lse = (shards[..., :2].amax(2) + shards[..., 2].log()).logsumexp(0)
            losses[rows] = torch.where(in_shard[rows], lse - stats[:, 0], 0.0)
            correct[rows] = stats[:, 0] > shards[..., 1].amax(0)
            if needs_dgrad or needs_wgrad:
                grad = kernels.softmax_gradient(logits, stats, columns[rows], lse, weights[rows]).to(dtype)
            if hidden_grad is not None:
                matmul_into(hidden_grad[rows], grad, matrix)
            if weight_grad is not None:
                matmul_into(weight_grad, grad.T, x, accumulate=start > 0)
        if gather is None:  # a target beyond the vocabulary must not pass for an ignored one
            losses.masked_fill_(~in_shard & (targets >= 0), torch.nan)

        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.precision, ctx.weight = head.precision, weight
        ctx.mark_non_differentiable(losses, correct)
        return (weights * losses).sum(), losses, correct

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors

        def wgrad(out: Tensor, accumulate: bool) -> None:
            if accumulate:
                out.addcmul_(weight_grad, factor)
            else:
                torch.mul(weight_grad, factor, out=out)

        return (
            None if hidden_grad is None else (hidden_grad.float() * factor).to(hidden_grad.dtype),
            None if weight_grad is None else ctx.precision.deliver_gradient(ctx.weight, wgrad),
            *[None] * 6,
        )
