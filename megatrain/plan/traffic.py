"""The bytes that ranks send to other ranks.

Tensor parallelism's bytes follow from the `collectives` in each layer's spec, the experts' from its `expert_exchange`,
context parallelism's from its `context_traffic`, and those of FSDP and of lookup tables from its parameters.
Collectives are counted as rings: over n ranks, each sends (n − 1) / n of the whole tensor to all-gather or to
reduce-scatter it, and twice that to all-reduce it.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

from megatrain.plan.gathers import unit_gathers
from megatrain.plan.job import Job, RankStages
from megatrain.plan.units import PlannedModel, PlannedUnit
from megatrain.plan.weights import WeightSharding, rank_weights, unit_weights
from megatrain.spec.costs import FP32_BYTES, NO_CONTEXT_TRAFFIC, ContextTraffic, Workload, share_sent
from megatrain.spec.layer import Collective, LayerSpec
from megatrain.spec.parameters import Cut

ALL_REDUCE_BYTES = 2 * FP32_BYTES
"""For one FP32 value, before `share_sent`."""
ROW_INDEX_BYTES = 8
"""Of the number by which a rank asks for a row of a lookup table."""


class Traffic(NamedTuple):
    """Bytes by the kind of parallelism that sends them."""

    dispatch: float = 0
    """Tokens, and in backward their gradients, on the way to the experts."""
    combine: float = 0
    """What comes back from the experts."""
    tensor: float = 0
    context: float = 0
    pipeline: float = 0
    data: float = 0


class UnitTraffic(NamedTuple):
    """What a rank sends within one unit for one micro-batch."""

    forward: Traffic
    backward: Traffic
    """With whatever backward recomputes."""
    overlapped_flops: float
    """What the rank computes during backward's `combine`."""
    network_share: float
    """The share of `dispatch` and `combine` that leaves the node. The rest goes to other ranks inside it."""
    forward_all_to_all: float
    """The part of forward's `context` that goes by all-to-all. The rest goes round a ring."""
    backward_all_to_all: float
    """The same for backward's."""


class DataTraffic(NamedTuple):
    """Data parallelism's bytes, by the ranks that they cross."""

    dense: float
    """Among the shards of the weights that are no routed experts."""
    experts: float
    """Among the shards of the routed experts."""
    replicas: float
    """Among the replicas of hybrid sharding."""


@lru_cache(1 << 14)
def unit_traffic(unit: PlannedUnit, work: Workload, embedding_trains: bool) -> UnitTraffic:
    """Expert, tensor and context parallelism's bytes for one micro-batch."""
    tensor_forward, tensor_backward = _tensor_traffic(unit, work, embedding_trains)
    dispatch = combine = dispatch_backward = combine_backward = overlapped_flops = network_share = 0.0
    for layer in unit.expert_layers:
        exchange = layer.expert_exchange(work)
        dispatch += exchange.tokens
        combine += exchange.outputs
        if work.recompute == "blocks":
            dispatch_backward += exchange.tokens
            if unit.recomputes_output or exchange.saves_outputs or layer is not unit.layers[-1]:
                combine_backward += exchange.outputs
        dispatch_backward += exchange.output_gradients
        combine_backward = combine_backward + exchange.outputs + exchange.routing_gradients
        overlapped_flops += exchange.overlapped_flops
        network_share += exchange.network_share / len(unit.expert_layers)
    context = context_traffic(unit, work)
    recomputed = context if work.recompute == "blocks" else NO_CONTEXT_TRAFFIC
    forward = Traffic(dispatch, combine, tensor_forward, context.forward)
    backward = Traffic(dispatch_backward, combine_backward, tensor_backward, context.backward + recomputed.forward)
    backward_all_to_all = context.all_to_all + recomputed.all_to_all
    return UnitTraffic(forward, backward, overlapped_flops, network_share, context.all_to_all, backward_all_to_all)


def context_traffic(unit: PlannedUnit, work: Workload) -> ContextTraffic:
    """The sum of its layers'. Without context parallelism they are not asked, since they need not support it."""
    layers = unit.layers if work.cp > 1 else ()
    return reduce(ContextTraffic.plus, (layer.context_traffic(work) for layer in layers), NO_CONTEXT_TRAFFIC)


def _tensor_traffic(unit: PlannedUnit, work: Workload, embedding_trains: bool) -> tuple[float, float]:
    """In forward and in backward. The gradient of an all-gather is a reduce-scatter as large, and the reverse."""
    hidden = work.tokens * unit.hidden_size * work.value_bytes * share_sent(work.tp)  # to gather or scatter it once
    vocabulary = hidden * (unit.embeds + unit.predicts)  # the embedding scatters its output; the head gathers its input
    loss_statistics = (work.tp - 1) * 3 * FP32_BYTES * work.tokens if unit.predicts else 0  # three for each token
    mixing = mlp = extra = recomputed = 0.0
    if unit.block:
        mixers, feed_forward = _exchanges(unit.layers[:-1]), _exchanges(unit.layers[-1:])
        mixing = hidden * mixers.outputs + hidden * mixers.inputs
        mlp = hidden * feed_forward.outputs + hidden * feed_forward.inputs
        for layer in unit.layers:
            extra += layer.extra_tensor_bytes(work)
        if work.recompute == "projections":
            recomputed = hidden * (mixers.at_recomputed_projections + feed_forward.at_recomputed_projections)
        elif work.recompute == "blocks":
            recomputed = mixing + extra + (mlp if unit.recomputes_output else mlp - hidden * feed_forward.scattered)

    forward = vocabulary + mixing + mlp + extra + loss_statistics
    backward = recomputed + vocabulary + mixing + mlp
    if unit.embeds and not embedding_trains:
        backward -= hidden
    return forward, backward


class _Exchanges(NamedTuple):
    """The sizes of some layers' tensor-parallel collectives, in hidden states."""

    inputs: float
    outputs: float
    scattered: float
    """The part of `outputs` that is reduce-scattered."""
    at_recomputed_projections: float


@lru_cache(1024)
def _exchanges(layers: Sequence[LayerSpec]) -> _Exchanges:
    inputs = outputs = scattered = recomputed = 0.0
    for layer in layers:
        hidden_size, widths = layer.model.hidden_size, Counter[Collective]()
        for path, collective in layer.collectives():
            width = layer.exchanged_width(path, collective)
            widths[collective] += width
            if path in layer.recomputed_projections:
                recomputed += width / hidden_size
        inputs += widths[Collective.GATHER_INPUT] / hidden_size
        outputs += widths[Collective.SCATTER_OUTPUT] / hidden_size + widths[Collective.GATHER_OUTPUT] / hidden_size
        scattered += widths[Collective.SCATTER_OUTPUT] / hidden_size
    return _Exchanges(inputs, outputs, scattered, recomputed)


@lru_cache(1 << 14)
def _weight_traffic(
    planned: PlannedModel, unit: PlannedUnit, sharding: WeightSharding, gathers: int, reductions: int
) -> DataTraffic:
    """FSDP's bytes in a step to gather a unit's weights, and to reduce their FP32 gradients, so many times."""
    if not unit.trains:
        reductions = 0
    weights = unit_weights(unit, sharding)
    dense, experts = (
        sizes.gathered * gathers + 2 * sizes.shared_amax + FP32_BYTES * values.gathered * reductions
        for values, sizes in zip(weights, unit_gathers(planned, unit, sharding), strict=True)
    )
    return DataTraffic(
        dense * share_sent(sharding.shards),
        experts * share_sent(sharding.expert_shards),
        ALL_REDUCE_BYTES * sum(values.shard for values in weights) * share_sent(sharding.replicas) * reductions,
    )


def data_traffic(job: Job, stages: RankStages) -> DataTraffic:
    """FSDP's bytes in one step, from a rank with these stages."""
    parallel, sharding, micro_batches = job.layout.parallel, job.sharding, job.micro_batches
    zero = parallel.zero_stage
    gathers = 2 * micro_batches if zero == 3 else 1
    reductions = micro_batches if zero > 1 else 1
    parts = [
        [count * size for size in _weight_traffic(job.planned, unit, sharding, gathers, reductions)]
        for stage in stages
        for unit, count in stage.runs
    ]

    # A rank gathers its embedding and head together, once for each backward. Each stage reduces those that it used.
    matrices = job.vocabulary_matrices(stages)
    matrix_gathers = matrices * micro_batches * len(stages) if zero == 3 else matrices
    matrix_reductions = matrices
    if zero > 1:
        matrix_reductions = micro_batches * sum(job.vocabulary_matrices((stage,)) for stage in stages)
    vocabulary = _weight_traffic(job.planned, job.planned.vocabulary, sharding, matrix_gathers, matrix_reductions)
    parts.append(list(vocabulary))

    dense, experts, replicas = map(sum, zip(*parts, strict=True))
    if parallel.pp == 1:  # the all-reduce among replicas then waits for the last micro-batch
        return DataTraffic(dense, experts, replicas / reductions)
    return DataTraffic(dense, experts, replicas)


def _lookup_traffic(job: Job, unit: PlannedUnit) -> float:
    """A rank's bytes for each token: row numbers go to a table's holders, the rows return, and their gradients go."""
    value, sharding, total = job.work.value_bytes, job.sharding, 0.0
    for layer, table in unit.lookup_tables:
        per_value = ROW_INDEX_BYTES / table.columns + value
        if job.recompute == "blocks":
            per_value *= 2
        if unit.trains:
            per_value += value
        total += layer.active_size(table) * per_value * share_sent(sharding.ranks) / sharding.tp
    return total


def _whole_weights_traffic(unit: PlannedUnit, sharding: WeightSharding) -> float:
    """A rank's bytes in a step to sum the gradients of the weights that every tensor-parallel rank has whole."""
    if not unit.trains:
        return 0
    whole = rank_weights((weight for weight in unit.weights if weight.cut is Cut.WHOLE), sharding, sharding.shards)
    return ALL_REDUCE_BYTES * whole.shard * share_sent(sharding.tp)


def _pipeline_traffic(job: Job) -> float:
    """For each token of a micro-batch, from one rank of each stage."""
    planned, layout, tokens = job.planned, job.layout, job.work.tokens
    ranks = pairwise(map(layout.pipeline_rank, range(len(layout.stages))))
    sent = sum(size for (a, b), size in zip(ranks, job.output_bytes[:-1], strict=True) if a != b)
    hidden_states = 2 * sent / tokens  # forward, and their gradients back
    if not planned.trains_everything:
        return hidden_states
    # Where several pipeline ranks hold the embedding or the head, they all-reduce its gradient.
    copies = sum(map(job.vocabulary_matrices, job.stages)) - (1 if planned.model.tie_word_embeddings else 2)
    matrix, _ = unit_weights(planned.vocabulary, job.sharding)
    return hidden_states + ALL_REDUCE_BYTES * matrix.shard * copies / (job.micro_batches * tokens)


def bytes_per_token(job: Job) -> Traffic:
    """All ranks' bytes in a step, over its tokens."""
    planned, work, sharding = job.planned, job.work, job.sharding
    step_tokens = job.micro_batches * work.tokens  # of one data- and context-parallel rank
    whole_weights = {unit: _whole_weights_traffic(unit, sharding) / step_tokens for unit in planned.counts}
    parts = []
    for position, unit in enumerate(planned.units):
        sent = unit_traffic(unit, work, planned.trains_everything)
        parts.append(Traffic(*(size / work.tokens for size in sent.forward)))
        if unit.trains or position not in job.layout.stages[0]:  # later stages pass a frozen trunk's gradient on
            parts.append(Traffic(*(size / work.tokens for size in sent.backward)))
        parts.append(Traffic(tensor=whole_weights[unit], data=_lookup_traffic(job, unit)))
    data = sum(sum(data_traffic(job, stages)) for stages in job.stages)
    parts.append(Traffic(pipeline=_pipeline_traffic(job), data=data / step_tokens))
    # So far this is for one rank of each stage. Its tensor-parallel peers send as much for the same tokens.
    return Traffic(*(work.tp * sum(sizes) for sizes in zip(*parts, strict=True)))
