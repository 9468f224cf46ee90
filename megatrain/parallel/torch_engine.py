"""The default engine: FSDP2 under tensor, expert and pipeline parallelism. On one rank it is just the model."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from megatrain.config.account import units
from megatrain.kernels.torch_private import allocate
from megatrain.model.objective import MicroBatch
from megatrain.parallel.engine import ModelPart
from megatrain.parallel.pipeline import StageRunner
from megatrain.parallel.shards import Shard
from megatrain.parallel.world import World


class TorchEngine:
    def __init__(self, part: ModelPart, world: World) -> None:
        self.part, self.data_parallel = part, None
        precision, mesh = part.model.precision, part.mesh
        precision.accumulate_in_place = True
        if (copies := mesh.dense_copies or mesh.expert_copies) is not None:
            from megatrain.parallel.fsdp import DataParallel  # a second of imports that one rank does not need

            self.data_parallel = DataParallel(part, copies)
        if part.layout.parallel.zero_stage == 3:
            part.release_weights_after_use()
        allocate(part.model, world.device)
        self.table_groups = _table_groups(part, world)

    def run(self, batches: Sequence[MicroBatch]) -> None:
        part, fsdp = self.part, self.data_parallel
        runner = StageRunner(part.objective, part.layout, part.mesh.pp, batches)
        if fsdp is None:
            runner.run()
        else:
            fsdp.accumulate()
            runner.run(before_last_backward=fsdp.reduce_next)
            fsdp.finish()
        if torch.is_grad_enabled() and (part.mesh.tp.size > 1 or self.table_groups):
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
            if shard.name in self.table_groups:
                dist.all_reduce(grad, group=self.table_groups[shard.name])

    def shards(self) -> list[Shard]:
        mesh, found = self.part.mesh, []
        for name, tensor in self.part.model.state_dict(keep_vars=True).items():
            placement = self.part.placements[name]
            value, start = _local(tensor), 0
            if sharded := hasattr(tensor, "device_mesh"):  # FSDP gives each rank the same number of rows, or the rest
                rows = -(-len(tensor) // tensor.device_mesh.size(-1))
                start = rows * tensor.device_mesh.get_local_rank("shard") * len(placement.columns)
            primary = (
                (mesh.replicate.rank == 0 if sharded else mesh.dp.rank == 0 or placement.cut_by == "ep")
                and (mesh.tp.rank == 0 or placement.cut_by is not None)
                and (name not in self.table_groups or dist.get_rank(self.table_groups[name]) == 0)
            )
            grad = None if tensor.grad is None else _local(tensor.grad)
            found.append(Shard(name, placement, start, value, grad, tensor.requires_grad, primary))
        return found

    def weights_changed(self) -> None:
        self.part.model.zero_grad()
        self.part.model.precision.invalidate()


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().view(-1)


def _table_groups(part: ModelPart, world: World) -> dict[str, ProcessGroup]:
    """For the embedding and the head, the ranks along the pipeline that hold a copy, if this is one of several."""
    config, layout = part.model.config, part.layout
    every, stride = units(config, 1), world.size // layout.parallel.pp
    holders: dict[str, set[int]] = {"embed_tokens.weight": set(), "lm_head.weight": set()}
    for rank in range(layout.parallel.pp):
        for unit in (every[index] for index in layout.units_of(rank)):
            if unit.embeds:
                holders["embed_tokens.weight"].add(rank)
            if unit.predicts:
                holders["embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"].add(rank)
    groups = {}
    for name, ranks in holders.items():
        if len(ranks) > 1:
            lines = [[rank * stride + offset for rank in sorted(ranks)] for offset in range(stride)]
            group, _ = dist.new_subgroups_by_enumeration(lines)
            if part.mesh.pp.rank in ranks:
                groups[name] = group
    return groups
