"""DeepSpeed ZeRO 1, 2 and 3. This is the one module that uses its private API.

DeepSpeed partitions, reduces and gathers FP32 weights. It never steps: the trainer's optimizer updates its partitions
in place, so clipping, skipping and checkpoints are the same in both engines.
"""

import atexit
import logging
import os
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.errors import UserError
from megatrain.model.block import Block
from megatrain.model.embedding import Vocabulary
from megatrain.model.objective import MicroBatch
from megatrain.parallel.engine import ModelPart
from megatrain.parallel.shards import Shard
from megatrain.parallel.world import World
from megatrain.private_api import require_private_api

LARGEST_BUCKET = 1 << 27  # elements
# What this module uses of DeepSpeed's optimizers.
ZERO_3_API = ("get_local_fp32_grad_for_param", "empty_partition_cache", "parameter_offload.get_param_coordinator")
ZERO_1_AND_2_API = (
    "single_partition_of_fp32_groups",
    "parallel_partitioned_bit16_groups",
    "real_dp_process_group",
    "_link_all_hp_params",
    "update_lp_params",
    "bit16_groups",
    "all_grad_tensors",
    "averaged_gradients",
)


class DeepSpeedEngine:
    def __init__(self, part: ModelPart, world: World) -> None:
        deepspeed = _start(world)
        self.part, self.world, self.stage = part, world, part.layout.parallel.zero_stage
        self.accelerator, self.has_gradients = deepspeed.get_accelerator(), False
        config = deepspeed_config(part)
        # ZeRO 1 reads `.grad` after the last backward. The others act on each gradient as autograd hands it over.
        part.model.precision.accumulate_in_place = self.stage == 1
        hooks = [
            (block._forward_pre_hooks, key) for _, block in part.model.blocks() for key in block._forward_pre_hooks
        ]
        if self.stage == 3:
            _partition_weights(deepspeed, part, world, config)
        else:
            part.model.to_empty(device=world.device)
        unused = torch.optim.SGD(_parameter_groups(deepspeed, part))  # it only tells DeepSpeed the groups
        self.engine, self.zero, _, _ = deepspeed.initialize(model=part.objective, optimizer=unused, config=config)
        require_private_api("deepspeed", self.zero, *(ZERO_3_API if self.stage == 3 else ZERO_1_AND_2_API))
        for table, key in hooks:  # ours follow the gather: a weight that is read before it is never released
            table[key] = table.pop(key)
        if self.stage < 3:  # the weights are FP32 already, so the master partition can be a view of them
            for index, master in enumerate(self.zero.single_partition_of_fp32_groups):
                rank = dist.get_rank(self.zero.real_dp_process_group[index])
                master.data = self.zero.parallel_partitioned_bit16_groups[index][rank].data
            self.zero._link_all_hp_params()
            require_private_api("deepspeed", self.zero.bit16_groups[0][0], "_hp_mapping")
        else:
            self.coordinator = self.zero.parameter_offload.get_param_coordinator()
            require_private_api("deepspeed", self.coordinator, "wait_for_external_allgather_dependencies")

    def run(self, batches: Sequence[MicroBatch]) -> None:
        if not torch.is_grad_enabled():
            for batch in batches:
                self.engine(batch)
            return
        self._drop_gradients()
        for index, batch in enumerate(batches, 1):
            self.engine.set_gradient_accumulation_boundary(index == len(batches))
            self.engine.backward(self.engine(batch)[1])
        self.has_gradients = True
        for shard in self.shards():
            if shard.grad is not None:
                shard.grad.mul_(self.world.size)  # DeepSpeed averages over all ranks, for experts too

    def shards(self) -> list[Shard]:
        found = []
        for name, tensor in self.part.model.state_dict(keep_vars=True).items():
            placement, primary = self.part.placements[name], True
            if hasattr(tensor, "ds_tensor"):
                start, value, grad = self._slice_of_parameter(tensor)
            elif tensor.requires_grad:
                start, value, grad = self._slice_of_group(tensor)
            else:  # buffers and frozen weights stay whole
                start, value, grad = 0, tensor.view(-1), None
                primary = self.world.rank < (self.part.mesh.ep.size if placement.cut_by == "ep" else 1)
            found.append(Shard(name, placement, start, value.detach(), grad, tensor.requires_grad, primary))
        return found

    def _slice_of_parameter(self, weight: Any) -> tuple[int, Tensor, Tensor | None]:
        """ZeRO 3 pads each parameter, and cuts it into equal runs."""
        start = self.world.rank * len(weight.ds_tensor)
        kept = slice(max(0, weight.ds_numel - start))
        has_grad = self.has_gradients and weight.requires_grad
        grad = self.zero.get_local_fp32_grad_for_param(weight)[kept] if has_grad else None
        return start, weight.ds_tensor[kept], grad

    def _slice_of_group(self, weight: Any) -> tuple[int, Tensor, Tensor | None]:
        """ZeRO 1 and 2 lay a group's parameters end to end and cut that, so a rank has nothing of most of them."""
        kept = weight._hp_mapping
        if kept is None:
            return 0, weight.new_empty(0), weight.new_empty(0) if self.has_gradients else None
        grad = kept.get_lp_grad_fragment(weight._index_in_param_group).view(-1) if self.has_gradients else None
        return kept.lp_fragment_address.start, kept.hp_fragment, grad

    def weights_changed(self) -> None:
        self._drop_gradients()
        self.part.model.precision.invalidate()
        if self.stage == 3:
            self.zero.empty_partition_cache()
            self._gather_after_writes()
        else:
            self.zero.update_lp_params()

    def _gather_after_writes(self) -> None:
        """Makes ZeRO 3's all-gather stream wait for the writes to the shards that are queued on the current stream.

        Otherwise the next forward could gather weights that the optimizer has only half updated.
        """
        if not self.accelerator.is_synchronized_device():
            written = self.accelerator.Event()
            written.record()
            self.coordinator.wait_for_external_allgather_dependencies([written])

    def _drop_gradients(self) -> None:
        self.has_gradients = False
        self.zero.zero_grad()
        if self.stage < 3:  # these hold the sums over micro-batches, which only DeepSpeed's own step would clear
            self.zero.all_grad_tensors.clear()
            self.zero.averaged_gradients.clear()


def deepspeed_config(part: ModelPart) -> dict[str, Any]:
    """The number of micro-batches varies, so `run` marks the last one and DeepSpeed is told that there is one."""
    stage = part.layout.parallel.zero_stage
    block = max(sum(weight.numel() for weight in block.parameters()) for _, block in part.model.blocks())
    # Only ZeRO 3 communicates on side streams. It waits for its own reductions before it hands out a gradient.
    zero = {"stage": stage, "reduce_bucket_size": min(block, LARGEST_BUCKET), "overlap_comm": stage == 3}
    if stage == 3:  # a rank holds the block in use and the next
        zero |= {
            "stage3_prefetch_bucket_size": block,
            "stage3_max_live_parameters": 2 * block + 2 * part.model.head.weight.numel(),
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            "memory_efficient_linear": False,  # it would replace torch's `linear` everywhere
        }
    return {
        "train_micro_batch_size_per_gpu": part.layout.micro_batch_size,
        "gradient_accumulation_steps": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # it waits for the device
    }


def _start(world: World) -> Any:
    if find_spec("deepspeed") is None:
        raise UserError(
            "parallel.engine=deepspeed needs the deepspeed package: pip install 'megatrain[deepspeed]', "
            "or try parallel.engine=torch"
        )
    os.environ["DS_ACCELERATOR"] = world.device.type
    if world.device.type == "cuda" or "LOCAL_RANK" not in os.environ:  # DeepSpeed takes it for the device's index
        os.environ["LOCAL_RANK"] = str(world.device.index or 0)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # it insists that the two agree
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")  # DeepSpeed's calls, each time
    import deepspeed

    require_private_api(
        "deepspeed", deepspeed, "ops.__compatible_ops__", "utils.groups._create_expert_and_data_parallel"
    )
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU run starts with minutes of compiling
    if not dist.is_initialized():
        backend = "nccl" if world.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    deepspeed.init_distributed()
    return deepspeed


def _partition_weights(deepspeed: Any, part: ModelPart, world: World, config: dict[str, Any]) -> None:
    """Allocates and partitions one block at a time, and has each gathered as a whole when it runs."""
    model = part.model
    for module in (*model.layers.values(), *(child for child in model.children() if child is not model.layers)):
        module.to_empty(device=world.device)
        deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=torch.float32)
        if isinstance(module, Vocabulary):  # these are read outside their own forward
            deepspeed.zero.register_external_parameter(part.objective, module.weight)
        elif isinstance(module, Block):
            deepspeed.utils.set_z3_leaf_module(module, True)
            module.register_forward_pre_hook(_ask_for_input_gradient)
    part.release_weights_after_use()


def _ask_for_input_gradient(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed reduces a block's gradients when its input's is ready. After a frozen trunk it would reduce zeros."""
    if torch.is_grad_enabled() and not args[0].requires_grad and any(w.requires_grad for w in block.parameters()):
        return args[0].detach().requires_grad_(), *args[1:]
    return args


def _parameter_groups(deepspeed: Any, part: ModelPart) -> list[dict[str, Any]]:
    """Experts form a group of their own, which is reduced and partitioned over the ranks that hold the same ones."""
    ep, dense, experts = part.mesh.ep.size, list[Any](), list[Any]()
    for name, weight in part.model.named_parameters():
        if weight.requires_grad:
            (experts if ep > 1 and part.placements[name].cut_by == "ep" else dense).append(weight)
    if not experts:
        return [{"params": dense}]

    class HasExperts(deepspeed.moe.layer.MoE):
        """DeepSpeed finds out that a model has experts by looking for a module of this type."""

        def __init__(self) -> None:
            nn.Module.__init__(self)
            self.num_experts = part.model.config.n_routed_experts

        def set_deepspeed_parallelism(self, *_: Any) -> None:
            deepspeed.utils.groups._create_expert_and_data_parallel(ep)  # neighbouring ranks, as in our mesh

    part.objective.add_module("has_experts", HasExperts())
    for weight in experts:
        weight.allreduce, weight.group_name = False, f"ep_size_{ep}"
    return [{"params": dense}, {"params": experts, "moe": True, "name": f"ep_size_{ep}"}]
