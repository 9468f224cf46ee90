"""Causal attention within documents on a GPU, through torch's FlexAttention.

FlexAttention works on blocks of 128 queries by 128 keys. A block mask tells it which blocks to skip, which are wholly
visible, and in which it must test each pair. Inductor compiles the kernels, once for each shape.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from megatrain.kernels.torch_private import compile_each_shape
from megatrain.spec.chunks import MASK_BLOCK as BLOCK

# From the largest to the leanest: the rows that a program holds, the rows of each step of its loop, pipeline stages
# and warps. The first of each compile for Hopper without spills, at heads of 192 and 128. None has been timed.
FORWARD_TILES = ((128, 64, 3, 8), (64, 64, 3, 4), (64, 32, 3, 4), (64, 32, 2, 4), (32, 32, 2, 4), (32, 16, 1, 4))
BACKWARD_TILES = ((64, 32, 3, 8), (32, 32, 2, 8), (16, 16, 2, 4), (16, 16, 1, 4))


def block_mask(documents: Tensor, positions: Tensor | None = None) -> BlockMask:
    """`document_mask` on a GPU.

    A query sees the keys from its document's start to its own position. Neither end ever falls from one query to the
    next, so a block's first and last query say which keys it needs.
    """
    length, device = documents.shape[1], documents.device
    queries = length if positions is None else len(positions)
    # The kernels test whole blocks, so the last document goes on to the end of its block.
    rows = torch.arange(queries + -queries % BLOCK, device=device)
    ends = rows if positions is None else positions[rows.clamp(max=queries - 1)]
    starts = torch.searchsorted(documents.contiguous(), documents[:, ends.clamp(max=length - 1)]).int()
    ends, first_keys = ends.int(), torch.arange(0, length, BLOCK, device=device)
    last_keys, first, last = first_keys + BLOCK - 1, slice(0, None, BLOCK), slice(BLOCK - 1, None, BLOCK)
    # Both are [B, 1, query block, key block].
    some_visible = (starts[:, None, first, None] <= last_keys) & (first_keys <= ends[last, None])
    all_visible = (starts[:, None, last, None] <= first_keys) & (last_keys <= ends[first, None])

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[batch, query] <= key) & (key <= (query if positions is None else ends[query]))

    partial, full = _listed(some_visible & ~all_visible), _listed(all_visible)
    return BlockMask.from_kv_blocks(*partial, *full, BLOCK, visible, (queries, length))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many key blocks each query block has chosen, and their indices ahead of the others'."""
    return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True, stable=True).int()


def masked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: BlockMask) -> Tensor:
    """`attention` under a mask from `block_mask`."""
    run: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
    options = _kernel_options(q.device.index, q.dtype.itemsize, q.shape[-1], v.shape[-1])
    return run(q, k, v, block_mask=mask, scale=scale, enable_gqa=k.shape[1] < q.shape[1], kernel_options=dict(options))


@cache
def _compiled() -> Callable[..., Any]:
    return compile_each_shape(flex_attention, fullgraph=True)


@torch.compiler.assume_constant_result
def _kernel_options(device: int, itemsize: int, qk_size: int, v_size: int) -> tuple[tuple[str, Any], ...]:
    """The largest tiles that fit into this GPU's shared memory. torch's own choice does not look at that limit."""
    gpu: Any = torch.cuda.get_device_properties(device)
    limit = gpu.shared_memory_per_block_optin
    if itemsize == 4:  # FP32 is multiplied in registers, and all but the leanest tiles spill
        limit = 0
    qk_bytes, v_bytes = (itemsize << (size - 1).bit_length() for size in (qk_size, v_size))  # padded to a power of two

    def forward_bytes(queries: int, keys: int, stages: int, _: int) -> int:
        return queries * (qk_bytes + keys * itemsize) + stages * keys * (qk_bytes + v_bytes + 8)

    def backward_bytes(held: int, step: int, stages: int, _: int) -> int:
        return (held + stages * step) * (qk_bytes + v_bytes + 16) + 2 * held * step * itemsize

    queries, keys, stages, warps = next((t for t in FORWARD_TILES if forward_bytes(*t) <= limit), FORWARD_TILES[-1])
    options = {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_stages": stages, "fwd_num_warps": warps}
    held, step, stages, warps = next((t for t in BACKWARD_TILES if backward_bytes(*t) <= limit), BACKWARD_TILES[-1])
    options |= {"bwd_BLOCK_N1": held, "bwd_BLOCK_M2": held, "bwd_BLOCK_M1": step, "bwd_BLOCK_N2": step}
    options |= {"bwd_num_stages": stages, "bwd_num_warps": warps}
    return ("BACKEND", "TRITON"), *options.items()  # and not its decoding kernel, which it takes for short sequences
