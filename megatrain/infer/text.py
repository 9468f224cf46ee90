"""Prompts to ids, and ids to a stream of text."""

from collections.abc import Sequence
from pathlib import Path

import torch

from megatrain.data import Tokenizer
from megatrain.errors import UserError
from megatrain.infer.generation import Generator, Options
from megatrain.infer.request import Request, make_requests
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import open_model
from megatrain.parallel.world import World


def encode_prompts(prompts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each starts as a document does in training."""
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        name = f"prompt {number}" if len(prompts) > 1 else "the prompt"
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise UserError(f"{name} is not valid UTF-8") from None
        if (ids := tokenizer.encode_prompt(prompt)) == tokenizer.encode_prompt(""):
            raise UserError(f"{name} is empty{' once tokenized' if prompt else ''}; give some text to continue")
        encoded.append(ids)
    return encoded


class TextStream:
    """The text of a request's new tokens as it grows. A token may hold part of a character, or lose a leading space."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request, self.decode, self.text = request, tokenizer.decode, ""
        self.context, self.shown = 0, request.prompt_length

    def read(self) -> str:
        """What has become certain since the last call."""
        tokens = self.request.tokens
        before, after = self.decode(tokens[self.context : self.shown]), self.decode(tokens[self.context :])
        if len(after) <= len(before) or (after.endswith("\ufffd") and not self.request.finish_reason):
            return ""
        self.context, self.shown = self.shown, len(tokens)
        self.text += after[len(before) :]
        return after[len(before) :]


def sample(run_dir: Path, prompt: str, max_new_tokens: int) -> str:
    """The prompt and a seeded continuation, from this process alone. Both are cut to fit the model's context."""
    saved = open_model(run_dir)
    tokenizer, context = saved.tokenizer(), saved.model.max_position_embeddings
    ids = encode_prompts([prompt], tokenizer)[0][-(context // 2) :]
    requests = make_requests([ids], min(max_new_tokens, context - len(ids)), context)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    generator = Generator(saved, World(0, 1, device), Options(speculative=False))
    generator.run(requests, Sampling(0.8, top_k=40, seed=0), tokenizer.vocab_size, tokenizer.eos_id)
    return tokenizer.decode(requests[0].tokens)
