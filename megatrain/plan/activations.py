"""The bytes of activations that one micro-batch makes a unit hold.

Each layer's spec gives its own footprint. This file joins them into a block's, and adds what belongs to no layer: the
residual stream, the MTP projection, the embedding and the head.
"""

from functools import lru_cache

from megatrain.plan.units import PlannedModel, PlannedUnit
from megatrain.spec.costs import FP32_BYTES, NO_FOOTPRINT, Footprint, Workload
from megatrain.spec.sizes import HEAD_CHUNK_ON_CPU, HEAD_CHUNK_ON_GPU


@lru_cache(1 << 14)
def unit_footprint(unit: PlannedUnit, work: Workload) -> Footprint:
    """That of the embedding, a block or the final norm. The head's GEMM is in `head_footprint`."""
    block, width = unit.block, unit.hidden_size
    hidden = work.own_tokens * width * work.value_bytes
    if block is None:  # the final norm saves its input, and the embedding widens its gradient to FP32
        saved_input = hidden if unit.predicts else 0
        return Footprint(saved_input, hidden + work.tokens * width * FP32_BYTES, 0)

    before = _mtp_projection(work, width) if block.is_chained else NO_FOOTPRINT
    for layer in block.before_attention:
        before = before.then(layer.footprint(work))
    attention, mlp = block.attention.footprint(work), block.mlp.footprint(work)
    rest = attention.then(mlp)

    # The residual stream, or its gradient, is there throughout.
    peak = max(before.peak + hidden, before.saved + hidden + rest.peak)
    if work.recompute == "blocks":  # only the block's inputs; a chained MTP depth has the embeddings too
        saved: float = 2 * hidden if block.is_chained else hidden
    else:
        saved = before.saved + attention.saved + mlp.saved
    return Footprint(saved, peak, rest.delayed + before.delayed)


def _mtp_projection(work: Workload, width: int) -> Footprint:
    """What a chained MTP depth adds to a block: the inputs of three norms, and the projection's, twice as wide."""
    values = work.own_tokens * width
    saved = 3 * values * work.value_bytes + 2 * values * work.saved_bytes
    return Footprint(saved, saved, 3 * values * work.operand_bytes)


def head_footprint(planned: PlannedModel, depths: int, work: Workload) -> Footprint:
    """That of the head and the loss, for the `depths` outputs of a stage, which pass through them together.

    The head forms the gradients of its input and its weight in forward, a chunk of logits at a time, and saves those.
    """
    width, value = planned.model.hidden_size, work.value_bytes
    vocabulary = -(-planned.model.vocab // work.tp)
    rows = depths * work.tokens
    weight_gradient = FP32_BYTES * vocabulary * width if planned.trains_everything else 0
    saved = rows * width * value + weight_gradient

    inputs = (rows + rows // work.tp) * width * value  # gathered, and the rank's own
    chunk = min(rows, HEAD_CHUNK_ON_GPU if work.gpu else HEAD_CHUNK_ON_CPU)
    logits = FP32_BYTES * chunk * vocabulary
    if value == FP32_BYTES:
        casts = 0
    elif work.gpu:  # the logits' gradient, for two chunks
        casts = value * min(rows, 2 * chunk) * vocabulary
    else:  # the widened weight
        casts = FP32_BYTES * vocabulary * width
    return Footprint(saved, saved + inputs + logits + casts, weight_gradient)
