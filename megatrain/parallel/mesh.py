"""Arranges the job's ranks in a grid, and makes a process group for each kind of parallelism.

There are two grids over the same ranks, with the axis along which the rank number changes fastest last:

    dense mesh    pp × replicate × shard × tp    for everything but the routed experts
    expert mesh   pp × replicate × shard × ep    for the routed experts, which tensor parallelism does not cut

Data parallelism is `replicate × shard`: FSDP shards weights along `shard`, and keeps replicas along `replicate`. The
expert mesh cuts the same `shard × tp` ranks anew, so its `shard` axis has another size, as in Megatron's expert data
parallelism. The two kinds that move activations in every layer thus fall on neighbouring ranks, inside a node, and the
pipeline, which moves least, spans the most.

Context parallelism has no axis in these grids. Its ranks are neighbours within `replicate × shard`, which read the same
samples and take different tokens of them.
"""

from dataclasses import dataclass

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from megatrain.config.layout import Layout
from megatrain.parallel.launchers import common_node_size, read_launch
from megatrain.parallel.world import World
from megatrain.spec.routing import relays_in_node


@dataclass(frozen=True)
class Axis:
    """One kind of parallelism as this rank sees it: its rank in the group, and the group. The default is unused."""

    rank: int = 0
    size: int = 1
    group: ProcessGroup | None = None


class Mesh:
    """This rank's place on each axis. All ranks create one together, as that creates the process groups.

    `pp`, `tp`, `cp`, `ep`, `replicate` and `dp` are axes. `dp` has no group: it only says which samples a rank reads.

    `dense_copies` and `expert_copies` are the meshes that FSDP works on: the ranks that compute with the same dense
    weights, or the same experts, on different tokens. Each is None if this rank is the only such one, and they are the
    same object if the two grids are the same.

    `relays` is an expert group's ranks in each node if tokens take two hops, and otherwise 1. All ranks have the same.
    """

    def __init__(self, layout: Layout, world: World) -> None:
        parallel, shard = layout.parallel, layout.shard_size
        outer = {"pp": parallel.pp, "replicate": layout.copies // shard}
        dense_mesh = _device_mesh(world, outer | {"shard": shard, "tp": parallel.tp})
        expert_mesh = dense_mesh
        if parallel.tp > 1 or parallel.ep > 1:
            expert_mesh = _device_mesh(world, outer | {"shard": shard * parallel.tp // parallel.ep, "ep": parallel.ep})

        self.pp = _axis(dense_mesh, "pp")
        self.replicate = _axis(dense_mesh, "replicate")
        self.tp = _axis(dense_mesh, "tp")
        self.ep = _axis(expert_mesh, "ep") if parallel.ep > 1 else Axis()
        self.cp = Axis()
        if parallel.cp > 1:
            sizes = {"others": parallel.pp * layout.dp, "cp": parallel.cp, "tp": parallel.tp}
            self.cp = _axis(_device_mesh(world, sizes), "cp")
        self.dp = Axis(rank=world.rank // parallel.token_shares % layout.dp, size=layout.dp)
        self.dense_copies = _data_parallel_mesh(dense_mesh)
        self.expert_copies = self.dense_copies if expert_mesh is dense_mesh else _data_parallel_mesh(expert_mesh)
        self.relays = 1
        if parallel.ep > 1:
            node_size = parallel.node_size or common_node_size(world.gather(read_launch().local_rank))
            self.relays = relays_in_node(parallel.ep, node_size)
        self._world = world

    def describe_experts(self) -> str:
        """Returns, for the log, how tokens reach their experts under expert parallelism."""
        if self.relays > 1:
            nodes = self.ep.size // self.relays
            return f"on {nodes} nodes of {self.relays} ranks; a token goes once to each node, and is spread there"
        return f"on {self.ep.size} ranks; a token goes straight to each rank"

    def whole_stage(self) -> Axis:
        """Returns an axis over all ranks of this pipeline stage. Every rank of the job must call this together."""
        sizes = {"pp": self.pp.size, "stage": self._world.size // self.pp.size}
        return _axis(_device_mesh(self._world, sizes), "stage")


def _device_mesh(world: World, sizes: dict[str, int]) -> DeviceMesh | None:
    """Returns a grid with these axes, or None in a job of one rank, which has no process groups."""
    if world.size == 1:
        return None
    return init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _axis(mesh: DeviceMesh | None, name: str) -> Axis:
    if mesh is None:
        return Axis()
    return Axis(mesh.get_local_rank(name), mesh[name].size(), mesh.get_group(name))


def _data_parallel_mesh(mesh: DeviceMesh | None) -> DeviceMesh | None:
    """Returns a grid's data-parallel axes, if they hold several ranks. FSDP takes two axes to mean hybrid sharding."""
    if mesh is None:
        return None
    data_parallel = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    return data_parallel if data_parallel.size() > 1 else None
