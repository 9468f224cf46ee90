"""Builds the part of the model that one rank runs: its stages' units, cut for tensor and expert parallelism.

All of it is derived from the specs. The part stays on the meta device, taking no memory, until an engine shards it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from megatrain.config import Config
from megatrain.config.layout import Layout
from megatrain.config.wgrads import merged_wgrads
from megatrain.model import Model
from megatrain.model.embedding import Vocabulary
from megatrain.model.experts import Experts
from megatrain.model.objective import Objective
from megatrain.parallel.compilation import compile_blocks
from megatrain.parallel.context import share_sequences
from megatrain.parallel.expert import insert_dispatcher
from megatrain.parallel.mesh import Axis, Mesh
from megatrain.parallel.shards import Placement
from megatrain.parallel.tables import insert_table_exchange, lookup_tables
from megatrain.parallel.tensor import insert_collectives
from megatrain.precision import Linear, Precision
from megatrain.precision.wgrad_queue import WgradQueue
from megatrain.spec.parameters import Cut


@dataclass(frozen=True)
class ModelPart:
    objective: Objective
    placements: dict[str, Placement]
    """Where each of its tensors lies in the whole model's."""
    layout: Layout
    mesh: Mesh
    merged_wgrads: int
    """The micro-batches that may share one wgrad GEMM of the experts."""

    @property
    def model(self) -> Model:
        return self.objective.model

    def queue_wgrads(self) -> list[WgradQueue]:
        """Gives each layer of routed experts a queue for its wgrads, if merging them pays here, and returns those."""
        if self.merged_wgrads == 1 or not self.model.precision.kernels.merges_weight_gradients():
            return []
        queues = []
        all_experts = [module for module in self.model.modules() if isinstance(module, Experts)]
        for turn, experts in enumerate(all_experts):
            for layer in (experts.gate_up_proj, experts.down_proj):
                layer.wgrad_queue = WgradQueue(self.merged_wgrads, turn)
                queues.append(layer.wgrad_queue)
        return queues

    def release_weights_after_use(self) -> None:
        """Drops a block's quantised weights when ZeRO 3 drops the gathered ones, or they would add up to the model."""
        release = self.model.precision.release

        def after_forward(block: nn.Module, args: tuple[Any, ...], _: Any) -> None:
            release(block)
            if args[0].requires_grad:  # the input's gradient marks the end of the block's backward
                args[0].register_hook(lambda _: release(block))

        for _, block in self.model.blocks():
            block.register_forward_hook(after_forward)


def build_part(config: Config, layout: Layout, mesh: Mesh, precision: Precision) -> ModelPart:
    """All ranks call this together."""
    with torch.device("meta"):
        model = Model(config.model, precision, layout.units_of(mesh.pp.rank))
    parameters = model.spec.parameters
    has_tables = any(parameter.cut is Cut.LOOKUP_TABLE for parameter in parameters.values())
    stage = mesh.whole_stage() if has_tables else Axis()
    placements = {name: Placement.of(parameters[name], mesh.tp, mesh.ep, stage) for name in model.state_dict()}
    for name, placement in placements.items():
        if placement.cut_by is not None:
            _cut(model, name, placement)
    if mesh.tp.size > 1:
        insert_collectives(model, mesh.tp)
    if mesh.cp.size > 1:
        share_sequences(model, mesh.cp)
    if mesh.ep.size > 1:
        insert_dispatcher(model, mesh)
    if stage.size > 1:
        insert_table_exchange(model, stage)
    _prepare_training(model, config)
    if config.train.compile:
        compile_blocks(model, mesh)
    objective = Objective(model, config.train.recompute, config.train.balance_weight, config.train.z_loss_weight)
    return ModelPart(objective, placements, layout, mesh, merged_wgrads(config, layout, config.train.recompute))


def _cut(model: Model, name: str, placement: Placement) -> None:
    """Replaces a whole tensor with this rank's part of it."""
    path, _, attribute = name.rpartition(".")
    module, part = model.get_submodule(path), torch.empty(placement.local_shape, device="meta")
    setattr(module, attribute, nn.Parameter(part) if isinstance(getattr(module, attribute), nn.Parameter) else part)
    if isinstance(module, Vocabulary):
        module.first_id = placement.rows[0].start
    elif isinstance(module, Linear) and module.experts > 1:  # a rank has whole experts, or whole groups
        module.experts = module.experts * len(part) // placement.shape[0]


def _prepare_training(model: Model, config: Config) -> None:
    """Freezes whatever this run does not train, and shows the layers the run's config."""
    paths = model.spec.trained_modules(config)

    def trains(name: str) -> bool:
        return paths is None or any(name.startswith(f"{path}.") for path in paths)

    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name))
    for name, table in lookup_tables(model).items():
        table.trainable = trains(name)
    for layer in model.block_layers():
        layer.prepare_training(config)
