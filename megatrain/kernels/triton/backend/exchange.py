"""Launches the kernels that sort and pack tokens for their experts' ranks, for `definitions/exchange.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from megatrain.kernels.definitions.exchange import RANK_VISITS
from megatrain.kernels.messages import RowMessage, empty_message
from megatrain.kernels.triton.backend.linear import LinearLaunches
from megatrain.kernels.triton.launch import launch

SLOTS_AT_ONCE = 4096
"""In a block of the kernels that read experts' ids."""


class ExchangeLaunches(LinearLaunches):
    def count_visits(self, out: Tensor, expert_ids: Tensor, experts_per_rank: int) -> None:
        sizes = {"experts": experts_per_rank, "node_size": out.shape[1] - RANK_VISITS, **_slot_blocks(expert_ids)}
        launch("count_visits", (out.shape[0],), {"IDS": expert_ids}, {"OUT": out}, **sizes)

    def place_visits(self, expert_ids: Tensor, first_expert: int, experts_per_peer: int, visits: Tensor) -> Tensor:
        row_of_slot = expert_ids.new_empty(expert_ids.shape, dtype=torch.int64)
        parts, peers = visits.shape
        reads, writes = {"IDS": expert_ids, "VISITS": visits}, {"ROW_OF_SLOT": row_of_slot}
        sizes = {"first": first_expert, "experts": experts_per_peer, "parts": parts, **_slot_blocks(expert_ids)}
        if expert_ids.shape[0] > 0:
            launch("place_visits", (peers,), reads, writes, **sizes)
        return row_of_slot

    def pack(self, fields: Sequence[Tensor], row_of_slot: Tensor, rows: int) -> RowMessage:
        message = empty_message(fields, rows)
        tokens, top_k = row_of_slot.shape
        reads, writes, sizes = {"ROW_OF_SLOT": row_of_slot}, {}, {"T": tokens, "TOP_K": top_k}
        for name, field, out in zip("ABCD"[: len(fields)], fields, message.fields, strict=True):
            reads[name], writes[f"{name}_OUT"], sizes[f"{name}_N"] = field, out, field.shape[1]
        height, width = 32, 512 // fields[0].itemsize
        sizes |= {"ROW_BYTES": message.data.shape[1], "HEIGHT": height, "WIDTH": width, "num_warps": 8}
        launch("pack", (cdiv(tokens, height), cdiv(sizes["A_N"], width)), reads, writes, **sizes)
        return message

    def own_choices(
        self, expert_ids: Tensor, routing_weights: Tensor, first_expert: int, experts: int
    ) -> tuple[Tensor, Tensor]:
        own_ids = expert_ids.new_empty(expert_ids.shape, dtype=torch.int64)
        own_weights = routing_weights.new_empty(routing_weights.shape)
        reads, writes = (
            {"IDS": expert_ids, "WEIGHTS": routing_weights},
            {"OWN_IDS": own_ids, "OWN_WEIGHTS": own_weights},
        )
        sizes = {"first": first_expert, "experts": experts, **_slot_blocks(expert_ids)}
        launch("own_choices", (cdiv(sizes["T"], sizes["HEIGHT"]),), reads, writes, **sizes)
        return own_ids, own_weights


def _slot_blocks(expert_ids: Tensor) -> dict[str, int]:
    """The sizes by which a kernel goes through `expert_ids` [T, K], in blocks of whole tokens."""
    tokens, top_k = expert_ids.shape
    width = next_power_of_2(top_k)
    return {"T": tokens, "TOP_K": top_k, "HEIGHT": min(512, SLOTS_AT_ONCE // width), "WIDTH": width, "num_warps": 8}
