"""Computes the metrics that describe the machines: speed, memory, and the values that FP8 flushed to zero."""

import resource
import sys
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.config import Config
from megatrain.kernels.matmul import compute_dtype
from megatrain.kernels.timing import best_seconds
from megatrain.parallel.world import World
from megatrain.plan import peak_flops
from megatrain.spec.model import training_flops
from megatrain.train.metrics import Row


def hardware_metrics(
    config: Config, world: World, tokens_per_s: float, peak: float, underflow: dict[str, Tensor]
) -> Row:
    """Returns the speed, MFU, peak memory and FP8 underflow of the whole job. All ranks call this together.

    `peak` is one device's FLOP/s, and `underflow` is what `Precision.watch_underflow` counted on this rank.
    """
    flops = tokens_per_s * training_flops(config.model, config.data.seq_len)
    row: Row = {"tokens_per_s": tokens_per_s, "mfu": flops / peak / world.size}
    memory = world.stack(torch.tensor(_peak_memory(world.device), device=world.device))
    row["peak_memory_gb"] = memory.max().item() / 1e9
    return row | _underflow_shares(underflow, config.model.n_blocks, world)


def _peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this rank has allocated on its GPU, or has had resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _underflow_shares(underflow: dict[str, Tensor], blocks: int, world: World) -> Row:
    """Returns the share of non-zero values that FP8 flushed to zero on all ranks: in all, and in each counted block."""
    counts = torch.zeros(blocks, 3, dtype=torch.int64, device=world.device)  # flushed, non-zero, layers counted
    if underflow:
        block_of_layer = torch.tensor([int(name.split(".")[1]) for name in underflow], device=world.device)
        by_layer = F.pad(torch.stack([*underflow.values()]), (0, 1), value=1)
        counts.index_add_(0, block_of_layer, by_layer)
    by_block = world.sum(counts).tolist()
    all_flushed, all_nonzero, all_layers = map(sum, zip(*by_block, strict=True))
    if not all_layers:
        return {}
    shares = [flushed / max(nonzero, 1) if layers else None for flushed, nonzero, layers in by_block]
    return {"fp8_underflow": all_flushed / max(all_nonzero, 1), "fp8_underflow_by_layer": shares}


@cache
def peak_flops_of(device: torch.device) -> float:
    """Returns the FLOP/s that MFU is measured against: the published peak, or else the best rate of a square GEMM."""
    if device.type == "cuda" and (published := peak_flops(torch.cuda.get_device_name())):
        return published
    size = 8192 if device.type == "cuda" else 768
    square = torch.ones(size, size, dtype=torch.bfloat16, device=device)
    square = square.to(compute_dtype(square))
    return 2 * size**3 / best_seconds(lambda: square @ square, device)
