"""Data parallelism with FSDP2, as ZeRO stage 1, 2 or 3. This is the one module that uses FSDP's private API.

Master weights are sharded at every stage. The stages differ in what FSDP is told to do between micro-batches: stage 1
keeps the gathered weights and the unreduced gradients until the step ends, stage 2 reduce-scatters the gradients after
each backward, and stage 3 also drops a block's gathered weights after each use.

Weights are gathered in FP32, because autograd would round the gradient of a narrower copy.
"""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from megatrain.model.layers.moe import MoE
from megatrain.parallel.model_part import ModelPart
from megatrain.private_api import require_private_api


class DataParallel:
    """Shards a rank's part of the model in place, and tells FSDP when to reduce. A step is `accumulate` to `finish`.

    Each block is gathered as a whole, but for routed experts that have a mesh of their own, which are gathered apart.
    The root module has the rest, such as the embedding and the head. `some_mesh` is the dense weights' data-parallel
    mesh or the experts', whichever exists: FSDP needs a root with a mesh even if only the experts are sharded.
    """

    def __init__(self, part: ModelPart, some_mesh: DeviceMesh) -> None:
        dense_mesh, expert_mesh = part.mesh.dense_copies, part.mesh.expert_copies
        self.zero_stage = part.layout.parallel.zero_stage
        self.pipelined = part.layout.parallel.pp > 1
        # FSDP leaves these alone: with no other rank to share them with, it would only keep a second copy.
        self.unshared = {
            parameter
            for name, parameter in part.model.named_parameters()
            if (expert_mesh if part.placements[name].cut_by == "ep" else dense_mesh) is None
        }
        reshard_after_forward = self.zero_stage == 3
        for _, block in part.model.blocks():
            if isinstance(block.mlp, MoE) and expert_mesh is not None and expert_mesh is not dense_mesh:
                self._shard(block.mlp.experts, expert_mesh, reshard_after_forward)
            if dense_mesh is not None:
                self._shard(block, dense_mesh, reshard_after_forward)
        root_mesh = some_mesh if dense_mesh is None else dense_mesh
        self.root = self._shard(part.objective, root_mesh, reshard=False)
        require_private_api("torch", self.root, "_get_fsdp_state")
        require_private_api("torch", self.root._get_fsdp_state(), "_register_root_post_backward_final_callback")

    def _shard(self, module: nn.Module, mesh: DeviceMesh, reshard: bool) -> FSDPModule:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=reshard, ignored_params=self.unshared)
        # The loss is already divided by global counts, so every reduction is a plain sum.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded

    def accumulate(self) -> None:
        """Starts a step. Until `reduce_next`, each backward keeps whatever the ZeRO stage does not shard."""
        self.root.set_is_last_backward(self.zero_stage > 1)
        self.root.set_requires_gradient_sync(self.zero_stage > 1)
        self.root.set_reshard_after_backward(self.zero_stage > 2)
        # Replicas need to meet only in the last backward, but under a pipeline each stage has a last one of its own.
        self.root.set_requires_all_reduce(self.pipelined)

    def reduce_next(self) -> None:
        """Makes the next backward the step's last, which reduces each block's gradients as it leaves the block."""
        self.root.set_is_last_backward(True)
        self.root.set_requires_gradient_sync(True)
        self.root.set_reshard_after_backward(True)

    def finish(self) -> None:
        """Reduces the gradients that are left, if any, and returns all weights to their shards.

        FSDP does both in a callback at the end of a backward pass. Validation has no such pass, and a pipeline's
        delayed weight gradients come after the last one. So this runs an empty pass, which only queues that callback.
        The public `finalize_backward` of torch 2.16 does not serve: it may not follow a forward without a backward.
        """
        self.reduce_next()
        state = self.root._get_fsdp_state()
        nothing = torch.zeros((), requires_grad=True)
        nothing.register_hook(lambda _: state._register_root_post_backward_final_callback())
        nothing.backward()
