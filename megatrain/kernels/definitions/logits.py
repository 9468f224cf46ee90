"""The definition of attention's largest logit, which QK-clip needs and no fused attention kernel reports."""

import torch
from torch import Tensor

QUERIES_AT_ONCE = 128


class LogitDefinitions:
    def largest_logits(self, q: Tensor, k: Tensor, documents: Tensor | None) -> Tensor:
        """[H] in FP32: each head's largest q·k over the pairs that causal attention sees, for q and k [B, H, S, D].

        With `documents` [B, S], a query sees only the keys of its own document.
        """
        q, k, length = q.float(), k.float(), q.shape[2]
        positions, found = torch.arange(length, device=q.device), []
        for start in range(0, length, QUERIES_AT_ONCE):
            stop = min(start + QUERIES_AT_ONCE, length)
            unseen = positions[:stop] > positions[start:stop, None]
            if documents is not None:
                unseen = unseen | (documents[:, None, None, :stop] != documents[:, None, start:stop, None])
            scores = q[:, :, start:stop] @ k[:, :, :stop].mT
            found.append(scores.masked_fill(unseen, -torch.inf).amax((0, 2, 3)))
        return torch.stack(found).amax(0)
