"""A request for generation: one prompt, the tokens that it has gained so far, and its place in the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from megatrain.errors import UserError

DEFAULT_NEW_TOKENS = 128


@dataclass(eq=False)
class Request:
    """One sequence that is being generated. The scheduler fills in everything from `slot` on."""

    number: int
    """Its index among the prompts. With a seed, it selects the request's random numbers."""
    tokens: list[int]
    """The prompt, then what has been generated."""
    prompt_length: int
    max_length: int
    """The prompt's length plus the most new tokens."""
    slot: int = 0
    """Where it keeps the part of its state that does not grow with its length."""
    start: int = 0
    """Its first row of the KV cache."""
    cached: int = 0
    """How many of its tokens are in the trunk's KV cache. After the prefill, that is all but the last."""
    settled: list[int] = field(default_factory=list)
    """For each MTP depth, how many positions of that depth's KV cache are final, because they rest on no draft."""
    finish_reason: str | None = None
    """`eos` or `length`, once it has finished."""

    @property
    def new_tokens(self) -> list[int]:
        """The tokens that have been generated."""
        return self.tokens[self.prompt_length :]

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may gain."""
        return self.max_length - len(self.tokens)

    def mtp_lag(self, depth: int) -> int:
        """Returns how many positions the first `depth` MTP modules must read before they can draft."""
        return self.cached - min(self.settled[:depth])


def make_requests(prompts: Sequence[Sequence[int]], max_new_tokens: int | None, context: int) -> list[Request]:
    """Returns a request for each prompt, and refuses a prompt that does not fit into `context` with its new tokens.

    Without `max_new_tokens`, each gets the default, or what is left of the context if that is less.
    """
    fewest_new = max_new_tokens or 1
    requests = []
    for number, ids in enumerate(prompts):
        room = context - len(ids)
        if room < fewest_new:
            name = f"prompt {number + 1}" if len(prompts) > 1 else "the prompt"
            advice = f"try --max-new-tokens {room}" if room > 0 else "shorten it"
            raise UserError(
                f"{name} is too long: it has {len(ids):,} tokens, and with {fewest_new:,} new ones it must "
                f"fit into max_position_embeddings={context:,}; {advice}"
            )
        new = min(max_new_tokens or DEFAULT_NEW_TOKENS, room)
        requests.append(Request(number, list(ids), prompt_length=len(ids), max_length=len(ids) + new))
    return requests
