"""Into how many chunks context parallelism cuts a sequence. `model/context_parallel.py` deals them to the ranks."""

import math
from collections.abc import Collection

from megatrain.spec.layer import LayerSpec

MOST_CHUNKS = 32
"""For each rank. Dealt by their cost, so many leave the busiest rank within a few percent of the mean."""
MASK_BLOCK = 128
"""Attention on a GPU skips or runs whole blocks of this many queries and keys, so none should span two chunks."""


def chunks_per_rank(layers: Collection[LayerSpec], length: int, masks_documents: bool) -> int:
    """For a rank with `length` tokens of each sequence. One document needs only two, an early one and a late one."""
    if not masks_documents:
        return 2
    multiple = math.lcm(MASK_BLOCK, *(layer.chunk_multiple for layer in layers))
    most = min(MOST_CHUNKS, length // max(layer.shortest_chunk for layer in layers))
    return next((chunks for chunks in range(most, 2, -1) if length % (chunks * multiple) == 0), 2)
