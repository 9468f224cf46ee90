"""Data parallelism with FSDP2, as ZeRO stage 1, 2 or 3. Only this and `fsdp_passes.py` use FSDP's private API.

Master weights are sharded at every stage. The stages differ in what FSDP is told to do between micro-batches: stage 1
keeps the gathered weights and the unreduced gradients until the step ends, stage 2 reduce-scatters the gradients after
each backward, and stage 3 also drops a block's gathered weights after each use.

The linear layers' weights are gathered in the recipe's format, by `narrow_gather.py`, through FSDP's all-gather
extensions. What FSDP takes for such a gathered weight is an FP32 stand-in without values. So its gradient is FP32 from
the GEMM to the optimizer, where autograd would round that of a narrower parameter.
"""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from megatrain.model.layers.moe import MoE
from megatrain.parallel.mesh import Axis
from megatrain.parallel.model_part import ModelPart
from megatrain.parallel.narrow_gather import NarrowWeight, QuantizedWeight, narrow_weight, quantize_shards
from megatrain.precision import Linear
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
        # A part of the residual state may pass through a module unchanged. Nothing ever changes it in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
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
        for stage, span in enumerate(part.layout.stages):
            if part.layout.pipeline_rank(stage) == part.mesh.pp.rank:
                _prefetch_explicitly(part, span, is_first_stage=stage == 0)
        self.root.set_modules_to_backward_prefetch([self.root])  # which is nothing
        self.quantized: list[QuantizedWeight] = []

    def gather_narrow_weights(self, model: nn.Module) -> None:
        """Has FSDP gather the linear layers' weights in the recipe's format. Call it once the shards have memory."""
        for layer in model.modules():
            if not (isinstance(layer, Linear) and isinstance(layer.weight, DTensor)):
                continue
            require_private_api("torch", layer.weight, "_local_tensor")
            mesh, shard = layer.weight.device_mesh, layer.weight._local_tensor
            shards = Axis(mesh.get_local_rank("shard"), mesh.size(-1), mesh.get_group("shard"))
            if weight := narrow_weight(layer, shard.detach(), shards):
                layer.gathered = weight
                _extend_all_gather(shard, weight)
                if isinstance(weight, QuantizedWeight):
                    self.quantized.append(weight)

    def _shard(self, module: nn.Module, mesh: DeviceMesh, reshard: bool) -> FSDPModule:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=reshard, ignored_params=self.unshared)
        # The loss is already divided by global counts, so every reduction is a plain sum.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded

    def accumulate(self) -> None:
        """Starts a step. Until `reduce_next`, each backward keeps whatever the ZeRO stage does not shard."""
        quantize_shards(self.quantized)  # the root's forward makes FSDP's streams wait for this, as for the optimizer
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
        for weight in self.quantized:  # the callback has made this stream wait for every gather
            weight.prepared = ()


def _prefetch_explicitly(part: ModelPart, span: range, is_first_stage: bool) -> None:
    """Has each block of a stage start the gathers of the block that runs next.

    Left to itself, FSDP starts a forward's gather when the host reaches the block, and expert parallelism's syncs keep
    the host from running ahead. In backward it guesses from the order of the forwards, wrongly in a pipeline.
    """
    units = part.model.spec.units[span.start : span.stop]
    blocks = [part.model.layers[str(unit.block.index)] for unit in units if unit.block]
    # For each block, what FSDP gathers apart: the block, its experts, or both in that order.
    groups = [modules for block in blocks if (modules := _gathered_apart(block))]
    for modules, following in pairwise([*groups, []]):
        # FSDP cannot tell that experts are being recomputed, unless it gathers the block around them too.
        if modules[0] in blocks or part.objective.recompute != "blocks":
            modules[0].set_modules_to_forward_prefetch(modules[1:] + following)
    for preceding, modules in pairwise([[], *groups]):
        for module in modules:
            module.set_modules_to_backward_prefetch([module])  # which is nothing; an empty list leaves it to FSDP
        # Backward reaches the experts almost at once, and their own gather must not queue behind these.
        wanted = [module for module in preceding if _trains(module) or not is_first_stage]
        modules[-1].set_modules_to_backward_prefetch([modules[-1], *wanted])


def _gathered_apart(block: nn.Module) -> list[Any]:
    return [module for module in block.modules() if isinstance(module, FSDPModule)]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _extend_all_gather(shard: Tensor, weight: NarrowWeight) -> None:
    """Gives a shard the two hooks by which FSDP gathers something else in its place."""
    experts, rows, columns = weight.shape
    stand_in = _StandIn(shard.detach().new_full((), torch.nan).expand(experts * rows, columns))

    def before(mesh: DeviceMesh) -> tuple[Sequence[Tensor], None]:
        """With the longer of its two signatures, FSDP refuses messages of another shape than an uneven shard's."""
        return weight.messages(), None

    def after(received: Sequence[Tensor], *_: Any, out: Tensor | None = None) -> tuple[_StandIn, list[Tensor]]:
        weight.received = received
        return stand_in, []

    vars(shard).update(fsdp_pre_all_gather=before, fsdp_post_all_gather=after)


class _StandIn:
    """Becomes the gathered parameter: one NaN, expanded to the weight's shape, which spoils any result that reads it.

    FSDP makes the parameter with `torch.as_strided`, which would refuse that tensor for its lack of storage.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        return args[0].parameter if function is torch.as_strided else NotImplemented
