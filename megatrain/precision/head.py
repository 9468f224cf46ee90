"""The output head with its cross-entropy loss, a chunk of tokens at a time, so that all logits never exist at once.

Both gradients are computed in forward, while a chunk's logits are at hand. Backward only scales them by the gradient of
the loss. Under tensor parallelism each rank has a shard of the vocabulary, and the ranks exchange three numbers a token
instead of their logits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.definitions.loss import Gather
from megatrain.kernels.matmul import compute_dtype, matmul_into
from megatrain.precision.layers import Linear
from megatrain.spec.sizes import HEAD_CHUNK_ON_CPU, HEAD_CHUNK_ON_GPU


class HeadLoss(NamedTuple):
    """What `head_loss` gives. All but `total` have one FP32 value for each token, which is 0 if it is ignored."""

    total: Tensor
    """sum(weights * (losses + z_weight * z_losses)). It alone is differentiable."""
    losses: Tensor
    """The cross-entropy."""
    correct: Tensor
    """1 where the target has the largest logit."""
    z_losses: Tensor
    """The square of the logits' logsumexp."""


def head_loss(
    hidden: Tensor,
    head: Linear,
    targets: Tensor,
    weights: Tensor,
    vocab_start: int = 0,
    gather: Gather | None = None,
    z_weight: float = 0.0,
) -> HeadLoss:
    """The cross-entropy of `hidden` [T, d] against `targets` [T], with a z-loss. A target of -1 is ignored.

    If `head` holds only the vocabulary's rows from `vocab_start`, `gather` stacks a small tensor [n, 3] from all
    shards. The results then cover the targets in this shard, and add up over the shards.
    """
    hidden = hidden.to(head.precision.dtype)
    needs_grad = (hidden.requires_grad, head.weight.requires_grad) if torch.is_grad_enabled() else (False, False)
    total, scores = _ChunkedHead.apply(
        hidden, head.weight, head, targets, weights.float(), vocab_start, gather, z_weight, needs_grad
    )
    return HeadLoss(total, *scores.unbind(1))


class _ChunkedHead(torch.autograd.Function):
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
        z_weight: float,
        needs_grad: tuple[bool, bool],
    ) -> tuple[Tensor, Tensor]:
        needs_dgrad, needs_wgrad = needs_grad
        kernels, dtype = head.precision.plain_kernels, compute_dtype(hidden)
        matrix = head.dequantized(dtype)  # [V, d]
        # A CPU's GEMMs with FP32 results need FP32 operands. The weight is widened once for all chunks.
        widened = hidden.is_cpu and hidden.dtype == torch.bfloat16
        wide_matrix = matrix.float() if widened else matrix
        tokens, vocab = hidden.shape[0], matrix.shape[0]
        in_shard = (targets >= vocab_start) & (targets < vocab_start + vocab)
        columns = torch.where(in_shard, targets - vocab_start, -1)
        weights = torch.where(targets < 0, 0.0, weights)

        chunk = HEAD_CHUNK_ON_CPU if hidden.is_cpu else HEAD_CHUNK_ON_GPU
        scratch = hidden.new_empty((min(chunk, tokens), vocab), dtype=torch.float32)
        scores, z_weight_on_device = weights.new_empty(tokens, 3), weights.new_full((), z_weight)
        hidden_grad = hidden.new_empty(hidden.shape) if needs_dgrad else None
        weight_grad = None
        if needs_wgrad:  # the first chunk overwrites it, if there is one
            weight_grad = weight.new_empty(weight.shape) if tokens else weight.new_zeros(weight.shape)
        # BF16 gradients of two chunks are multiplied together, which halves the passes over the weight's FP32 gradient.
        in_pairs = any(needs_grad) and not hidden.is_cpu and dtype != torch.float32
        span = 2 * chunk if in_pairs else chunk
        pair = hidden.new_empty(min(span, tokens), vocab) if in_pairs else None

        def score(x: Tensor, start: int, out: Tensor | None) -> Tensor | None:
            """Scores the chunk x, whose first token is `start`. Returns its logits' gradient, if one is needed."""
            rows = slice(start, start + chunk)
            logits = matmul_into(scratch[: x.shape[0]], x, wide_matrix.T, widened=widened)
            wanted = weights[rows] if any(needs_grad) else None
            return kernels.cross_entropy(scores[rows], logits, columns[rows], wanted, z_weight_on_device, gather, out)

        for start in range(0, tokens, span):
            rows = slice(start, start + span)
            x = hidden[rows].to(dtype)
            if pair is None:
                grad = score(x, start, None)
            else:
                grad = pair[: x.shape[0]]
                for offset in range(0, x.shape[0], chunk):
                    score(x[offset : offset + chunk], start + offset, grad[offset : offset + chunk])
            if grad is None:
                continue
            grad = grad.to(dtype)
            if hidden_grad is not None:
                matmul_into(hidden_grad[rows], grad, matrix)
            if weight_grad is not None:
                if widened and grad.dtype != torch.float32:
                    grad = scratch[: x.shape[0]].copy_(grad)
                matmul_into(weight_grad, grad.T, x, accumulate=start > 0, widened=widened)
        losses, _, z_losses = scores.unbind(1)
        if gather is None:  # a target beyond the vocabulary must not pass for an ignored one
            losses.masked_fill_(~in_shard & (targets >= 0), torch.nan)

        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.precision, ctx.weight = head.precision, weight
        ctx.mark_non_differentiable(scores)
        ctx.set_materialize_grads(False)
        return (weights * (losses.add(z_losses, alpha=z_weight) if z_weight else losses)).sum(), scores

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        if hidden_grad is not None:  # with a dimension, the factor stays FP32, and the product is rounded once
            hidden_grad = torch.mul(hidden_grad, factor.view(1), out=torch.empty_like(hidden_grad))

        def wgrad(out: Tensor, accumulate: bool) -> None:
            if accumulate:
                out.addcmul_(weight_grad, factor)
            else:
                torch.mul(weight_grad, factor, out=out)

        return (
            hidden_grad,
            None if weight_grad is None else ctx.precision.deliver_gradient(ctx.weight, wgrad),
            *[None] * 7,
        )
