"""The bytes of activations that one micro-batch makes a unit hold.

Each layer and residual connection gives its own footprint. This file joins them into a block's, and adds the rest: the
residual stream, the MTP projection, the embedding and the head.
"""

from functools import lru_cache

from megatrain.plan.units import PlannedModel, PlannedUnit
from megatrain.spec.connection import Site
from megatrain.spec.costs import FP32_BYTES, NO_FOOTPRINT, Footprint, Workload
from megatrain.spec.sizes import HEAD_CHUNK_ON_CPU, HEAD_CHUNK_ON_GPU


@lru_cache(1 << 14)
def unit_footprint(unit: PlannedUnit, work: Workload) -> Footprint:
    """That of the embedding, a block or the final norm. The head's GEMM is in `head_footprint`."""
    block, width = unit.block, unit.hidden_size
    hidden = work.own_tokens * width * work.value_bytes
    connections = {connection.site: connection.footprint(work) for connection in unit.connections}
    to_attention, to_mlp, to_output = (connections.get(site, NO_FOOTPRINT) for site in Site)
    if block is None:  # the final norm saves its input, and the embedding widens its gradient to FP32
        saved_input = hidden if unit.predicts else 0
        return to_output.then(Footprint(saved_input, hidden + work.tokens * width * FP32_BYTES, 0))

    before = _mtp_projection(work, width, unit.state.streams) if block.is_chained else NO_FOOTPRINT
    for layer in block.before_attention:
        before = before.then(layer.footprint(work))
    attention = to_attention.then(block.attention.footprint(work))
    mlp = to_mlp.then(block.mlp.footprint(work)).then(to_output)
    rest = attention.then(mlp)

    # The residual state, or its gradient, is there throughout.
    entering, leaving = unit.state, unit.connections[-1].state if unit.connections else unit.state
    state = leaving.vectors * hidden
    peak = max(before.peak + state, before.saved + state + rest.peak)
    if work.recompute == "blocks":  # only the block's inputs; a chained MTP depth has the embeddings too
        kept = leaving.kept if leaving.kept > entering.kept else 0  # once, for all the blocks that share them
        saved: float = (entering.streams + block.is_chained + kept) * hidden
    else:
        saved = before.saved + attention.saved + mlp.saved
    return Footprint(saved, peak, rest.delayed + before.delayed)


def _mtp_projection(work: Workload, width: int, streams: int) -> Footprint:
    """What a chained MTP depth adds to a block: the inputs of its three norms and of its projections."""
    values = work.own_tokens * width
    saved = (streams + 2) * values * work.value_bytes + (streams + 1) * values * work.saved_bytes
    return Footprint(saved, saved, (2 * streams + 1) * values * work.operand_bytes)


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
