"""The whole model: embedding, trunk, head and the MTP chain."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.config.account import units
from megatrain.kernels import document_mask
from megatrain.model.block import Block, MtpModule
from megatrain.model.context import Context
from megatrain.model.embedding import Vocabulary
from megatrain.model.moe import MoE
from megatrain.model.rope import rotation
from megatrain.model.router import Router, Routing
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.precision import Linear, Precision, RMSNorm


@dataclass
class Output:
    logits: Tensor  # [B, S, V]
    mtp_logits: list[Tensor]  # item k − 1 is [B, S − k, V], and at position i predicts token i + k + 1


@dataclass
class Pass:
    """What a run of units gives."""

    hidden: Tensor  # [T, d], for the next unit
    states: dict[int, Tensor] = field(default_factory=dict)  # by depth, ready for the head; the trunk is depth 0
    routings: dict[int, Routing] = field(default_factory=dict)  # by block
    divergences: list[Tensor] = field(default_factory=list)  # the indexers' losses


class Model(nn.Module):
    """Holds the given units (see `megatrain.config.account`), or all. Weights start unset: see `pieces.py`."""

    def __init__(self, config: ModelConfig, precision: Precision, held: Iterable[int] | None = None) -> None:
        super().__init__()
        self.config, self.precision, self.split = config, precision, SequenceParallel()
        every, trunk, d = units(config, 1), config.num_hidden_layers, config.hidden_size
        held = sorted(range(len(every)) if held is None else held)
        embeds, predicts = any(every[u].embeds for u in held), any(every[u].predicts for u in held)
        if embeds or (predicts and config.tie_word_embeddings):
            self.embed_tokens = Vocabulary(config.vocab, d, precision)
        # MTP depth k is block trunk + k − 1, as in DeepSeek's checkpoints.
        self.layers = nn.ModuleDict(
            {str(u - 1): Block(config, u - 1, precision) for u in held if 1 <= u <= trunk}
            | {str(u - 2): MtpModule(config, u - 2, precision) for u in held if u > trunk + 1}
        )
        if trunk + 1 in held:
            self.norm = RMSNorm(d, config.rms_norm_eps, precision)
        if predicts and not config.tie_word_embeddings:
            self.lm_head = Vocabulary(config.vocab, d, precision)
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                module.name = name

    @property
    def head(self) -> Vocabulary:
        return self.embed_tokens if self.config.tie_word_embeddings else self.lm_head

    def blocks(self) -> Iterator[tuple[int, Block]]:
        return ((int(index), cast(Block, block)) for index, block in self.layers.items())

    def routers(self) -> Iterator[tuple[int, Router]]:
        return ((index, block.mlp.gate) for index, block in self.blocks() if isinstance(block.mlp, MoE))

    def context(self, ids: Tensor, documents: Tensor | None = None, recompute: str = "none") -> Context:
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        mask = None if documents is None else document_mask(documents)
        return Context((ids.shape[0], ids.shape[1]), rotation(self.config, positions), documents, recompute, mask)

    def embed(self, ids: Tensor) -> Tensor:
        return self.split.scatter(self.embed_tokens.embed(ids.flatten()))

    def run(self, ids: Tensor, context: Context, span: range | None = None, hidden: Tensor | None = None) -> Pass:
        """Runs a span of units on ids [B, S], from the hidden state that the unit before it gave.

        Every depth keeps all S positions, so shapes never vary. The last k of depth k read wrapped tokens; no earlier
        position sees them, and callers drop them.
        """
        trunk = self.config.num_hidden_layers
        out = Pass(self.embed(ids) if hidden is None else hidden)
        for unit in span or range(self.config.n_blocks + 2):
            if (depth := unit - trunk - 1) > 0:
                self.run_depth(depth, ids.roll(-depth, 1), context, out)
            elif depth == 0:
                out.hidden = out.states[0] = self.norm(out.hidden)
            elif unit > 0:
                out.hidden = self._run_block(unit - 1, ids, context, out)
        return out

    def run_depth(self, depth: int, ahead: Tensor, context: Context, out: Pass) -> None:
        """Adds an MTP depth to a pass. `ahead` [B, S] has the ids that many places on, which only the chain reads."""
        block, chained = self.config.num_hidden_layers + depth - 1, self.config.mtp_style == "chain"
        out.states[depth] = self._run_block(block, self.embed(ahead) if chained else ahead, context, out)
        if chained:
            out.hidden = out.states[depth]

    def _run_block(self, block: int, tokens: Tensor, context: Context, out: Pass) -> Tensor:
        hidden, routing, divergence = self.layers[str(block)](out.hidden, context, tokens)
        if routing is not None:
            out.routings[block] = routing
        if divergence is not None:
            out.divergences.append(divergence)
        return hidden

    def forward(self, input_ids: Tensor) -> Output:
        if input_ids.dim() != 2 or not input_ids.numel() or input_ids.is_floating_point():
            raise ValueError(f"input_ids must be integers of shape [batch, length], not {list(input_ids.shape)}")
        states = self.run(input_ids.long(), self.context(input_ids)).states
        logits = [
            self.head(state).view(*input_ids.shape, -1)[:, : max(input_ids.shape[1] - depth, 0)]
            for depth, state in states.items()
        ]
        return Output(logits[0], logits[1:])
