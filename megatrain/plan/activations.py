"""The bytes that one micro-batch makes a unit hold. Each term is a tensor in `model/`, `precision/` or `parallel/`.

A GPU's kernels write their results straight in the recipe's format. A CPU emulates: it saves the same tensors for
backward, but holds FP8 operands as BF16, and widens what it multiplies or rounds to FP32.
"""

from functools import lru_cache
from typing import NamedTuple

from megatrain.plan.job import Shape, ranks_visited
from megatrain.spec import sizes
from megatrain.spec.sizes import TILE

DELTA_RULE_COPIES = 6 * 3 + 12  # of one channel: three for each of a chunk's six merges, and the inputs and results


class Footprint(NamedTuple):
    saved: float = 0
    """From forward until backward."""
    peak: float = 0
    """The most at any time in its forward or backward, with what is still saved."""
    delayed: float = 0
    """From backward until the weight gradients, if the schedule puts them off."""


class _Sizes(NamedTuple):
    """Bytes of one value."""

    plain: int  # an activation
    saved: float  # an operand that is saved for backward
    operand: float  # one that is about to be multiplied
    both: float  # a gradient, tiled by rows and by columns
    widened: int  # the FP32 copy that a CPU multiplies


def _sizes(shape: Shape) -> _Sizes:
    plain, saved = shape.value_bytes, shape.operand_bytes(TILE) / TILE
    operand = 2 if shape.fp8 and not shape.gpu else saved
    return _Sizes(plain, saved, operand, 2 * operand if shape.fp8 else plain, 0 if shape.gpu or plain == 4 else 4)


def _widened(shape: Shape, rows: float, a: float, b: float) -> float:
    """A CPU's FP32 copies of the three matrices of a product."""
    return _sizes(shape).widened * (rows * (a + b) + a * b)


def _attention(shape: Shape, tokens: int, tp: int, projections: bool) -> Footprint:
    model, size, d = shape.model, _sizes(shape), shape.model.hidden_size
    own, heads = tokens // tp, tokens * model.num_attention_heads // tp
    q_rank, qk, nope, v = model.q_lora_rank or 0, model.qk_head_dim, model.qk_nope_head_dim, model.v_head_dim
    latent = q_rank + model.kv_lora_rank + model.qk_rope_head_dim
    inputs = (own * d + tokens * latent) * size.plain + heads * 4  # x, the latents, the softmax's normaliser
    gathered = tokens * d * size.plain if tp > 1 and not q_rank else 0
    qkv, out = heads * (2 * qk + v) * size.plain, heads * v * size.plain
    for_o_proj = heads * v * size.saved * shape.fp8  # otherwise it saves the output itself
    saved = inputs + gathered + qkv + out + for_o_proj
    tiled = size.both * shape.fp8
    o_proj = tokens * d * (size.plain * (tp > 1) + tiled) + out + _widened(shape, tokens, d, heads * v / tokens)
    q_proj = heads * qk * (size.plain + tiled) + _widened(shape, tokens, heads * qk / tokens, q_rank or d)
    peak = max(saved + o_proj, saved - for_o_proj + qkv + out, inputs + gathered + qkv + q_proj)
    if projections:
        saved -= gathered + qkv
    columns = own * (d + latent) + tokens * ((q_rank or d) + model.kv_lora_rank + d) + heads * (qk + nope + v)
    return Footprint(saved, peak, columns * size.operand + (for_o_proj or out))


def _sparse_attention(shape: Shape, tokens: int, tp: int) -> Footprint:
    model, size, d, length = shape.model, _sizes(shape), shape.model.hidden_size, shape.config.data.seq_len
    heads, rank, top = model.num_attention_heads // tp, model.kv_lora_rank, min(model.index_topk or 0, length)
    width, q_rank = rank + model.qk_rope_head_dim, model.q_lora_rank or 0
    index = model.index_n_heads * model.index_head_dim
    # Queries before and after they absorb the keys' up-projection, the sums of latents, and the indexer's gradient.
    each: float = size.plain * (q_rank + 2 * width + heads * (model.qk_head_dim + width + rank) + index) + 4 * top
    each += size.saved * (heads * model.v_head_dim + q_rank)
    saved = tokens * each + tokens // tp * d * (2 * size.plain + size.saved * shape.fp8)
    run, wide = sizes.SPARSE_RUN_ON_GPU if shape.gpu else sizes.SPARSE_RUN_ON_CPU, size.widened or size.plain
    selected = min(run, tokens * top * max(heads, width)) * (2 * wide + 4)  # a run's keys, and their gradient twice
    gradients = heads * (width + rank) * size.plain
    peak = saved + selected + tokens * max(gradients, index * (4 + 3 * size.plain) + 4 * top)
    return Footprint(saved, peak, _attention(shape, tokens, tp, False).delayed + tokens * gradients)


def _delta_attention(shape: Shape, tokens: int, tp: int) -> Footprint:
    """In plain torch. fla's kernel would have a lower peak."""
    model, size, d = shape.model, _sizes(shape), shape.model.hidden_size
    channels, narrow = tokens * model.linear_num_heads * model.linear_head_dim // tp, size.plain < 4
    convolution = 3 * (size.plain * (model.linear_conv_kernel_dim + 1) + 4)  # each tap's input; SiLU's, and its output
    # FP32 queries and keys, before and after their norm; three steps of the decay; the output, its norm and its gate.
    rest = 4 * (2 * narrow + 2 + 3) + 3 * size.plain + size.saved
    saved = channels * (convolution + rest) + (tokens // tp + tokens * (tp > 1)) * d * size.plain
    # Backward runs the rule again, and holds its steps, each chunk's state, and the products within a chunk.
    rule = 4 * (DELTA_RULE_COPIES + 2 * model.linear_head_dim / 64 + 3 * 64 / model.linear_head_dim)
    return Footprint(saved, saved + channels * rule, (6 * channels + 3 * tokens * d) * size.operand)


def _mlp(shape: Shape, rows: float, inner: int, experts: int = 0) -> Footprint:
    """Apart from its input. With `experts`, the rows are copies of tokens, in order of expert."""
    size, d = _sizes(shape), shape.model.hidden_size
    saved, h_gradient = rows * 2 * inner * size.saved, rows * 2 * inner * size.both
    down = rows * (d * size.both * (experts > 0 or shape.fp8) + inner * (size.plain + size.operand)) + h_gradient
    gate_up = h_gradient + rows * d * size.plain + _widened(shape, rows / max(1, experts), 2 * inner, d)
    if not shape.gpu:  # SwiGLU's backward has about five temporaries as large as a chunk, and then joins the chunks
        chunk = min(rows * 2 * inner, sizes.ELEMENTS_AT_ONCE)
        down += max(4 * chunk * (3 + 1.5 * shape.fp8), h_gradient * 1.25)
    return Footprint(saved, saved + max(down, gate_up), rows * (2 * d + 3 * inner) * size.operand)


def _moe(shape: Shape, tokens: int, ep: int) -> Footprint:
    model, size, d = shape.model, _sizes(shape), shape.model.hidden_size
    chosen, experts = model.num_experts_per_tok, model.n_routed_experts // ep
    received, rows = tokens * ranks_visited(model, ep), tokens * chosen
    # Each expert's rows are padded to whole tiles. A GPU cannot wait for the counts, so it allows for the worst.
    padded: float = rows + min(experts, rows) * (TILE - 1)
    if not shape.gpu:
        padded = max((rows + padded) / 2, min(experts, rows) * TILE) if shape.fp8 else rows
    routed = _mlp(shape, padded, model.moe_intermediate_size, experts)
    shared = _mlp(shape, tokens, model.n_shared_experts * model.moe_intermediate_size)
    saved: float = 2 * tokens * d * size.plain + 4 * tokens * model.n_routed_experts  # around the norm; the scores
    saved += 20 * rows + 8 * padded + received * (12 * chosen + (8 * chosen + 24) * (ep > 1))  # indices and weights
    saved += tokens * d * size.saved * (shape.fp8 and model.n_shared_experts > 0) + shared.saved
    saved += received * d * size.saved * (shape.fp8 or ep > 1)
    arriving = received * d * (size.operand if shape.fp8 else size.plain * (ep > 1))
    returning = received * d * 3 * size.plain * (ep > 1)  # the input gradient, as made, as sent and as received
    peak = saved + max(routed.peak + arriving, returning, shared.peak - shared.saved)
    return Footprint(saved + routed.saved, peak, routed.delayed + shared.delayed * (model.n_shared_experts > 0))


@lru_cache(1 << 14)
def unit_footprint(shape: Shape, index: int, tokens: int, tp: int, ep: int, recompute: str) -> Footprint:
    unit, size, d = shape.units[index], _sizes(shape), shape.model.hidden_size
    state = tokens // tp * d * size.plain
    if unit.mlp is None:  # the final norm saves its input; the embedding widens its gradient
        return Footprint(state * unit.predicts, state + tokens * d * 4)
    if unit.attention == "dense":
        first = _attention(shape, tokens, tp, recompute == "projections")
    else:
        first = (_sparse_attention if unit.attention == "sparse" else _delta_attention)(shape, tokens, tp)
    if unit.mlp == "moe":
        second = _moe(shape, tokens // tp, ep)
    else:
        mlp = _mlp(shape, tokens, shape.model.intermediate_size // tp)
        second = Footprint(mlp.saved + tp * state, mlp.peak + tp * state * (1 + (tp > 1)), mlp.delayed)
    before = unit.embeds * (3 * state + 2 * tokens // tp * d * size.saved)  # three norms' inputs, and the projection's
    if unit.recalled:  # keys, values and the gate's inputs; then the convolution, over all tokens
        before += 5 * state + 4 * d * tokens // tp + tokens * d * (4 * size.plain + 4)
    peak = before + state + max(first.saved + second.peak, first.peak)
    saved = state * (1 + unit.embeds) if recompute == "blocks" else before + first.saved + second.saved
    return Footprint(saved, peak, first.delayed + second.delayed + unit.embeds * 3 * tokens // tp * d * size.operand)


def head_footprint(shape: Shape, depths: int, tokens: int, tp: int) -> Footprint:
    """A stage's depths pass the head together. It forms both gradients in forward, a chunk of logits at a time."""
    size, d, vocab, rows = _sizes(shape), shape.model.hidden_size, -(-shape.model.vocab // tp), depths * tokens
    chunk = min(rows, sizes.HEAD_CHUNK_ON_GPU if shape.gpu else sizes.HEAD_CHUNK_ON_CPU)
    gradient = 4 * vocab * d * shape.table_trains
    saved = rows * d * size.plain + gradient
    narrow = size.plain * min(rows, 2 * chunk) * vocab if shape.gpu else 4 * vocab * d  # logits' gradient, or weights
    logits = 4 * chunk * vocab + narrow * (size.plain == 2)
    return Footprint(saved, saved + (rows + rows // tp) * d * size.plain + logits, gradient)
