"""Engram: a memory of hashed n-grams, gated by the hidden state."""

import hashlib
from itertools import accumulate

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.model.cache import RecentInputs, Storage, Window
from megatrain.model.context import Context
from megatrain.model.convolution import earlier, short_convolution
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.model.table import Table
from megatrain.precision import Linear, Precision, RMSNorm
from megatrain.spec.layers.engram import EngramSpec

CONVOLUTION_WIDTH = 4


class Engram(nn.Module):
    def __init__(self, config: ModelConfig, block: int, precision: Precision) -> None:
        super().__init__()
        d, self.primes = config.hidden_size, EngramSpec(config, block).primes
        self.padding, self.order, self.split = config.vocab, config.engram_max_ngram, SequenceParallel()
        # Odd, and small enough that no product overflows. Checkpoints depend on these.
        draws = (hashlib.sha256(f"engram/{block}/{lag}".encode()).digest() for lag in range(self.order))
        self.multipliers = [int.from_bytes(draw, "little") % (2**63 // (config.vocab + 1) - 1) | 1 for draw in draws]
        self.merged_ids = nn.Buffer(torch.empty(config.vocab))  # FP32 like all state, and exact up to 2²⁴
        self.table = Table(sum(self.primes), config.engram_head_dim)
        self.kv_proj = Linear(len(self.primes) * config.engram_head_dim, 2 * d, precision)  # rows are [key; value]
        self.q_norm, self.k_norm, self.conv_norm = (RMSNorm(d, config.rms_norm_eps, precision) for _ in range(3))
        self.conv_weight = nn.Parameter(torch.empty(d, CONVOLUTION_WIDTH))

    def forward(self, x: Tensor, ids: Tensor, context: Context) -> Tensor:
        if context.window is not None:
            return self.forward_cached(x, ids, context.window)
        u = self.recall(x, self.split.own(self.rows(ids, context.documents).flatten(0, 1)))
        normed = self.split.gather(self.conv_norm(u)).unflatten(0, context.shape)
        mixed = short_convolution(normed, self.conv_weight, context.documents, self.order)
        return u + self.split.own(mixed.flatten(0, 1))

    def new_state(self, storage: Storage) -> tuple[RecentInputs, RecentInputs]:
        """The merged ids that the hashes look back on, and the convolution's inputs."""
        lag, dtype = (CONVOLUTION_WIDTH - 1) * self.order, self.kv_proj.precision.dtype
        ids = RecentInputs(storage, self.order - 1, 1, torch.int64, self.padding)
        return ids, RecentInputs(storage, lag, len(self.conv_weight), dtype)

    def forward_cached(self, x: Tensor, ids: Tensor, window: Window) -> Tensor:
        tokens, inputs = window.states[self]
        merged = tokens.extend(self.merged_ids[ids].long()[..., None], window)[..., 0]
        u = self.recall(x, self.hash(merged, None)[:, tokens.lag :].flatten(0, 1))
        normed = inputs.extend(self.conv_norm(u).unflatten(0, ids.shape), window)
        return u + short_convolution(normed, self.conv_weight, None, self.order)[:, inputs.lag :].flatten(0, 1)

    def rows(self, ids: Tensor, documents: Tensor | None) -> Tensor:
        """[B, S, hashes]: the table's rows for the n-grams that end at each of ids [B, S]."""
        return self.hash(self.merged_ids[ids].long(), documents)

    def hash(self, merged: Tensor, documents: Tensor | None) -> Tensor:
        terms = [earlier(merged, lag, documents, self.padding) * m for lag, m in enumerate(self.multipliers)]
        mixes, heads = list(accumulate(terms, torch.bitwise_xor))[1:], len(self.primes) // (self.order - 1)
        places = enumerate(zip(self.primes, accumulate(self.primes, initial=0), strict=False))
        return torch.stack([mixes[i // heads] % prime + first for i, (prime, first) in places], -1)

    def recall(self, x: Tensor, rows: Tensor) -> Tensor:
        """The value of the rows [T, hashes], as far as their key agrees with the hidden state."""
        key, value = self.kv_proj(self.table(rows.flatten(), x.dtype).view(len(x), -1)).chunk(2, -1)
        z = (self.q_norm(x).float() * self.k_norm(key)).sum(-1, keepdim=True) * x.shape[-1] ** -0.5
        return value * gate(z).to(x.dtype)


def gate(z: Tensor) -> Tensor:
    """As in DeepSeek's code. The paper has no square root."""
    return (z.sign() * z.abs().clamp(min=1e-6).sqrt()).sigmoid()
