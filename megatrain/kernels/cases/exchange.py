"""The cases of `definitions/exchange.py`: a rank's tokens on their way to one of three nodes, and through it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.exchange import RANK_VISITS
from megatrain.kernels.groups import sort_by_expert
from megatrain.kernels.messages import empty_message
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.kernels.torch_private import is_traced
from megatrain.spec.sizes import TILE

NODES, NODE_SIZE = 3, 2


def exchange_cases(
    kernels: TorchKernels, device: torch.device, tokens: int, hidden: int, experts: int, top_k: int
) -> Iterator[Case]:
    """Each rank has so many `experts`. These operations only count and copy, so they must be exact."""
    random, generator = random_inputs(kernels, device)
    definition, ranks = TorchKernels(kernels.recipe, kernels.power_of_two), NODES * NODE_SIZE
    expert_ids = torch.randint(ranks * experts, (tokens, top_k), device=device, generator=generator)

    def count(k: TorchKernels) -> Tensor:
        counts = expert_ids.new_empty((ranks, RANK_VISITS + NODE_SIZE), dtype=torch.int32)
        k.count_visits(counts, expert_ids, experts)
        return counts

    yield Case("count_visits", kernels, count, 0.0, 0, expert_ids.nbytes)

    token_rows = kernels.cast(random(tokens, hidden), kernels.recipe.activations).rows
    assert token_rows is not None
    codes, scales, *_ = kernels.keep(token_rows)
    fields = [x for x in (codes, scales, random(tokens, top_k, dtype=torch.float32), expert_ids) if x is not None]
    inbox = empty_message(fields, tokens)
    for out, field in zip(inbox.fields, fields, strict=True):
        out.copy_(field)
    weights, ids = inbox.fields[-2:]

    # The middle node spreads these rows, so some ids lie before its experts and some after.
    first, visits = NODE_SIZE * experts, count(definition)[NODE_SIZE : NODE_SIZE + 1, RANK_VISITS:]
    yield Case("place_visits", kernels, lambda k: k.place_visits(ids, first, experts, visits), 0.0, 0, 3 * ids.nbytes)
    yield Case("own_choices", kernels, lambda k: k.own_choices(ids, weights, first, experts), 0.0, 0, 5 * ids.nbytes)

    row_of_slot = definition.place_visits(ids, first, experts, visits)
    rows = tokens if is_traced(visits) else int(visits.sum())
    moved = (tokens + rows) * inbox.data.shape[1]
    yield Case("pack", kernels, lambda k: k.pack(fields, row_of_slot, rows).fields, 0.0, 0, moved)

    groups = sort_by_expert(definition.own_choices(ids, weights, first, experts)[0], experts, ids.numel(), TILE)
    arrived = QuantizedTensor(inbox.fields[0], None if scales is None else inbox.fields[1], token_rows.format)

    def permute(k: TorchKernels) -> tuple[Operand, Operand]:
        return k.permute(arrived, groups), k.permute(arrived, groups, True, True)

    yield Case("permute, from a message", kernels, permute, 0.0, 0, 3 * moved, groups)
