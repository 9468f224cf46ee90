"""The engine that runs on DeepSpeed's ZeRO 1, 2 or 3. This is the one module that uses its private API.

DeepSpeed partitions, reduces and gathers FP32 weights. It never steps: the trainer's optimizer updates its partitions
in place, so clipping, skipping and checkpoints are the same in both engines.

DeepSpeed's own names assume mixed precision. They call the weights that the model computes with `lp` (low precision)
or `bit16`, and a rank's partition of the master weights `hp` (high precision) or `fp32`. Here both are FP32.
"""

import atexit
import logging
import os
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.errors import UserError
from megatrain.model.block import Block
from megatrain.model.embedding import Vocabulary
from megatrain.model.objective import MicroBatch
from megatrain.parallel.model_part import ModelPart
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


class _Partition(NamedTuple):
    """A rank's run of one flattened tensor, which begins at element `start`, with its gradient if there is one."""

    start: int
    value: Tensor
    grad: Tensor | None


class DeepSpeedEngine:
    """An `Engine` with data and expert parallelism. It takes over a model part, and allocates it on the device."""

    def __init__(self, part: ModelPart, world: World) -> None:
        deepspeed = _start_deepspeed(world)
        self.part = part
        self.world = world
        self.zero_stage = part.layout.parallel.zero_stage
        self.accelerator = deepspeed.get_accelerator()
        self.has_gradients = False
        config = deepspeed_config(part)
        # ZeRO 1 reads `.grad` after the last backward. The others act on each gradient as autograd hands it over.
        part.model.precision.accumulate_in_place = self.zero_stage == 1
        our_hooks = [
            (block._forward_pre_hooks, key) for _, block in part.model.blocks() for key in block._forward_pre_hooks
        ]
        if self.zero_stage == 3:
            _partition_weights(deepspeed, part, world, config)
        else:
            part.model.to_empty(device=world.device)
        unused = torch.optim.SGD(_parameter_groups(deepspeed, part))  # it only tells DeepSpeed the groups
        self.engine, self.zero, _, _ = deepspeed.initialize(model=part.objective, optimizer=unused, config=config)
        require_private_api("deepspeed", self.zero, *(ZERO_3_API if self.zero_stage == 3 else ZERO_1_AND_2_API))
        # Move our hooks behind DeepSpeed's, which gather: a weight that is read before its gather is never released.
        for hooks, key in our_hooks:
            hooks[key] = hooks.pop(key)
        if self.zero_stage == 3:
            self.coordinator = self.zero.parameter_offload.get_param_coordinator()
            require_private_api("deepspeed", self.coordinator, "wait_for_external_allgather_dependencies")
        else:
            self._make_master_weights_views()

    def _make_master_weights_views(self) -> None:
        """Frees ZeRO 1 and 2's copy of the master weights. The model's weights are FP32, so a view of them serves."""
        for index, master in enumerate(self.zero.single_partition_of_fp32_groups):
            rank = dist.get_rank(self.zero.real_dp_process_group[index])
            master.data = self.zero.parallel_partitioned_bit16_groups[index][rank].data
        self.zero._link_all_hp_params()
        require_private_api("deepspeed", self.zero.bit16_groups[0][0], "_hp_mapping")

    def run(self, batches: Sequence[MicroBatch]) -> None:
        """Runs the micro-batches forward and, if gradients are enabled, backward, summing over the global batch."""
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
        """Returns this rank's part of every parameter and buffer, as views of DeepSpeed's memory."""
        found = []
        for name, tensor in self.part.model.state_dict(keep_vars=True).items():
            placement = self.part.placements[name]
            primary = True  # no other rank has the same partition
            if hasattr(tensor, "ds_tensor"):
                start, value, grad = self._partition_of_parameter(tensor)
            elif tensor.requires_grad:
                start, value, grad = self._partition_of_group(tensor)
            else:  # buffers and frozen weights stay whole, and the first rank that holds one is its primary
                start, value, grad = 0, tensor.view(-1), None
                distinct_parts = self.part.mesh.ep.size if placement.cut_by == "ep" else 1
                primary = self.world.rank < distinct_parts
            found.append(Shard(name, placement, start, value.detach(), grad, tensor.requires_grad, primary))
        return found

    def _partition_of_parameter(self, weight: Any) -> _Partition:
        """ZeRO 3 pads each parameter, and cuts it into equal runs. The padding is left out here."""
        start = self.world.rank * len(weight.ds_tensor)
        unpadded = slice(max(0, weight.ds_numel - start))
        grad = None
        if self.has_gradients and weight.requires_grad:
            grad = self.zero.get_local_fp32_grad_for_param(weight)[unpadded]
        return _Partition(start, weight.ds_tensor[unpadded], grad)

    def _partition_of_group(self, weight: Any) -> _Partition:
        """ZeRO 1 and 2 lay a group's parameters end to end and cut that, so a rank has nothing of most of them."""
        fragment = weight._hp_mapping
        if fragment is None:
            return _Partition(0, weight.new_empty(0), weight.new_empty(0) if self.has_gradients else None)
        grad = fragment.get_lp_grad_fragment(weight._index_in_param_group).view(-1) if self.has_gradients else None
        return _Partition(fragment.lp_fragment_address.start, fragment.hp_fragment, grad)

    def weights_changed(self) -> None:
        """Drops the gradients and the working copies, and has the model compute with the shards' new values."""
        self._drop_gradients()
        self.part.model.precision.invalidate()
        if self.zero_stage == 3:
            self.zero.empty_partition_cache()
            self._gather_after_writes()
        else:
            self.zero.update_lp_params()  # all-gathers the partitions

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
        if self.zero_stage < 3:  # these hold the sums over micro-batches, which only DeepSpeed's own step would clear
            self.zero.all_grad_tensors.clear()
            self.zero.averaged_gradients.clear()


def deepspeed_config(part: ModelPart) -> dict[str, Any]:
    """Returns DeepSpeed's config, as derived from ours.

    The number of micro-batches varies between steps, so DeepSpeed is told that there is one, and `run` marks the last.
    """
    stage = part.layout.parallel.zero_stage
    largest_block = max(sum(weight.numel() for weight in block.parameters()) for _, block in part.model.blocks())
    # Only ZeRO 3 communicates on side streams. It waits for its own reductions before it hands out a gradient.
    zero = {"stage": stage, "reduce_bucket_size": min(largest_block, LARGEST_BUCKET), "overlap_comm": stage == 3}
    if stage == 3:  # a rank holds the block in use and the next
        zero |= {
            "stage3_prefetch_bucket_size": largest_block,
            "stage3_max_live_parameters": 2 * largest_block + 2 * part.model.head.weight.numel(),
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


def _start_deepspeed(world: World) -> Any:
    """Imports DeepSpeed, sets it up for this rank's device and the job's process group, and returns the module."""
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
    if not dist.is_initialized():  # DeepSpeed needs a process group even for a single rank
        backend = "nccl" if world.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    deepspeed.init_distributed()
    return deepspeed


def _partition_weights(deepspeed: Any, part: ModelPart, world: World, config: dict[str, Any]) -> None:
    """Sets up ZeRO 3: allocates and partitions one block at a time, and has each gathered as a whole when it runs."""
    model = part.model
    outside_blocks = [child for child in model.children() if child is not model.layers]
    for module in (*model.layers.values(), *outside_blocks):
        module.to_empty(device=world.device)
        deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=torch.float32)
        if isinstance(module, Vocabulary):  # these are read outside their own forward
            deepspeed.zero.register_external_parameter(part.objective, module.weight)
        elif isinstance(module, Block):
            deepspeed.utils.set_z3_leaf_module(module, True)
            module.register_forward_pre_hook(_ask_for_input_gradient)
    part.release_weights_after_use()


def _ask_for_input_gradient(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that makes a trainable block's input require a gradient, if it does not already.

    DeepSpeed reduces a block's gradients when its input's is ready. After a frozen trunk it would reduce zeros.
    """
    if torch.is_grad_enabled() and not args[0].requires_grad and any(w.requires_grad for w in block.parameters()):
        return args[0].detach().requires_grad_(), *args[1:]
    return args


def _parameter_groups(deepspeed: Any, part: ModelPart) -> list[dict[str, Any]]:
    """Returns the trainable weights as parameter groups, and marks the experts in the way that DeepSpeed expects.

    Experts form a group of their own, which is reduced and partitioned over the ranks that hold the same ones.
    """
    ep = part.mesh.ep.size
    dense: list[Any] = []
    experts: list[Any] = []
    for name, weight in part.model.named_parameters():
        if not weight.requires_grad:
            continue
        if ep > 1 and part.placements[name].cut_by == "ep":
            experts.append(weight)
        else:
            dense.append(weight)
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
    group_name = f"ep_size_{ep}"  # DeepSpeed finds the process group by this name
    for weight in experts:
        weight.allreduce = False
        weight.group_name = group_name
    return [{"params": dense}, {"params": experts, "moe": True, "name": group_name}]
