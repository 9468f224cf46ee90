"""The cost of one of torch's operations: one launch, which reads each input and writes each output once."""

import math
from typing import Any

import torch
from torch import Tensor

from .categories import HEAD, ROUTING
from .costs import Cost, Rates, bytes_of, tensors_in

FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
FREE |= {"detach_", "set_", "resize_", "record_stream", "_local_scalar_dense", "scalar_tensor"}
WRITES_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}
GATHERS = {"index", "index_select", "gather", "embedding"}
SCATTERS = {"scatter_", "scatter_add_", "index_put_", "index_add_"}
ARITHMETIC = {"add", "sub", "mul", "div", "mul_", "add_"}
MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
MATMUL_CATEGORIES = {HEAD: "head products", ROUTING: "router products"}


def eager_cost(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, category: str, rates: Rates) -> Cost:
    """Prices the ATen operation `name`, which gave `out`."""
    reads, writes = _reads_and_writes(name, args, kwargs, out)
    moved = sum(bytes_of(x) for x in reads + writes)
    flops, number_type, flops_rate, bytes_rate = 0, "bf16", math.inf, rates.memory
    if name in MATMULS:
        a, b = tensors_in(args)[-2:]
        flops, number_type = 2 * a.numel() * b.shape[-1], "fp32" if a.dtype == torch.float32 else "bf16"
        flops_rate, category = getattr(rates, number_type), MATMUL_CATEGORIES.get(category, "products")
    elif "attention" in name:
        backward = "backward" in name
        q, _, v = args[1:4] if backward else args[:3]
        widths = 3 * q.shape[3] + 2 * v.shape[3] if backward else q.shape[3] + v.shape[3]
        flops, category = q.shape[:3].numel() * (q.shape[2] + 1) * widths, "attention"
        flops_rate = rates.attention_backward if backward else rates.attention
    elif name.endswith(("_mm", "_mm_v2", "matmul")):
        raise NotImplementedError(f"{name} multiplies matrices: add a rule for its FLOPs to {__file__}")
    elif not _is_dense(name, reads, writes):
        bytes_rate = rates.strided
    return Cost(name, category, moved, max(moved / bytes_rate, flops / flops_rate) / 1e12, flops, number_type)


def _reads_and_writes(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """Tensors with the sizes of what the operation touches."""
    reads = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
    writes = tensors_in(out) or tensors_in(args[:1])
    if name in WRITES_ONLY:
        return [], writes
    if name in ("copy_", "_foreach_copy_"):
        return tensors_in(args[1]), writes
    if name in GATHERS:
        return [*writes, *reads[1:]], writes
    if name in SCATTERS:
        return reads[1:], reads[-1:]
    if name in ("split_with_sizes_copy", "all_gather_copy_in", "chunk_cat"):
        return tensors_in(args[0]), tensors_in(args[0])
    if name in ("addmm", "addmm_") and kwargs.get("beta") == 0:
        return reads[1:], writes
    return reads, writes


def _is_dense(name: str, reads: list[Tensor], writes: list[Tensor]) -> bool:
    """Whether it runs at the memory's full rate: it neither converts, gathers, strides nor broadcasts."""
    converts = len({x.dtype for x in reads + writes if x.ndim}) > 1
    strides = not all(x.is_contiguous() for x in reads + writes)
    broadcasts = name in ARITHMETIC and len({x.numel() for x in reads} - {1}) > 1
    return not (converts or strides or broadcasts or name in GATHERS | SCATTERS)
