"""Draws tokens from logits, and verifies speculative drafts so that the output's distribution is the trunk's own.

A token is drawn by an exponential race, which is the Gumbel-max trick in another form: each token's probability is
divided by its own random number from Exp(1), and the largest quotient wins. With a seed, those numbers depend only on
the request and the position, so the text does not depend on how the requests were batched or how much was drafted.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.errors import UserError

Place = tuple[int, int]  # where a token is drawn: a request's number, and a position in that request


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn: the options of `megatrain generate` that have these names."""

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

    def distribution(self, logits: Tensor) -> Tensor:
        """Returns the probabilities [N, V] of logits [N, V] after temperature, then top-k, then top-p.

        Greedy decoding only needs the largest, so for it the logits are returned as they are.
        """
        if not self.temperature:
            return logits
        logits = logits.float()
        if self.temperature != 1:  # with the largest at 0, a tiny temperature cannot overflow
            logits = (logits - logits.amax(-1, keepdim=True)).div_(max(self.temperature, 1e-30))
        if self.top_k is None and self.top_p == 1:
            return logits.softmax(-1)
        vocab = logits.shape[-1]
        sorted_logits, ids = logits.topk(min(self.top_k or vocab, vocab))
        kept = sorted_logits.softmax(-1)
        if self.top_p < 1:  # a token is dropped if the likelier ones already add up to top_p
            kept[:, 1:].masked_fill_(kept.cumsum(-1)[:, :-1] >= self.top_p, 0)
            kept /= kept.sum(-1, keepdim=True)
        return torch.zeros_like(logits).scatter_(-1, ids, kept)

    def draw(self, distributions: Tensor, places: Sequence[Place]) -> Tensor:
        """Returns a token for each row of `distributions` [..., V], which need not add up to 1.

        `places` has an entry for each row, and is only read with a seed.
        """
        if not self.temperature:
            return distributions.argmax(-1)
        uniform = torch.empty_like(distributions)
        if self.seed is None:
            uniform.uniform_()
        else:
            generator = torch.Generator(distributions.device)
            for row, place in zip(uniform, places, strict=True):
                key = hashlib.sha256(f"{self.seed} {place}".encode()).digest()[:8]
                row.uniform_(generator=generator.manual_seed(int.from_bytes(key)))
        exponential = uniform.clamp_min_(1e-30).log_().neg_()
        return (distributions / exponential).argmax(-1)

    def verify(self, p: Tensor, q: Tensor | None, drafts: list[list[int]], places: Sequence[Place]) -> list[list[int]]:
        """Returns, for each of B requests, those of its D drafts that are accepted, and one token more.

        As in the papers, p [B·(D + 1), V] is the trunk's distribution at each draft and after the last, and q [B, D, V]
        is the one that the drafts were drawn from, or None without drafts.

        The text that rejection sampling gives depends on how much was drafted. So with a seed, draft and trunk draw
        from the same random numbers instead, and a draft is accepted if the trunk draws it too. The text is then that
        of plain decoding, for a few more rejections. Greedy decoding is verified in the same way.
        """
        if q is None or not self.temperature or self.seed is not None:
            picks = self.draw(p, places).view(len(drafts), -1)
        else:
            picks = self._rejection_sample(p.view(len(drafts), -1, p.shape[-1]), q, drafts, places)
        if not math.isfinite(p.sum(dtype=torch.float32)):  # or argmax would pick a NaN as if it were a token
            raise UserError("the logits are not finite, so the model's weights are damaged; try an earlier checkpoint")
        return [_up_to_first_rejection(*both) for both in zip(picks.tolist(), drafts, strict=True)]

    def _rejection_sample(self, p: Tensor, q: Tensor, drafts: list[list[int]], places: Sequence[Place]) -> Tensor:
        """Returns tokens [B, D + 1] for p [B, D + 1, V].

        Each is the draft, with probability min(1, p / q), or else a draw from max(p − q, 0). The last is drawn from p.
        """
        proposed = torch.tensor(drafts, device=p.device)[..., None]
        at_drafts, after_drafts = p[:, :-1], p[:, -1:]
        chance = at_drafts.gather(2, proposed) / q.gather(2, proposed)
        leftover = (at_drafts - q).clamp_min_(0)
        # If p and q differ only by rounding, there may be nothing else to draw.
        accepted = (torch.rand_like(chance) < chance) | (leftover.sum(2, keepdim=True) == 0)
        picks = self.draw(torch.cat([leftover, after_drafts], 1), places)
        picks[:, :-1] = proposed.where(accepted, picks[:, :-1, None])[..., 0]
        return picks


def _up_to_first_rejection(picks: list[int], drafts: list[int]) -> list[int]:
    """Returns the picks up to and with the first that is not the draft. Later ones rest on that rejected draft."""
    for position, token in enumerate(drafts):
        if picks[position] != token:
            return picks[: position + 1]
    return picks
