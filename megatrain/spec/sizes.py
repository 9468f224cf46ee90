"""Sizes that the kernels work in, and that layouts, exports and the planner must allow for without importing torch."""

TILE = 128
"""Values under one FP8 scale, along each side."""
ELEMENTS_AT_ONCE = 1 << 19
"""Of an emulated operation. They fit in a CPU's cache."""
HEAD_CHUNK_ON_CPU, HEAD_CHUNK_ON_GPU = 256, 4096
"""Tokens whose logits exist at once. Ranks with unequal shards of the vocabulary must cut at the same places."""
MOST_MERGED_WGRADS = 4
"""Micro-batches whose operands one launch of the experts' wgrad can read."""


def field_bytes(size: int) -> int:
    """What a field of so many bytes takes in each row of a message between ranks, where fields start on 16 bytes."""
    return (size + 15) // 16 * 16
