"""The whole model: the embedding, the trunk's blocks, the final norm and head, and the chain of MTP modules.

One class serves training, evaluation and generation. A pipeline stage builds only the units that it holds, and runs a
span of them; `megatrain.spec.model` says what the units are.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.kernels import document_mask
from megatrain.model.batch import Batch
from megatrain.model.block import Block, BlockState, MtpModule
from megatrain.model.builder import Builder, check_tensors
from megatrain.model.context import Context
from megatrain.model.context_parallel import ContextParallel
from megatrain.model.embedding import Vocabulary
from megatrain.model.layer import Layer
from megatrain.model.rope import rotation
from megatrain.model.router import Router, Routing
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.precision import Linear, Precision
from megatrain.spec.model import EMBEDDING, HEAD, model_spec


@dataclass
class Output:
    """What calling the model returns."""

    logits: Tensor
    """[B, S, V]"""
    mtp_logits: list[Tensor]
    """Item k − 1 is [B, S − k, V], and at position i predicts token i + k + 1."""


@dataclass
class StageOutput:
    """What running a span of units gives."""

    hidden: Tensor
    """The residual stream [T, d], for the next unit."""
    head_inputs: dict[int, Tensor] = field(default_factory=dict)
    """The normed outputs that the head turns into logits, by depth. The trunk is depth 0."""
    routings: dict[int, Routing] = field(default_factory=dict)
    """By block."""
    losses: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """The layers' auxiliary losses, by name."""


class Model(nn.Module):
    """Holds the units with the given numbers, or all. Its weights start unset: see `initialisation.py`."""

    def __init__(self, config: ModelConfig, precision: Precision, held: Iterable[int] | None = None) -> None:
        super().__init__()
        self.config, self.spec, self.precision = config, model_spec(config), precision
        self.sequence_parallel, self.context_parallel = SequenceParallel(), ContextParallel()
        units = self.spec.units if held is None else [self.spec.units[number] for number in sorted(held)]
        tensors = self.spec.parameters_of(units)
        build = Builder(tensors, precision, config.rms_norm_eps)
        if EMBEDDING in tensors:
            self.embed_tokens = Vocabulary(config.vocab, config.hidden_size, precision)
        self.layers = nn.ModuleDict()
        for block in (unit.block for unit in units if unit.block):
            kind = MtpModule if block.depth else Block
            self.layers[str(block.index)] = kind(block, build.under(f"layers.{block.index}"))
        if "norm.weight" in tensors:
            self.norm = build.norm("norm")
        if HEAD in tensors:
            self.lm_head = Vocabulary(config.vocab, config.hidden_size, precision)
        check_tensors(self, tensors.values())
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                module.name = name

    @property
    def head(self) -> Vocabulary:
        return self.embed_tokens if self.config.tie_word_embeddings else self.lm_head

    def blocks(self) -> Iterator[tuple[int, Block]]:
        """The blocks and MTP modules that it holds, each with its index."""
        return ((int(index), cast(Block, block)) for index, block in self.layers.items())

    def block_layers(self) -> Iterator[Layer]:
        """The layers of those blocks."""
        return (layer for _, block in self.blocks() for layer in block.layers)

    def routers(self) -> Iterator[tuple[int, Router]]:
        """Its routers, each with its block's index."""
        return ((i, each) for i, block in self.blocks() for each in block.mlp.modules() if isinstance(each, Router))

    def empty_residual(self, tokens: int, device: torch.device) -> Tensor:
        """An unset tensor that can hold what passes between two blocks for this many tokens, or its gradient."""
        return torch.empty(tokens, self.config.hidden_size, dtype=self.precision.dtype, device=device)

    def context(self, batch: Batch, recompute: str = "none") -> Context:
        """What the layers need of a batch of whole sequences."""
        ranks, documents, positions = self.context_parallel, batch.documents, None
        if ranks.size > 1:  # attention then needs a mask even for one document, to place its queries among the keys
            positions = ranks.positions(batch.ids.shape[1] // ranks.size, batch.ids.device)
            documents = torch.zeros_like(batch.ids) if documents is None else documents
        return Context(
            ids=ranks.own(batch.ids),
            rotate=rotation(self.config, ranks.own(batch.positions).flatten()),
            future_ids=ranks.own(batch.future_ids, dim=2),
            padding=ranks.own(batch.padding, dim=2),
            documents=None if batch.documents is None else ranks.own(batch.documents),
            mask=None if documents is None else document_mask(documents, positions),
            recompute=recompute,
            whole=batch,
            context_parallel=ranks,
            query_positions=positions,
        )

    def embed(self, ids: Tensor) -> Tensor:
        """From ids [B, S] to the embeddings of this rank's tokens."""
        return self.sequence_parallel.scatter(self.embed_tokens.embed(ids.flatten()))

    def run(self, context: Context, span: range | None = None, hidden: Tensor | None = None) -> StageOutput:
        """Runs a span of units, or all. `hidden` is what the unit before them gave, unless they start the model."""
        out = StageOutput(self.embed(context.ids) if hidden is None else hidden)
        for unit in self.spec.units if span is None else self.spec.units[span.start : span.stop]:
            if unit.block is None and unit.predicts:
                out.hidden = out.head_inputs[0] = self.norm(out.hidden)
            elif unit.block and unit.block.depth:
                assert context.future_ids is not None
                self.run_depth(unit.block.depth, context.future_ids[unit.block.depth - 1], context, out)
            elif unit.block:
                out.hidden = self._run_block(unit.block.index, context, out)
        return out

    def run_depth(self, depth: int, future_ids: Tensor, context: Context, out: StageOutput) -> None:
        """Runs one MTP depth on `out.hidden`, and adds its results to `out`. `future_ids` are `depth` places on."""
        block = self.spec.blocks[self.config.num_hidden_layers + depth - 1]
        future = self.embed(future_ids) if block.is_chained else None
        out.head_inputs[depth] = self._run_block(block.index, context, out, future)
        if block.is_chained:  # parallel heads all read the trunk's output
            out.hidden = out.head_inputs[depth]

    def _run_block(self, index: int, context: Context, out: StageOutput, future: Tensor | None = None) -> Tensor:
        state: BlockState = self.layers[str(index)](out.hidden, context, future)
        if state.routing is not None:
            out.routings[index] = state.routing
        for name, loss in state.losses:
            out.losses[name].append(loss)
        return state.hidden

    def forward(self, input_ids: Tensor) -> Output:
        """The logits of the trunk and of each MTP depth, for token ids [B, S]."""
        if input_ids.dim() != 2 or not input_ids.numel() or input_ids.is_floating_point():
            raise ValueError(f"input_ids must be integers of shape [batch, length], not {list(input_ids.shape)}")
        samples = nn.functional.pad(input_ids.long(), (0, 1))  # a sample ends with a target, which is not used here
        out = self.run(self.context(Batch.from_samples(samples, self.config.num_nextn_predict_layers)))
        logits = [
            self.head(hidden).view(*input_ids.shape, -1)[:, : max(input_ids.shape[1] - depth, 0)]
            for depth, hidden in out.head_inputs.items()
        ]
        return Output(logits[0], logits[1:])
