"""Makes the random inputs on which the kernels for the token embedding's lookup and gradient are checked and timed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs
from megatrain.kernels.definitions import TorchKernels

VOCABULARY = 1024


def embedding_cases(kernels: TorchKernels, device: torch.device, tokens: int, hidden: int) -> Iterator[Case]:
    """As in text, a few ids are frequent and most are rare."""
    random, generator = random_inputs(kernels, device)
    table, rows = random(VOCABULARY, hidden, dtype=torch.float32), random(tokens, hidden)
    draw = torch.rand(tokens, device=device, generator=generator)
    ids = VOCABULARY - 1 - (draw**4 * (VOCABULARY - 1)).long()

    def add_rows(k: TorchKernels) -> Tensor:
        total = table.clone()
        k.add_rows(total, ids, rows)
        return total

    yield Case("look_up", kernels, lambda k: k.look_up(table, ids), 0.0, 0, rows.nbytes + 4 * rows.numel())
    yield Case("add_rows", kernels, add_rows, 1e-5, 0, rows.nbytes + 4 * table.nbytes)
