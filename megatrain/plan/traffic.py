"""The bytes that ranks send to other ranks.

Collectives are counted as rings: over n ranks, each sends (n − 1) / n of the whole tensor to gather or to
reduce-scatter it, and twice that to all-reduce it.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from megatrain.config.schedules import BACKWARD, FORWARD, computations
from megatrain.plan.job import Job, Shape, Sharing, StageUnits, held, ranks_visited


class Traffic(NamedTuple):
    dispatch: float = 0
    """Tokens, and in backward their gradients, on the way to the experts."""
    combine: float = 0
    """What comes back."""
    tensor: float = 0
    pipeline: float = 0
    data: float = 0


class DataTraffic(NamedTuple):
    """Data parallelism's bytes, by the ranks that they cross."""

    dense: float
    experts: float
    replicas: float


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


@lru_cache(1 << 14)
def unit_traffic(shape: Shape, index: int, tokens: int, tp: int, ep: int, recompute: str) -> tuple[Traffic, Traffic]:
    """What a rank sends for one micro-batch: in forward, and in backward with its recomputation."""
    model, unit, size = shape.model, shape.units[index], shape.value_bytes
    d, chosen, sparse = model.hidden_size, model.num_experts_per_tok, unit.attention == "sparse"
    rows = tokens / tp * ranks_visited(model, ep) * _others(ep) * (unit.mlp == "moe")
    out, back = rows * (shape.operand_bytes(d) + 6 * chosen), rows * d * size  # with FP32 weights and 16-bit ids
    state = tokens * d * size * _others(tp)  # to gather or scatter
    tables, attention, mlp, query = state * (unit.embeds + unit.predicts), 0.0, 2 * state * (unit.mlp == "dense"), 0.0
    if unit.mlp:
        query = state * (unit.attention == "linear" or not model.q_lora_rank)
        latents = unit.weights[0].rows + (model.index_head_dim + model.index_n_heads) * sparse
        attention = state * (1 + latents / d + (unit.recalled > 0)) + query
    selected = min(model.index_topk or 0, shape.config.data.seq_len) * sparse
    mass = (tp - 1) * 4 * tokens * selected  # the indexer's target
    statistics = (tp - 1) * 12 * tokens * unit.predicts  # three numbers a token settle the loss
    forward = Traffic(out, back, tables + attention + mlp + mass + statistics)
    again = Traffic(tensor=query * (recompute == "projections" and unit.attention == "dense"))
    if recompute == "blocks":  # it stops at the last saved tensor, before a trunk block's final exchange
        again = Traffic(out, back * unit.predicts, attention + mass + mlp * (1 if unit.predicts else 0.5))
    backward = Traffic(
        again.dispatch + rows * shape.operand_bytes(d),
        again.combine + back + rows * 4 * chosen,
        again.tensor + tables + attention + mlp - state * (unit.embeds and not shape.table_trains),
    )
    return forward, backward


@lru_cache(1 << 14)
def _weight_traffic(shape: Shape, sharing: Sharing, index: int | None, gathers: int, reductions: int) -> DataTraffic:
    reductions *= shape.table_trains if index is None else shape.trains(index)
    dense, experts = held(shape, sharing, index)
    return DataTraffic(
        4 * dense.gathered * _others(sharing.shards(False)) * (gathers + reductions),
        4 * experts.gathered * _others(sharing.shards(True)) * (gathers + reductions),
        8 * (dense.shard + experts.shard) * _others(sharing.replicas) * reductions,
    )


def data_traffic(job: Job, stages: tuple[StageUnits, ...]) -> DataTraffic:
    """In one step, from a rank with these stages."""
    shape, sharing, zero, batches = job.shape, job.sharing, job.layout.parallel.zero_stage, job.micro_batches
    gathers, reductions = 2 * batches if zero == 3 else 1, batches if zero > 1 else 1
    parts = [
        [count * size for size in _weight_traffic(shape, sharing, index, gathers, reductions)]
        for stage in stages
        for index, count in stage.runs
    ]
    # A rank's tables are gathered together, once for each backward, and each stage reduces those that it used.
    tables = job.tables(stages)
    used = batches * sum(job.tables((stage,)) for stage in stages) if zero > 1 else tables
    table_gathers = tables * (batches * len(stages) if zero == 3 else 1)
    parts.append(list(_weight_traffic(shape, sharing, None, table_gathers, used)))
    dense, experts, replicas = map(sum, zip(*parts, strict=True))
    return DataTraffic(dense, experts, replicas / (reductions if job.layout.parallel.pp == 1 else 1))  # these can wait


def _unused_prefetches(job: Job, rank: int) -> float:
    """Under ZeRO 3, a backward starts to gather the block that ran last, even if that is in the rank's other stage."""
    p, total = job.layout.parallel, 0.0
    if p.zero_stage == p.pp == job.layout.dp == 1 and job.micro_batches > 1:
        # If FSDP has only experts, the last backward ends by gathering the previous micro-batch's last ones again.
        moes = [index for index, unit in enumerate(job.shape.units) if unit.mlp == "moe" and job.shape.trains(index)]
        return _weight_traffic(job.shape, job.sharing, moes[-1], 1, 0).experts if len(moes) > 1 else 0
    if p.zero_stage < 3 or p.stages == p.pp:
        return 0
    rounds = max(1, job.micro_batches // p.pp)
    for number, stage in enumerate(job.stages[rank]):
        if blocks := [index for index, _ in stage.runs if job.shape.units[index].mlp]:
            orders = (
                computations(p.schedule, p.pp, rank, job.micro_batches // rounds * min(rounds, n)) for n in (4, 5)
            )
            switch = (FORWARD, number), (BACKWARD, 1 - number)
            four, five = (list(pairwise(actions)).count(switch) for actions in orders)
            sent = _weight_traffic(job.shape, job.sharing, blocks[-1], 1, 0)
            times = four + (five - four) * (rounds - 4)  # later rounds are all alike
            total += times * (sent.dense + sent.experts * (p.tp * p.ep == 1))
    return total


def hidden_bytes(job: Job) -> float:
    """One micro-batch's hidden state, as a rank passes it to the next stage."""
    return job.tokens // job.layout.parallel.tp * job.shape.model.hidden_size * job.shape.value_bytes


def bytes_per_token(job: Job) -> Traffic:
    """All ranks' bytes in a step, over its tokens."""
    shape, layout, sharing, tp = job.shape, job.layout, job.sharing, job.layout.parallel.tp
    parts, step_tokens = [], job.micro_batches * job.tokens
    for index, like in enumerate(shape.first_like):
        passes = unit_traffic(shape, like, job.tokens, tp, sharing.ep, job.recompute)
        back = shape.trains(index) or index not in layout.stages[0]  # later stages pass a frozen trunk's gradient on
        parts += [Traffic(*(size / job.tokens for size in sent)) for sent in passes[: 1 + back]]
        recalled = shape.units[index].recalled  # row numbers go to a table's holders, values return, gradients go
        each = 8 / shape.model.engram_head_dim + shape.value_bytes
        each = each * (1 + (job.recompute == "blocks")) + shape.value_bytes * shape.table_trains
        parts.append(Traffic(data=recalled * each * _others(sharing.ranks) / tp))
        uncut = sharing.hold(tuple(weight for weight in shape.units[index].weights if not weight.cut), experts=False)
        parts.append(Traffic(tensor=8 * uncut.shard * _others(tp) * shape.trains(index) / step_tokens))
    hops = sum(layout.pipeline_rank(s) != layout.pipeline_rank(s + 1) for s in range(len(layout.stages) - 1))
    copies = sum(map(job.tables, job.stages)) - (1 if shape.model.tie_word_embeddings else 2)
    tables = 8 * held(shape, sharing, None)[0].shard * copies * shape.table_trains  # all-reduced among their holders
    data = sum(sum(data_traffic(job, stages)) + _unused_prefetches(job, rank) for rank, stages in enumerate(job.stages))
    pipeline = 2 * hops * hidden_bytes(job) / job.tokens + tables / step_tokens
    parts.append(Traffic(pipeline=pipeline, data=data / step_tokens))
    return Traffic(*(tp * sum(sizes) for sizes in zip(*parts, strict=True)))
