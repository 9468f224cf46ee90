"""Drawing tokens, and judging drafts so that the output's distribution is the trunk's own."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.errors import UserError

Place = tuple[int, int]  # a request's number, and a position in it


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature {self.temperature} must be 0 (greedy) or a positive number, such as 0.8")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p {self.top_p} must be above 0 and at most 1, such as 0.9")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"--top-k {self.top_k} must be 1 or more; leave it out to keep every token")

    def weigh(self, logits: Tensor) -> Tensor:
        """Probabilities after temperature, then top-k, then top-p. Greedy decoding needs only the logits."""
        if not self.temperature:
            return logits
        logits = logits.float()
        if self.temperature != 1:
            logits = (logits - logits.amax(-1, keepdim=True)).div_(max(self.temperature, 1e-30))
        if self.top_k is None and self.top_p == 1:
            return logits.softmax(-1)
        best, order = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        kept = best.softmax(-1)
        if self.top_p < 1:
            kept[:, 1:].masked_fill_(kept.cumsum(-1)[:, :-1] >= self.top_p, 0)
            kept /= kept.sum(-1, keepdim=True)
        return torch.zeros_like(logits).scatter_(-1, order, kept)

    def draw(self, weights: Tensor, places: Sequence[Place]) -> Tensor:
        """A token for each row of `weigh`, by a race of exponential clocks. A seed fixes each place's clocks."""
        if not self.temperature:
            return weights.argmax(-1)
        clocks = torch.empty_like(weights)
        if self.seed is None:
            clocks.uniform_()
        else:
            generator = torch.Generator(weights.device)
            for row, place in zip(clocks, places, strict=True):
                key = hashlib.sha256(f"{self.seed} {place}".encode()).digest()[:8]
                row.uniform_(generator=generator.manual_seed(int.from_bytes(key)))
        return (weights / clocks.clamp_min_(1e-30).log_().neg_()).argmax(-1)

    def verify(self, p: Tensor, q: Tensor | None, drafts: list[list[int]], places: Sequence[Place]) -> list[list[int]]:
        """Each sequence's accepted drafts and one token more, from the trunk's p [B·(D + 1), V] and q [B, D, V].

        Rejection sampling keeps a draft with probability min(1, p / q), and else draws from max(p − q, 0). Which text
        that gives depends on how much was drafted. So with a seed, draft and trunk race on the same clocks instead, and
        a draft is kept if it wins both races: the text is that of plain decoding, for a few more rejections.
        """
        batch = len(drafts)
        if q is None or not self.temperature or self.seed is not None:
            picks = self.draw(p, places).view(batch, -1)
        else:
            proposed, p = torch.tensor(drafts, device=p.device)[..., None], p.view(batch, -1, p.shape[-1])
            chance = p[:, :-1].gather(2, proposed) / q.gather(2, proposed)
            rest = (p[:, :-1] - q).clamp_min_(0)
            kept = (torch.rand_like(chance) < chance) | (rest.sum(2, keepdim=True) == 0)
            picks = self.draw(torch.cat([rest, p[:, -1:]], 1), places)
            picks[:, :-1] = proposed.where(kept, picks[:, :-1, None])[..., 0]
        if not math.isfinite(p.sum(dtype=torch.float32)):  # or argmax would pick a NaN as if it were a token
            raise UserError("the logits are not finite, so the model's weights are damaged; try an earlier checkpoint")
        return [
            row[: 1 + next((i for i, token in enumerate(draft) if token != row[i]), len(draft))]
            for row, draft in zip(picks.tolist(), drafts, strict=True)
        ]
