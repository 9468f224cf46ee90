"""Connects generation to text: encodes prompts, and decodes a request's tokens while they are still arriving."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatrain.data import Tokenizer
from megatrain.data.tokenizer.chat import ChatEncoder
from megatrain.errors import UserError
from megatrain.infer.generation import Generator, Options
from megatrain.infer.request import Request, make_requests
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import open_model
from megatrain.parallel.world import World


def encode_prompts(prompts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each prompt's ids, starting as a document does in training. An empty prompt or invalid UTF-8 is refused."""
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


def encode_chats(
    prompts: Sequence[str | dict[str, Any]], system: str | None, tokenizer: Tokenizer
) -> tuple[list[list[int]], set[int]]:
    """The ids after which the model replies to each user's text or conversation, and the ids that end a reply."""
    if not tokenizer.chat_template:
        raise UserError(
            "the model has no chat template; fine-tune it on the output of `prepare --chat`, or drop --chat"
        )
    encoder = ChatEncoder(tokenizer)
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        conversation = {"messages": [{"role": "user", "content": prompt}]} if isinstance(prompt, str) else prompt
        messages = conversation["messages"]
        if system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        try:
            json.dumps(messages, ensure_ascii=False).encode()  # refuses what is not valid UTF-8
            encoded.append(encoder.encode_prompt(conversation | {"messages": messages}))
        except ValueError as error:
            raise UserError(f"prompt {number}: {error}") from None
    return encoded, encoder.stop_ids


class TextStream:
    """The text of a request's new tokens, as it grows.

    Tokens cannot be decoded one by one: a token may hold part of a character, or lose its leading space at the start of
    a text. So new tokens are decoded together with some before them, and the text of those is cut off.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.text = ""
        self._decode = tokenizer.decode
        # Positions in the request's tokens: where the context for decoding starts, and where the unread ones do.
        self._context_start = 0
        self._unread_start = request.prompt_length

    def read(self) -> str:
        """The text that has become certain since the last call. It is also added to `text`."""
        tokens = self.request.tokens
        before = self._decode(tokens[self._context_start : self._unread_start])
        after = self._decode(tokens[self._context_start :])
        ends_inside_character = after.endswith("\ufffd") and not self.request.finish_reason
        if len(after) <= len(before) or ends_inside_character:
            return ""
        self._context_start = self._unread_start
        self._unread_start = len(tokens)
        new_text = after[len(before) :]
        self.text += new_text
        return new_text


def sample(run_dir: Path, prompt: str, max_new_tokens: int) -> str:
    """The prompt and a seeded continuation, from this process alone. Both are cut to fit the model's context."""
    saved = open_model(run_dir)
    tokenizer, context = saved.tokenizer(), saved.model.max_position_embeddings
    ids = encode_prompts([prompt], tokenizer)[0][-(context // 2) :]
    requests = make_requests([ids], min(max_new_tokens, context - len(ids)), context)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    generator = Generator(saved, World(0, 1, device), Options(speculative=False, cuda_graphs=False))
    generator.run(requests, Sampling(0.8, top_k=40, seed=0), tokenizer.vocab_size, tokenizer.eos_id)
    return tokenizer.decode(requests[0].tokens)
