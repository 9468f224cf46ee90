"""The default engine: FSDP2 under tensor, expert and pipeline parallelism. On one rank it is just the model.

FSDP sums the gradients over the data- and context-parallel ranks. Two more sums are left to this module: over the
tensor-parallel ranks, for weights that each of them has whole, and over the pipeline stages that have a copy of the
embedding or head.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from megatrain.kernels.torch_private import allocate
from megatrain.model.objective import MicroBatch
from megatrain.parallel.model_part import ModelPart
from megatrain.parallel.overlap import SaveState, nothing_to_save
from megatrain.parallel.pipeline import StageRunner
from megatrain.parallel.shards import Placement, Shard
from megatrain.parallel.world import World
from megatrain.spec.model import EMBEDDING, HEAD


class TorchEngine:
    """An `Engine`."""

    def __init__(self, part: ModelPart, world: World) -> None:
        self.part, self.data_parallel = part, None
        self.save_pass_state: SaveState = nothing_to_save
        precision, mesh = part.model.precision, part.mesh
        precision.accumulate_in_place = True
        if (copies := mesh.dense_copies or mesh.expert_copies) is not None:
            from megatrain.parallel.fsdp import DataParallel  # a second of imports that one rank does not need
            from megatrain.parallel.fsdp_passes import FsdpPassState

            self.data_parallel = DataParallel(part, copies)
            self.save_pass_state = FsdpPassState(part.objective).save
        if part.layout.parallel.zero_stage == 3:
            part.release_weights_after_use()
        allocate(part.objective, world.device)  # through FSDP's root, which would otherwise move its shards later
        if self.data_parallel is not None:
            self.data_parallel.gather_narrow_weights(part.model)
        self.wgrad_queues = part.queue_wgrads()
        self.vocabulary_groups = _vocabulary_groups(part, world)

    def run(self, batches: Sequence[MicroBatch]) -> None:
        part, fsdp = self.part, self.data_parallel
        runner = StageRunner(part.objective, part.layout, part.mesh.pp, batches, self.save_pass_state)
        for queue in self.wgrad_queues:
            queue.start_step(len(batches))
        if fsdp is None:
            runner.run()
        else:
            fsdp.accumulate()
            runner.run(before_last_backward=fsdp.reduce_next)
            fsdp.finish()
        if any(queue.parts for queue in self.wgrad_queues):
            raise RuntimeError("a layer of experts missed a micro-batch's backward, so its gradient is incomplete")
        if torch.is_grad_enabled() and (part.mesh.tp.size > 1 or self.vocabulary_groups):
            self._sum_copies()

    def _sum_copies(self) -> None:
        """Adds up the gradients of weights that several tensor ranks or several stages hold."""
        grads = [(shard, shard.grad) for shard in self.shards() if shard.grad is not None]
        partial = [grad for shard, grad in grads if shard.placement.cut_by is None]
        if self.part.mesh.tp.size > 1 and partial:
            total = torch.cat(partial)
            dist.all_reduce(total, group=self.part.mesh.tp.group)
            for grad, summed in zip(partial, total.split([len(grad) for grad in partial]), strict=True):
                grad.copy_(summed)
        for shard, grad in grads:
            if shard.name in self.vocabulary_groups:
                dist.all_reduce(grad, group=self.vocabulary_groups[shard.name])

    def shards(self) -> list[Shard]:
        found = []
        for name, tensor in self.part.model.state_dict(keep_vars=True).items():
            placement, start = self.part.placements[name], 0
            if sharded := hasattr(tensor, "device_mesh"):  # FSDP gives each rank the same number of rows, or the rest
                rows = math.ceil(len(tensor) / tensor.device_mesh.size(-1))
                start = rows * tensor.device_mesh.get_local_rank("shard") * len(placement.columns)
            grad = None if tensor.grad is None else _local(tensor.grad)
            primary = self._is_primary(name, placement, sharded)
            found.append(Shard(name, placement, start, _local(tensor), grad, tensor.requires_grad, primary))
        return found

    def _is_primary(self, name: str, placement: Placement, sharded: bool) -> bool:
        """Whether this rank is the first along every axis on which other ranks keep the same values."""
        mesh = self.part.mesh
        first_copy = mesh.dp.rank == mesh.cp.rank == 0
        first_in_data = mesh.replicate.rank == 0 if sharded else first_copy or placement.cut_by == "ep"
        first_in_tensor = mesh.tp.rank == 0 or placement.cut_by is not None
        first_in_pipeline = name not in self.vocabulary_groups or dist.get_rank(self.vocabulary_groups[name]) == 0
        return first_in_data and first_in_tensor and first_in_pipeline

    def weights_changed(self) -> None:
        self.part.model.zero_grad()
        self.part.model.precision.invalidate()


def _local(tensor: Tensor) -> Tensor:
    """A flat view of what this rank has of a tensor, which FSDP may have sharded."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().view(-1)


def _vocabulary_groups(part: ModelPart, world: World) -> dict[str, ProcessGroup]:
    """For the embedding and the head, the ranks along the pipeline that hold a copy, if this rank is one of several."""
    spec, layout = part.model.spec, part.layout
    held = [
        spec.parameters_of([spec.units[unit] for unit in layout.units_of(rank)]) for rank in range(layout.parallel.pp)
    ]
    ranks_per_stage, groups = world.size // layout.parallel.pp, {}
    for name in (EMBEDDING, HEAD):
        holders = [rank for rank, tensors in enumerate(held) if name in tensors]
        if len(holders) > 1:
            lines = [[rank * ranks_per_stage + offset for rank in holders] for offset in range(ranks_per_stage)]
            group, _ = dist.new_subgroups_by_enumeration(lines)
            if part.mesh.pp.rank in holders:
                groups[name] = group
    return groups
