"""Engram: a memory of n-grams, which is looked up by hashing and gated by the hidden state.

The n-grams that end at a token are hashed several times each, and every hash picks a row of a large table. The rows
are projected to a key and a value. The value counts as far as the key agrees with the hidden state, and a short causal
convolution then mixes it with those of the tokens before.
"""

import hashlib
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.convolution import earlier, short_convolution
from megatrain.model.kv_cache import RecentInputs, Storage, Window
from megatrain.model.layer import Layer, LayerOutput
from megatrain.spec.layers.engram import EngramSpec


class EngramState(NamedTuple):
    """What generation remembers."""

    merged_ids: RecentInputs
    convolution_inputs: RecentInputs


class Engram(Layer):
    replayable = True

    def __init__(self, spec: EngramSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.primes, self.max_ngram, self.reach = spec.primes, spec.keys.engram_max_ngram, spec.reach
        self.no_token = spec.model.vocab  # the id that stands for a place before the sequence or the document
        self.multipliers = [_multiplier(spec.block, lag, spec.model.vocab) for lag in range(self.max_ngram)]
        self.merged_ids = build.tensor("merged_ids")
        self.table = build.lookup_table("table")
        self.kv_proj = build.linear("kv_proj")
        self.q_norm, self.k_norm, self.conv_norm = map(build.norm, ("q_norm", "k_norm", "conv_norm"))
        self.conv_weight = build.tensor("conv_weight")

    def forward(self, x: Tensor, context: Context) -> LayerOutput:
        if context.window is not None:
            return LayerOutput(self.forward_cached(x, context.ids, context.window))
        assert context.whole is not None
        own_tokens = self.sequence_parallel.own
        rows = context.context_parallel.own(self.rows(context.whole.ids, context.whole.documents))
        recalled = self.recall(x, own_tokens(rows.flatten(0, 1)))
        normed = self.conv_norm(recalled).unflatten(0, context.shape)  # of all tokens; see the spec's collectives
        mixed = context.look_back(self.convolve, normed, self.reach)
        return LayerOutput(recalled + own_tokens(mixed.flatten(0, 1)))

    def convolve(self, normed: Tensor, documents: Tensor | None) -> Tensor:
        return short_convolution(normed, self.conv_weight, documents, dilation=self.max_ngram)

    def rows(self, ids: Tensor, documents: Tensor | None) -> Tensor:
        """[B, S, hashes]: the table's rows for the n-grams that end at each of ids [B, S]."""
        return self.hash(self.merged_ids[ids].long(), documents)

    def hash(self, merged: Tensor, documents: Tensor | None) -> Tensor:
        """An n-gram is the XOR of its ids, each times its own multiplier. Each head takes that modulo its own prime."""
        terms = [earlier(merged, lag, documents, self.no_token) * m for lag, m in enumerate(self.multipliers)]
        ngrams = list(accumulate(terms, torch.bitwise_xor))[1:]  # of length 2 and up
        heads = len(self.primes) // len(ngrams)
        first_rows = list(accumulate(self.primes, initial=0))
        return torch.stack([ngrams[i // heads] % prime + first_rows[i] for i, prime in enumerate(self.primes)], -1)

    def recall(self, x: Tensor, rows: Tensor) -> Tensor:
        """The value of the rows [T, hashes], as far as their key agrees with the hidden state."""
        key, value = self.kv_proj(self.table(rows.flatten(), x.dtype).view(len(x), -1)).chunk(2, -1)
        agreement = (self.q_norm(x).float() * self.k_norm(key)).sum(-1, keepdim=True) * x.shape[-1] ** -0.5
        return value * gate(agreement).to(x.dtype)

    def new_state(self, storage: Storage) -> EngramState:
        ids = RecentInputs(storage, self.max_ngram - 1, 1, torch.int64, self.no_token)
        return EngramState(ids, RecentInputs(storage, self.reach, len(self.conv_weight), self.precision.dtype))

    def forward_cached(self, x: Tensor, ids: Tensor, window: Window) -> Tensor:
        """One pass of generation. The hashes and the convolution look back on the stored inputs."""
        recent_ids, recent_inputs = window.states[self]
        merged = recent_ids.extend(self.merged_ids[ids].long()[..., None], window)[..., 0]
        recalled = self.recall(x, self.hash(merged, None)[:, recent_ids.lag :].flatten(0, 1))
        normed = recent_inputs.extend(self.conv_norm(recalled).unflatten(0, ids.shape), window)
        mixed = self.convolve(normed, None)
        return recalled + mixed[:, recent_inputs.lag :].flatten(0, 1)


def gate(agreement: Tensor) -> Tensor:
    """A sigmoid of the signed square root, as in DeepSeek's code. The paper has no square root."""
    return (agreement.sign() * agreement.abs().clamp(min=1e-6).sqrt()).sigmoid()


def _multiplier(block: int, lag: int, vocab: int) -> int:
    """Odd, and small enough that its product with an id fits in 63 bits. Checkpoints depend on these numbers."""
    draw = hashlib.sha256(f"engram/{block}/{lag}".encode()).digest()
    return int.from_bytes(draw, "little") % (2**63 // (vocab + 1) - 1) | 1
