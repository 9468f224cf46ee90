"""Times the host's side of a micro-batch: the real code on tensors of toy size, with no kernel run."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from megatrain.config import Config, with_overrides
from megatrain.config.layout import resolve_layout
from megatrain.kernels.triton.launch import KernelLaunch, find_kernel
from megatrain.model.batch import Batch
from megatrain.parallel.actions import StageWork
from megatrain.parallel.pipeline import StageRunner
from megatrain.parallel.world import World
from megatrain.train.trainer import Trainer

from .even_routing import even_sizes
from .trace import as_on_gpu

MICRO_BATCHES = 12
TOKENS = 4


def time_host(config: Config, ranks: int, rank: int, repeats: int) -> dict[str, Any]:
    """The median times over `repeats` steps, leaving out each step's first and last micro-batch."""
    config = _toy_sized(config, ranks)
    launches: list[None] = []
    timings: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)  # seconds and launches, for each pass

    def timed(name: str) -> Callable[..., None]:
        method = getattr(StageRunner, f"_{name}")

        def run(runner: StageRunner, work: StageWork) -> None:
            start, before = time.thread_time(), len(launches)
            method(runner, work)
            if 0 < work.micro_batch < MICRO_BATCHES - 1:
                timings[name].append((time.thread_time() - start, len(launches) - before))

        return run

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel runs, so tensors hold whatever was in memory
    with (
        as_on_gpu(Tensor, ranks, rank),
        _without_driver(launches),
        patch("torch.nn.functional.scaled_dot_product_attention", _attention),
        patch("torch.addmm", lambda *_, out, **__: out),
        patch("torch.distributed.all_to_all_single", _mirror),
        patch("megatrain.parallel.routes.read_sizes", lambda group, _: even_sizes(config.model, TOKENS, group)),
        patch.multiple(StageRunner, _forward=timed("forward"), _backward=timed("backward")),
    ):
        trainer = Trainer(config, World(rank, ranks, torch.device("cpu")))
        trainer.schedule(1)
        samples = torch.zeros(MICRO_BATCHES, TOKENS + 1, dtype=torch.long)
        for repeat in range(repeats + 1):
            trainer.forward_backward(Batch.from_samples(samples, config.model.num_nextn_predict_layers))
            trainer.engine.weights_changed()
            if repeat == 0:
                timings.clear()
                gc.collect()
    blocks = len(list(trainer.model.blocks()))
    ms = {name: 1e3 * statistics.median(seconds for seconds, _ in passes) for name, passes in timings.items()}
    ms["both"] = sum(ms.values())
    return {
        "blocks": blocks,
        "host_ms_per_micro_batch": {name: round(value, 2) for name, value in ms.items()},
        "host_ms_per_block": round(ms["both"] / blocks, 2),
        "triton_launches_per_micro_batch": sum(passes[0][1] for passes in timings.values()),
    }


def _toy_sized(config: Config, ranks: int) -> Config:
    """The number of operations does not depend on the sizes, so these are as small as the same code paths allow."""
    model, tp = config.model, config.parallel.tp
    fewest_experts = model.num_experts_per_tok * model.n_group // model.topk_group
    sizes = {
        "vocab_size": 128,
        "hidden_size": 128,
        "intermediate_size": 128 * tp,
        "moe_intermediate_size": 128,
        "kv_lora_rank": 16,
        "num_attention_heads": 4 * tp if tp > 1 else 2,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
        "n_routed_experts": max(16, config.parallel.ep, fewest_experts),
    }
    if model.q_lora_rank:
        sizes["q_lora_rank"] = 16
    keys = [f"model.{key}={size}" for key, size in sizes.items()]
    keys += [f"data.seq_len={TOKENS}", "data.vocab_size=512", "precision.backend=triton", "train.batch_ramp=null"]
    keys += ["train.micro_batch_size=1", f"train.global_batch_size={MICRO_BATCHES * resolve_layout(config, ranks).dp}"]
    return with_overrides(config, *keys)


@contextmanager
def _without_driver(launches: list[None]) -> Iterator[None]:
    """Triton's own launch path, which binds, specialises and looks up, up to the call into the driver."""

    def compile_nothing(kernel: Any, key: Any, signature: Any, device: int, *_: Any) -> Any:
        binary = SimpleNamespace(function=0, packed_metadata=0, launch_metadata=lambda *_: None)
        binary.run = lambda *_: launches.append(None)
        kernel.device_caches[device][0][key] = binary
        return binary

    def run(job: KernelLaunch) -> None:
        find_kernel(job.name)[job.grid](**job.arguments())

    target = GPUTarget("cuda", 90, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )
    with patch.object(jit.JITFunction, "_do_compile", compile_nothing), patch.object(KernelLaunch, "run", run):
        yield


def _mirror(inbox: Tensor, message: Tensor, *_: Any, **__: Any) -> Any:
    """An all-to-all in which each rank receives what it sends."""
    inbox.copy_(message)
    return SimpleNamespace(wait=int)


def _attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float, enable_gqa: bool = False) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)[0]
