"""The metrics that describe the machines: speed, memory, and values that FP8 lost."""

import resource
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from megatrain.config import Config
from megatrain.config.account import training_flops
from megatrain.parallel.diagnosis import best_seconds
from megatrain.parallel.world import World
from megatrain.plan import peak_flops
from megatrain.train.metrics import Row


def hardware(config: Config, world: World, tokens_per_s: float, peak: float, underflow: dict[str, Any]) -> Row:
    """All ranks call this together."""
    if world.device.type == "cuda":
        memory = torch.cuda.max_memory_allocated()
    else:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_host = torch.stack([*underflow.values()]).tolist() if underflow else []
    ranks = world.gather((memory, dict(zip(underflow, on_host, strict=True))))
    flops = tokens_per_s * training_flops(config.model, config.data.seq_len)
    row: Row = {"tokens_per_s": tokens_per_s, "mfu": flops / peak / world.size}
    row["peak_memory_gb"] = max(memory for memory, _ in ranks) / 1e9
    layers: dict[int, list[list[int]]] = {}
    for _, counts in ranks:
        for name, count in counts.items():
            layers.setdefault(int(name.split(".")[1]), []).append(count)
    if layers:
        row["fp8_underflow"] = _share(count for counts in layers.values() for count in counts)
        by_layer = (layers.get(block) for block in range(config.model.n_blocks))
        row["fp8_underflow_by_layer"] = [_share(counts) if counts else None for counts in by_layer]
    return row


def _share(counts: Iterable[list[int]]) -> float:
    lost, total = map(sum, zip(*counts, strict=True))
    return lost / max(total, 1)


@cache
def peak_flops_of(device: torch.device) -> float:
    """The published one, or else the best rate of a square product."""
    if device.type == "cuda" and (published := peak_flops(torch.cuda.get_device_name())):
        return published
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (768, torch.float32)
    square = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / best_seconds(lambda: square @ square, device)
