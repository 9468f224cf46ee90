"""Runs one step of the real Trainer on fake tensors, as one rank of a job, under a `Recorder`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatrain.config import Config, with_overrides
from megatrain.config.layout import resolve_layout
from megatrain.kernels.torch_private import allocate
from megatrain.kernels.triton import launch
from megatrain.model.batch import Batch
from megatrain.parallel.actions import StageWork
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.pipeline import StageRunner
from megatrain.parallel.routes import ExpertGroup, Sizes
from megatrain.parallel.world import World
from megatrain.precision.wgrad_queue import WgradQueue
from megatrain.train.trainer import Trainer

from .costs import Rates
from .even_routing import even_sizes
from .fla_rule import fla_rule
from .kernels import Load
from .recorder import Recorder


@dataclass(frozen=True)
class Trace:
    """A step that was cut down to a few micro-batches."""

    config: Config
    recorder: Recorder
    traced: int
    """The number of micro-batches that ran."""
    real: int
    """The number that the real step has."""
    tokens: int
    """Of one micro-batch, on this rank."""
    moe_block: int | None
    """This rank's last MoE block in the trunk."""


@contextmanager
def as_on_gpu(tensor_type: type, ranks: int, rank: int) -> Iterator[None]:
    """Makes tensors of this type take a GPU's branches, in a job whose other ranks do not exist."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        with (
            patch.object(tensor_type, "is_cpu", False, create=True),
            patch.object(tensor_type, "is_cuda", True, create=True),
            patch("megatrain.kernels.attention._has_cudnn_attention", lambda device: True),
            patch("megatrain.precision.selfcheck.has_values", lambda device: False),
            patch("megatrain.kernels.delta_rule._checked_fla", lambda device, size: None),
            patch.object(Mesh, "whole_stage", unset_fake_temporarily()(Mesh.whole_stage)),  # a mesh reads its ranks
        ):
            yield
    finally:
        dist.destroy_process_group()


def trace_step(config: Config, ranks: int, rank: int, rates: Rates, logged: bool = False) -> Trace:
    """Traces step 1. A `logged` step also counts underflow."""
    config, traced, real = _shortened(config, ranks)
    model, sequences = config.model, config.train.micro_batch_size
    tokens = sequences * config.data.seq_len // config.parallel.token_shares
    recorder = Recorder(Load(tokens * model.num_experts_per_tok, model.n_routed_experts // config.parallel.ep), rates)
    fake_tensors = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    with ExitStack() as stack:

        def allocate_fake(module: nn.Module, device: torch.device) -> None:
            stack.enter_context(fake_tensors)  # only now: the model is sharded before this, and meshes need values
            allocate(module, device)

        stack.enter_context(as_on_gpu(FakeTensor, ranks, rank))
        stack.enter_context(patch("megatrain.parallel.torch_engine.allocate", allocate_fake))
        stack.enter_context(_without_values(recorder, config, tokens))
        stack.enter_context(_following_micro_batches(recorder))
        stack.enter_context(_merging_in_every_micro_batch(real))
        trainer = Trainer(config, World(rank, ranks, torch.device("cpu")))
        for index, block in trainer.model.blocks():
            block.register_forward_pre_hook(lambda *_, index=index: setattr(recorder, "block", index))
            block.register_forward_hook(lambda *_: setattr(recorder, "block", None))
        trainer.schedule(1)
        samples = torch.zeros(traced * sequences, config.data.seq_len + 1, dtype=torch.long)
        if logged:
            stack.enter_context(trainer.model.precision.watch_underflow())
        with patch.object(launch, "_records", [recorder]), recorder:
            trainer.step(Batch.from_samples(samples, model.num_nextn_predict_layers))
        moe_blocks = [index for index, _ in trainer.model.routers() if not model.depth_of(index)]
    return Trace(config, recorder, traced, real, tokens, max(moe_blocks, default=None))


def _shortened(config: Config, ranks: int) -> tuple[Config, int, int]:
    """The config with only a few micro-batches; how many those are; and how many the real step has."""
    layout = resolve_layout(config, ranks)
    real = config.train.global_batch_size // (layout.dp * layout.micro_batch_size)
    traced = min(real, 3 if config.parallel.pp == 1 else 2 * config.parallel.pp)
    keys = [f"train.micro_batch_size={layout.micro_batch_size}", "train.batch_ramp=null", "precision.backend=triton"]
    keys.append(f"train.global_batch_size={traced * layout.dp * layout.micro_batch_size}")
    keys.append("parallel.overlap=false")  # it runs the same kernels, but would mix those of two micro-batches
    return with_overrides(config, *keys), traced, real


@contextmanager
def _without_values(recorder: Recorder, config: Config, tokens: int) -> Iterator[None]:
    """Stands in for the calls that need values or a GPU, and notes what they would cost."""

    def read_sizes(group: ExpertGroup, counts: Tensor) -> Sizes:
        recorder.note_sync()
        return even_sizes(config.model, tokens, group)

    def attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float, enable_gqa: bool = False) -> Tensor:
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)[0]

    def addmm(total: Tensor, a: Tensor, b: Tensor, out: Tensor, out_dtype: torch.dtype, beta: int) -> Tensor:
        recorder.note_eager("addmm", (total, a, b), {"beta": beta}, out)
        return out

    def adamw(values: list[Tensor], grads: list[Tensor], firsts: Any, seconds: Any, *_: Any, **__: Any) -> None:
        state = [*values, *grads, *firsts, *seconds]  # with a grad_scale it writes the gradients too
        recorder.note_eager("_fused_adamw_", (state,), {}, state)

    with (
        patch("megatrain.parallel.routes.read_sizes", read_sizes),
        patch("torch.nn.functional.scaled_dot_product_attention", attention),
        patch("megatrain.kernels.delta_rule._checked_fla", lambda device, sizes: partial(fla_rule, recorder)),
        patch("torch.addmm", addmm),
        patch("torch._fused_adamw_", adamw),
    ):
        yield


def _merging_in_every_micro_batch(micro_batches: int) -> Any:
    """A context in which each of the experts' wgrads is a full merged launch, of which `kernels.py` counts a share."""

    def add(queue: WgradQueue, kernels: Any, out: Tensor, part: Any, accumulate: bool) -> None:
        kernels.merged_weight_gradient(out, [part] * min(queue.size, micro_batches))

    return patch.object(WgradQueue, "add", add)


def _following_micro_batches(recorder: Recorder) -> Any:
    """A context in which the recorder knows whose forward or backward is running."""

    def followed(method: Callable[..., None]) -> Callable[..., None]:
        def run(runner: StageRunner, action: Any) -> None:
            work = action if isinstance(action, StageWork) else action.message
            outer, recorder.micro_batch = recorder.micro_batch, work.micro_batch
            method(runner, action)
            recorder.micro_batch = outer

        return run

    return patch.object(StageRunner, "_carry_out", followed(StageRunner._carry_out))
