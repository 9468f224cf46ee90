"""Makes the random inputs on which the kernels for gathered weights and merged wgrads are checked and timed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.weights import WgradOperands
from megatrain.kernels.groups import sort_by_expert
from megatrain.spec.sizes import MOST_MERGED_WGRADS, TILE


def weight_cases(
    kernels: TorchKernels, device: torch.device, tokens: int, hidden: int, width: int, experts: int
) -> Iterator[Case]:
    """For the experts' weights [hidden, width]."""
    random, generator = random_inputs(kernels, device)
    master = random(experts, hidden, width, dtype=torch.float32)
    if kernels.quantized:
        cast: Any = kernels.cast_weight(master, not kernels.recipe.weights.is_square)
        rows = kernels.keep(cast.rows)
        columns = None if kernels.recipe.weights.is_square else kernels.keep(cast.columns)
        if columns is not None:  # as they are gathered
            columns = columns._replace(data=columns.data.contiguous())
        moved = 2 * master.numel()
        yield Case("weight_from_codes", kernels, lambda k: k.weight_from_codes(rows, columns, True), 0.0, 0, moved)
    if not kernels.merges_weight_gradients():
        return

    def micro_batch(number: int) -> WgradOperands:
        """Each has its own number of rows. The first leaves an expert without any."""
        slots = tokens + number * TILE // 2
        lowest = 1 if number == 0 and experts > 1 else 0
        expert_ids = torch.randint(lowest, experts, (slots, 1), device=device, generator=generator)
        groups = sort_by_expert(expert_ids, experts, slots, TILE)
        real = (groups.slot_of_row >= 0)[:, None]
        grad: Any = kernels.cast(random(len(real), hidden) * real, kernels.recipe.gradients, False, True)
        x: Any = kernels.cast(random(len(real), width) * real, kernels.recipe.activations, False, True)
        return WgradOperands(grad.columns, x.columns, groups)

    parts = [micro_batch(number) for number in range(MOST_MERGED_WGRADS)]
    so_far = master * (sum(len(part.groups.row_of_slot) for part in parts) / experts) ** 0.5  # as large as the sum

    def merged(k: TorchKernels, out: Tensor) -> Tensor:
        k.merged_weight_gradient(out, parts)
        return out

    yield Case(
        "merged_weight_gradient (experts)",
        kernels,
        lambda k: merged(k, so_far.clone()),
        tolerance_of(kernels),
        flops=2 * sum(len(part.groups.row_of_slot) for part in parts) * hidden * width,
        bytes=0,
        timed_call=lambda k: merged(k, so_far),
    )
