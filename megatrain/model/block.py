"""The transformer block, and the MTP modules around one."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.config import ModelConfig
from megatrain.model.attention import LatentAttention
from megatrain.model.context import Context
from megatrain.model.delta import DeltaAttention
from megatrain.model.engram import Engram
from megatrain.model.moe import MLP, MoE
from megatrain.model.router import Routing
from megatrain.model.sparse import SparseAttention
from megatrain.precision import Linear, Precision, RMSNorm

# The hidden state, the choice of experts, and the indexer's loss.
BlockOutput = tuple[Tensor, Routing | None, Tensor | None]


class Block(nn.Module):
    def __init__(self, config: ModelConfig, index: int, precision: Precision) -> None:
        super().__init__()
        d, kind = config.hidden_size, config.attention_of(index)
        self.engram = Engram(config, index, precision) if index in config.engram_layers else None
        self.input_layernorm = RMSNorm(d, config.rms_norm_eps, precision)
        self.self_attn: LatentAttention | DeltaAttention
        if kind == "sparse":
            self.self_attn = SparseAttention(config, precision, config.depth_of(index))
        else:
            self.self_attn = (DeltaAttention if kind == "linear" else LatentAttention)(config, precision)
        self.post_attention_layernorm = RMSNorm(d, config.rms_norm_eps, precision)
        self.mlp = MoE(config, precision) if config.is_moe(index) else MLP(d, config.intermediate_size, precision)

    def forward(self, x: Tensor, context: Context, tokens: Tensor) -> BlockOutput:
        """`tokens` is the ids [B, S] in the trunk, and in the MTP chain the embeddings of the ids ahead."""
        if context.recompute == "blocks":
            return checkpoint(self.compute, x, context, tokens, use_reentrant=False, preserve_rng_state=False)
        return self.compute(x, context, tokens)

    def compute(self, x: Tensor, context: Context, tokens: Tensor) -> BlockOutput:
        if self.engram is not None:
            x = x + self.engram(x, tokens, context)
        out = self.self_attn(x, self.input_layernorm, context)
        update, divergence = out if isinstance(self.self_attn, SparseAttention) else (out, None)
        x = x + update
        out = self.mlp(x, self.post_attention_layernorm)
        update, routing = out if isinstance(self.mlp, MoE) else (out, None)
        return x + update, routing, divergence


class MtpModule(Block):
    """Depth k: a state for the head, from that of depth k − 1 at position i and the embedding of token i + k.

    A parallel head reads the trunk's state at position i instead, and no later token.
    """

    def __init__(self, config: ModelConfig, index: int, precision: Precision) -> None:
        super().__init__(config, index, precision)
        d, eps, self.chained = config.hidden_size, config.rms_norm_eps, config.mtp_style == "chain"
        if self.chained:
            self.enorm, self.hnorm = RMSNorm(d, eps, precision), RMSNorm(d, eps, precision)
            self.eh_proj = Linear(2 * d, d, precision)
        self.norm = RMSNorm(d, eps, precision)

    def compute(self, x: Tensor, context: Context, tokens: Tensor) -> BlockOutput:
        if self.chained:
            x = self.eh_proj(torch.cat([self.enorm(tokens), self.hnorm(x)], -1))
        x, routing, divergence = super().compute(x, context, tokens)
        return self.norm(x), routing, divergence
