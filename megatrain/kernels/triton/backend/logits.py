"""Launches the kernel that finds attention's largest logit, which `definitions/logits.py` defines."""

import torch
from torch import Tensor

from megatrain.kernels.triton.launch import launch

NARROWEST_DOT = 16
WIDEST_HEAD_IN_LARGE_BLOCKS = {2: 256, 4: 32}
"""By the bytes of a value. It fits every GPU's shared memory, and in FP32, which has no tensor cores, its registers."""


class LogitLaunches:
    def largest_logits(self, q: Tensor, k: Tensor, documents: Tensor | None, positions: Tensor | None = None) -> Tensor:
        sequences, heads, length, size = q.shape
        first = max(NARROWEST_DOT, 1 << size.bit_length() - 1)
        rest = max(NARROWEST_DOT, 1 << (size - first - 1).bit_length()) if size > first else 0
        block = 64 if first + rest <= WIDEST_HEAD_IN_LARGE_BLOCKS[q.itemsize] else 16
        blocks = (length + block - 1) // block
        starts = None if documents is None else torch.searchsorted(documents.contiguous(), documents.contiguous())
        out = q.new_empty((sequences, heads, blocks), dtype=torch.float32)
        reads = {"Q": q.transpose(1, 2), "K": k.transpose(1, 2), "DOCUMENT_STARTS": starts, "POSITIONS": positions}
        sizes = {"L": length, "S": k.shape[2], "H": heads, "D": size, "FIRST": first, "REST": rest, "BLOCK": block}
        launch("largest_logits", (sequences * heads * blocks,), reads, {"OUT": out}, **sizes)
        return out.amax((0, 2))
