"""The metrics that describe the machines: speed, memory, and values that FP8 lost."""

import resource
import sys
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.config import Config
from megatrain.parallel.diagnosis import best_seconds
from megatrain.parallel.world import World
from megatrain.plan import peak_flops
from megatrain.spec.model import training_flops
from megatrain.train.metrics import Row


def hardware(config: Config, world: World, tokens_per_s: float, peak: float, underflow: dict[str, Tensor]) -> Row:
    """All ranks call this together. `underflow` is what `Precision.watch_underflow` counted on this rank."""
    flops = tokens_per_s * training_flops(config.model, config.data.seq_len)
    row: Row = {"tokens_per_s": tokens_per_s, "mfu": flops / peak / world.size}
    memory = world.stack(torch.tensor(_peak_memory(world.device), device=world.device))
    row["peak_memory_gb"] = memory.max().item() / 1e9
    return row | _underflow_shares(underflow, config.model.n_blocks, world)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _underflow_shares(underflow: dict[str, Tensor], blocks: int, world: World) -> Row:
    """The share of non-zero values that FP8 flushed to zero, over all ranks: in all, and in each block that used it."""
    counts = torch.zeros(blocks, 3, dtype=torch.int64, device=world.device)  # flushed, non-zero, layers counted
    if underflow:
        block_of_layer = torch.tensor([int(name.split(".")[1]) for name in underflow], device=world.device)
        counts.index_add_(0, block_of_layer, F.pad(torch.stack([*underflow.values()]), (0, 1), value=1))
    by_block = world.sum(counts).tolist()
    flushed, nonzero, layers = map(sum, zip(*by_block, strict=True))
    if not layers:
        return {}
    shares = [flushed / max(nonzero, 1) if layers else None for flushed, nonzero, layers in by_block]
    return {"fp8_underflow": flushed / max(nonzero, 1), "fp8_underflow_by_layer": shares}


@cache
def peak_flops_of(device: torch.device) -> float:
    """The published one, or else the best rate of a square product."""
    if device.type == "cuda" and (published := peak_flops(torch.cuda.get_device_name())):
        return published
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (768, torch.float32)
    square = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / best_seconds(lambda: square @ square, device)
