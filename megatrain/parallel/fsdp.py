"""Data parallelism with FSDP2. This is the one module that uses its private API."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from megatrain.model.moe import MoE
from megatrain.parallel.engine import ModelPart
from megatrain.private_api import require_private_api


class DataParallel:
    """Weights are gathered in FP32: autograd would round the gradient of a narrower copy."""

    def __init__(self, part: ModelPart, some_mesh: DeviceMesh) -> None:
        model, dense, sparse = part.model, part.mesh.dense_copies, part.mesh.expert_copies
        self.zero_stage, self.pipelined = part.layout.parallel.zero_stage, part.layout.parallel.pp > 1
        # On a mesh of one rank FSDP would only keep a second copy.
        self.unshared = {
            parameter
            for name, parameter in model.named_parameters()
            if (sparse if part.placements[name].cut_by == "ep" else dense) is None
        }
        for _, block in model.blocks():
            if isinstance(block.mlp, MoE) and sparse is not None and sparse is not dense:
                self._shard(block.mlp.experts, sparse, self.zero_stage == 3)
            if dense is not None:
                self._shard(block, dense, self.zero_stage == 3)
        self.root = self._shard(part.objective, some_mesh if dense is None else dense, False)
        require_private_api("torch", self.root, "_get_fsdp_state")
        require_private_api("torch", self.root._get_fsdp_state(), "_register_root_post_backward_final_callback")

    def _shard(self, module: nn.Module, mesh: DeviceMesh, reshard: bool) -> FSDPModule:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=reshard, ignored_params=self.unshared)
        # The loss is already divided by global counts, so every reduction is a plain sum.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded

    def accumulate(self) -> None:
        """Until `reduce_next`, keep whatever the ZeRO stage does not shard."""
        self.root.set_is_last_backward(self.zero_stage > 1)
        self.root.set_requires_gradient_sync(self.zero_stage > 1)
        self.root.set_reshard_after_backward(self.zero_stage > 2)
        # Replicas need to meet only in the last backward, but under a pipeline each stage has a last one of its own.
        self.root.set_requires_all_reduce(self.pipelined)

    def reduce_next(self) -> None:
        """The next backward reduces each block's gradients as it leaves the block."""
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
        state, nothing = self.root._get_fsdp_state(), torch.zeros((), requires_grad=True)
        nothing.register_hook(lambda _: state._register_root_post_backward_final_callback())
        nothing.backward()
