"""What the trainer asks of an engine, and the part of the model that either engine gives a rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import nn

from megatrain.config import Config
from megatrain.config.layout import Layout
from megatrain.kernels.torch_private import compile_each_shape
from megatrain.model import Model
from megatrain.model.block import MtpModule
from megatrain.model.delta import DeltaAttention
from megatrain.model.engram import Engram
from megatrain.model.moe import MoE
from megatrain.model.objective import MicroBatch, Objective
from megatrain.model.sparse import SparseAttention
from megatrain.model.table import Table
from megatrain.parallel.expert import split_experts
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.shards import Placement, Shard
from megatrain.parallel.tables import split_tables
from megatrain.parallel.tensor import split_tensors
from megatrain.precision import Precision


class Engine(Protocol):
    """It shards, gathers and reduces. Clipping, the optimizer and checkpoints work on its shards, whichever it is."""

    def run(self, batches: Sequence[MicroBatch]) -> None:
        """Forward. With gradients enabled also backward, leaving each shard's gradient summed over the global batch."""

    def shards(self) -> list[Shard]:
        """Of every parameter and buffer. They are views, valid until the next call of another method."""

    def weights_changed(self) -> None:
        """Follows any write to the shards. Drops gradients and everything derived from the old weights."""


@dataclass(frozen=True)
class ModelPart:
    """A rank's units, cut for tensor and expert parallelism, on the meta device until an engine takes them."""

    objective: Objective
    placements: dict[str, Placement]
    layout: Layout
    mesh: Mesh

    @property
    def model(self) -> Model:
        return self.objective.model

    def release_weights_after_use(self) -> None:
        """Under ZeRO-3, working copies must go when the gathered weights do, or they would add up to the model."""
        release = self.model.precision.release

        def after_forward(block: nn.Module, args: tuple[Any, ...], _: Any) -> None:
            release(block)
            if args[0].requires_grad:
                args[0].register_hook(lambda _: release(block))

        for _, block in self.model.blocks():
            block.register_forward_hook(after_forward)


def build_part(config: Config, layout: Layout, mesh: Mesh, precision: Precision) -> ModelPart:
    with torch.device("meta"):
        model = Model(config.model, precision, layout.units_of(mesh.pp.rank))
        placements = {name: Placement.whole(tuple(tensor.shape)) for name, tensor in model.state_dict().items()}
        for layer, placement in [
            *split_experts(model, mesh.ep),
            *(split_tensors(model, mesh.tp) if mesh.tp.size > 1 else ()),
        ]:
            layer.weight = nn.Parameter(torch.empty(sum(map(len, placement.rows)), len(placement.columns)))
            placements[f"{layer.name}.weight"] = placement
        if config.model.engram_layers:
            placements |= dict(split_tables(model, mesh.whole_stage()))
    _choose_trainable(model, config)
    if config.train.compile:
        _compile_blocks(model, mesh)
    return ModelPart(Objective(model, config.train.recompute, config.train.balance_weight), placements, layout, mesh)


def _compile_blocks(model: Model, mesh: Mesh) -> None:
    """Collectives stay eager, as do layers that loop over runs of tokens, and experts on a mesh of their own."""
    if mesh.tp.size > 1:
        for name in ("gather", "scatter"):
            setattr(model.split, name, torch.compiler.disable(getattr(model.split, name)))
    eager = (SparseAttention, DeltaAttention, Engram, *((MoE,) if mesh.tp.size * mesh.ep.size > 1 else ()))

    def lend_weights(block: nn.Module, _: Any) -> None:
        for layer in block.children():
            if not isinstance(layer, eager):
                model.precision.pin(layer)

    for _, block in model.blocks():
        for layer in block.children():
            if isinstance(layer, eager):
                layer.forward = torch.compiler.disable(layer.forward)
        # Left to itself, Inductor skips the roundings to BF16 inside a fused kernel, and so changes a run's numbers.
        compiled = compile_each_shape(block.compute, options={"emulate_precision_casts": True})
        block.compute = compiled  # type: ignore[method-assign]
        block.register_forward_pre_hook(lend_weights)


def _choose_trainable(model: Model, config: Config) -> None:
    warms_up = config.train.indexer_stage == "warmup"
    everything = not (warms_up or config.train.freeze_trunk)
    model.requires_grad_(everything)
    for module in model.modules():
        if isinstance(module, MtpModule) and config.train.freeze_trunk:
            module.requires_grad_()
        elif isinstance(module, SparseAttention) and warms_up:
            module.warms_up = True
            module.indexer.requires_grad_()
        elif isinstance(module, Table):
            module.trainable = everything


class WithTables:
    """An engine, with the Engram tables that it knows only as buffers."""

    def __init__(self, engine: Engine, model: Model) -> None:
        self.engine, self.run = engine, engine.run
        self.tables = {f"{name}.weight": table for name, table in model.named_modules() if isinstance(table, Table)}

    def shards(self) -> list[Shard]:
        return [self._table(shard) if shard.name in self.tables else shard for shard in self.engine.shards()]

    def _table(self, shard: Shard) -> Shard:
        table = self.tables[shard.name]
        rows, grad = table.gradient() or (None, None)
        return replace(
            shard, grad=None if grad is None else grad.view(-1), rows=rows, trainable=table.trainable, primary=True
        )

    def weights_changed(self) -> None:
        for table in self.tables.values():
            table.drop_gradient()
        self.engine.weights_changed()
