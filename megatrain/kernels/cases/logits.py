"""Makes random inputs for `definitions/logits.py`, on which each back end is checked against that definition."""

from collections.abc import Iterator

import torch

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels

HEADS, HEAD_SIZE, LONGEST, DOCUMENT_LENGTH = 2, 192, 100, 70


def logit_cases(kernels: TorchKernels, device: torch.device, tokens: int) -> Iterator[Case]:
    """One sequence, with DeepSeek-V3's head size."""
    random, length = random_inputs(kernels, device)[0], min(tokens, LONGEST)
    q, k = (random(1, length, HEADS, HEAD_SIZE).transpose(1, 2) for _ in range(2))
    documents = torch.arange(length, device=device)[None] // DOCUMENT_LENGTH
    tolerance, size = tolerance_of(kernels), q.nbytes + k.nbytes
    yield Case("largest logits", kernels, lambda each: each.largest_logits(q, k, documents), tolerance, 0, size)
    at = torch.arange(length, device=device)[length // 2 :]
    some = q[:, :, length // 2 :], k, documents, at
    yield Case("largest logits of some queries", kernels, lambda each: each.largest_logits(*some), tolerance, 0, size)
