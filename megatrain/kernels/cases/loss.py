"""Makes the random inputs on which the kernels for the head's cross-entropy are checked and timed."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.loss import Gather

MOST_LOGITS = 1 << 25
"""A large vocabulary is tried on fewer tokens, since each token has a program of its own."""


def loss_cases(kernels: TorchKernels, device: torch.device, tokens: int, vocabulary: int) -> Iterator[Case]:
    """The cross-entropy with a z-loss, of a whole vocabulary and of one rank's part."""
    random, _ = random_inputs(kernels, device)
    tokens = min(tokens, MOST_LOGITS // vocabulary)
    logits, weights = random(tokens, vocabulary, dtype=torch.float32), random(tokens, dtype=torch.float32).abs()
    targets = -7 * torch.arange(tokens, device=device) % (vocabulary + 1) - 1  # -1 first, then from the last column
    z_weight = weights.new_full((), 0.05)  # large enough to show

    def run(gather: Gather | None, k: TorchKernels) -> tuple[Tensor | None, ...]:
        scores = logits.new_empty(tokens, 3)
        grad = logits.new_empty(logits.shape, dtype=k.dtype)
        k.cross_entropy(scores, logits.clone(), targets, weights, z_weight, gather, grad)
        return *scores.unbind(1), grad

    def beside_another_rank(stats: Tensor) -> Tensor:
        return torch.stack([stats, stats.roll(1, 0)])

    close, moved = tolerance_of(kernels), 3 * logits.nbytes + logits.numel() * kernels.dtype.itemsize  # with the clone
    yield Case("cross_entropy", kernels, partial(run, None), close, 0, moved)
    in_two_passes = partial(run, beside_another_rank)
    yield Case("softmax_stats, softmax_gradient", kernels, in_two_passes, close, 0, moved + logits.nbytes)
