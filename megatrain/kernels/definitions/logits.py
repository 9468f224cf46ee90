"""The definition of attention's largest logit, which QK-clip needs and no fused attention kernel reports."""

import torch
from torch import Tensor

QUERIES_AT_ONCE = 128


class LogitDefinitions:
    def largest_logits(self, q: Tensor, k: Tensor, documents: Tensor | None, positions: Tensor | None = None) -> Tensor:
        """[H] in FP32: each head's largest q·k over the pairs that causal attention sees, for q and k [B, H, S, D].

        With `documents` [B, S], a query sees only the keys of its own document. If only L of the tokens have
        queries, `positions` [L] lists them, in rising order.
        """
        q, k, length = q.float(), k.float(), k.shape[2]
        keys, found = torch.arange(length, device=q.device), []
        for start in range(0, q.shape[2], QUERIES_AT_ONCE):
            rows = slice(start, start + QUERIES_AT_ONCE)
            at, stop = (keys[rows], rows.stop) if positions is None else (positions[rows], length)
            unseen = keys[:stop] > at[:, None]
            if documents is not None:
                unseen = unseen | (documents[:, None, None, :stop] != documents[:, None, at, None])
            scores = q[:, :, rows] @ k[:, :, :stop].mT
            found.append(scores.masked_fill(unseen, -torch.inf).amax((0, 2, 3)))
        return torch.stack(found).amax(0)
