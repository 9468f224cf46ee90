"""The operations around the experts' all-to-all: counting a token's visits, giving each its row, and packing the rows.

A token *visits* each peer on which it chose one or more experts. A peer is a rank or a whole node, and holds a run of
consecutive experts. Each visit is one row of the message, and the rows are in order of peer, then of token. As in
`groups.py`, a table `row_of_slot` [T, K] leads from a token's choices to its rows, so `sum_rows` adds what comes back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.messages import RowMessage, empty_message

NODE_VISITS, CHOICES, RANK_VISITS = 0, 1, 2
"""The columns of what `count_visits` writes."""


class ExchangeDefinitions(LinearDefinitions):
    """Any input here may be a field of a message, and is then read where it lies."""

    def count_visits(self, out: Tensor, expert_ids: Tensor, experts_per_rank: int) -> None:
        """Writes in row r of `out` [ranks, 2 + ranks in a node] what rank r must know of `expert_ids` [T, K].

        That is how many tokens visit its node, how many choices fall on its experts, and how many tokens visit each
        rank of its node.
        """
        tokens, ranks, node_size = expert_ids.shape[0], out.shape[0], out.shape[1] - RANK_VISITS
        owners = (expert_ids // experts_per_rank).long()
        choices = owners.new_zeros(tokens, ranks).scatter_add_(1, owners, torch.ones_like(owners))
        visits = (choices > 0).view(tokens, ranks // node_size, node_size)
        out[:, NODE_VISITS] = visits.any(2).sum(0).repeat_interleave(node_size)
        out[:, CHOICES] = choices.sum(0)
        out[:, RANK_VISITS:] = visits.sum(0).repeat_interleave(node_size, 0)

    def place_visits(self, expert_ids: Tensor, first_expert: int, experts_per_peer: int, visits: Tensor) -> Tensor:
        """`row_of_slot` [T, K]: the row of the visit at a token's first choice on each peer, and -1 at other choices.

        The peers' experts begin at `first_expert`. Each column of `visits` [n, peers] sums to that peer's visits,
        which saves a kernel from counting them again.
        """
        tokens, peers = expert_ids.shape[0], visits.shape[1]
        peer_of_slot = (expert_ids - first_expert) // experts_per_peer
        chosen = peer_of_slot[:, :, None] == torch.arange(peers, device=expert_ids.device)  # [T, K, peers]
        is_first = chosen & (chosen.cumsum(1) == 1)
        rows_so_far = chosen.any(1).T.flatten().cumsum(0).view(peers, tokens).T
        return (is_first * rows_so_far[:, None]).sum(2) - 1

    def pack(self, fields: Sequence[Tensor], row_of_slot: Tensor, rows: int) -> RowMessage:
        """A message of so many rows, in which each token's up to four `fields` [T, any] are copied to its rows."""
        message = empty_message(fields, rows)
        slots = torch.arange(row_of_slot.numel(), device=row_of_slot.device)
        # Slots that have no row all land on one extra element in front, which is cut off.
        slot_of_row = slots.new_empty(rows + 1).scatter_(0, row_of_slot.flatten() + 1, slots)[1:]
        token_of_row = slot_of_row // row_of_slot.shape[1]
        for out, field in zip(message.fields, fields, strict=True):
            out.copy_(field.index_select(0, token_of_row))
        return message

    def own_choices(
        self, expert_ids: Tensor, routing_weights: Tensor, first_expert: int, experts: int
    ) -> tuple[Tensor, Tensor]:
        """Both [T, K] as a rank's experts take them: contiguous, with ids from 0, and -1 for another rank's expert."""
        own_ids = expert_ids.long() - first_expert
        is_own = (own_ids >= 0) & (own_ids < experts)
        return own_ids.where(is_own, -1), routing_weights.clone(memory_format=torch.contiguous_format)
