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
from megatrain.model.connection import add_connection
from megatrain.model.context import Context
from megatrain.model.context_parallel import ContextGroup, ContextParallel
from megatrain.model.embedding import Vocabulary
from megatrain.model.layer import Layer
from megatrain.model.rope import rotation
from megatrain.model.router import Router, Routing
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.precision import Linear, Precision
from megatrain.spec.chunks import chunks_per_rank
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
    """The residual state [T, `Unit.input_width`], for the next unit. After the head's, it is what MTP reads."""
    head_inputs: dict[int, Tensor] = field(default_factory=dict)
    """The normed outputs that the head turns into logits, by depth. The trunk is depth 0."""
    routings: dict[int, Routing] = field(default_factory=dict)
    """By block."""
    losses: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """The layers' auxiliary losses, by name."""
    kept: Tensor | None = None
    """Within a span: the state's kept vectors. They join `hidden` only at its end, so that no block copies them."""


class Model(nn.Module):
    """Holds the units with the given numbers, or all. Its weights start unset: see `initialisation.py`."""

    def __init__(self, config: ModelConfig, precision: Precision, held: Iterable[int] | None = None) -> None:
        super().__init__()
        self.config, self.spec, self.precision = config, model_spec(config), precision
        self.sequence_parallel, self.context_group = SequenceParallel(), ContextGroup()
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
            head = self.spec.units[config.num_hidden_layers + 1]
            self.output_connections = [add_connection(self, connection, build) for connection in head.connections]
            self.norm = build.norm("norm")
        if HEAD in tensors:
            self.lm_head = Vocabulary(config.vocab, config.hidden_size, precision)
        check_tensors(self, tensors.values())
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                module.name = name

    @property
    def holds_head(self) -> bool:
        """Whether it holds the unit with the final norm and the head. Of a pipeline's stages, only one does."""
        return hasattr(self, "norm")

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

    def empty_residual(self, tokens: int, device: torch.device, unit: int) -> Tensor:
        """An unset tensor that can hold what enters the unit with this number for so many tokens, or its gradient."""
        return torch.empty(tokens, self.spec.units[unit].input_width, dtype=self.precision.dtype, device=device)

    def context(self, batch: Batch, recompute: str = "none") -> Context:
        """What the layers need of a batch of whole sequences."""
        ranks, documents, positions = self._deal_chunks(batch), batch.documents, None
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

    def _deal_chunks(self, batch: Batch) -> ContextParallel:
        group = self.context_group
        if group.size == 1:
            return ContextParallel()
        if batch.documents is None:
            return ContextParallel.zigzag(group, batch.ids.device)
        chunks = chunks_per_rank(self.spec.layers, batch.ids.shape[1] // group.size, masks_documents=True)
        return ContextParallel.by_cost(group, batch.documents, chunks)

    def embed(self, ids: Tensor) -> Tensor:
        """From ids [B, S] to the embeddings of this rank's tokens."""
        return self.sequence_parallel.scatter(self.embed_tokens.embed(ids.flatten()))

    def run(self, context: Context, span: range | None = None, hidden: Tensor | None = None) -> StageOutput:
        """Runs a span of units, or all. `hidden` is what the unit before them gave, unless they start the model."""
        out = StageOutput(self.embed(context.ids) if hidden is None else hidden)
        units = self.spec.units if span is None else self.spec.units[span.start : span.stop]
        if units and units[0].state.kept:
            widths = [vectors * self.config.hidden_size for vectors in units[0].state]
            out.hidden, out.kept = (part.contiguous() for part in out.hidden.split(widths, 1))
        for unit in units:
            if unit.block is None and unit.predicts:
                self._end_trunk(out)
            elif unit.block and unit.block.depth:
                assert context.future_ids is not None
                self.run_depth(unit.block.depth, context.future_ids[unit.block.depth - 1], context, out)
            elif unit.block:
                state = self._run_block(unit.block.index, context, out)
                out.hidden, out.kept = state.hidden, state.kept
        if out.kept is not None:
            out.hidden, out.kept = torch.cat([out.hidden, out.kept], 1), None
        return out

    def _end_trunk(self, out: StageOutput) -> None:
        """Collapses the state to one vector and norms it for the head, and leaves in `out` what MTP reads."""
        x = out.hidden
        for connection in self.output_connections:  # there is one at most
            x = connection(x, out.kept).input
        out.head_inputs[0], out.kept = self.norm(x), None
        if not any(connection.spec.feeds_mtp for connection in self.output_connections):
            out.hidden = out.head_inputs[0]

    def run_depth(self, depth: int, future_ids: Tensor, context: Context, out: StageOutput) -> None:
        """Runs one MTP depth on `out.hidden`, and adds its results to `out`. `future_ids` are `depth` places on."""
        block = self.spec.blocks[self.config.num_hidden_layers + depth - 1]
        future = self.embed(future_ids) if block.is_chained else None
        state = self._run_block(block.index, context, out, future)
        assert state.head_input is not None
        out.head_inputs[depth] = state.head_input
        if block.is_chained:  # parallel heads all read the trunk's output
            out.hidden = state.hidden

    def _run_block(self, index: int, context: Context, out: StageOutput, future: Tensor | None = None) -> BlockState:
        state: BlockState = self.layers[str(index)](out.hidden, context, future, out.kept)
        if state.routing is not None:
            out.routings[index] = state.routing
        for name, loss in state.losses:
            out.losses[name].append(loss)
        return state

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
