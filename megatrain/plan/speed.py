"""An estimate of a step's time. None of its constants was fitted to a run of this trainer.

A unit's time is that of its GEMMs, its attention, its pointwise operations and the traffic that it waits for, less
what overlap hides (`plan/overlap.py`). A step is the busiest rank's units for every micro-batch, then the pipeline
bubble, FSDP's exposed traffic and the optimizer.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from megatrain.config.layout import reserved_multiprocessors
from megatrain.plan.activations import unit_footprint
from megatrain.plan.bubble import bubble_time, unpaired_micro_batches
from megatrain.plan.job import Job, RankStages
from megatrain.plan.optimizer import update_seconds
from megatrain.plan.overlap import PassParts, paired_seconds
from megatrain.plan.rates import Rates
from megatrain.plan.traffic import context_traffic, data_traffic, unit_traffic
from megatrain.plan.units import PlannedModel, PlannedUnit, workload
from megatrain.plan.weights import WeightSharding, unit_weights
from megatrain.spec.costs import FP32_BYTES, Workload

LAUNCH_SECONDS = 1e-3
"""The host's time to launch one block's forward. Backward takes 1.5 times as long."""
OVERLAP_SHARE = 0.8
"""Of FSDP's traffic, the most that computation hides."""
RAMP_GROUPS = 256
"""The most batch sizes of a ramp for which a step is estimated."""


class PassSeconds(NamedTuple):
    """The times of one micro-batch's three parts."""

    forward: float
    dgrad: float
    """All of backward but the wgrad GEMMs."""
    wgrad: float


class StepTime(NamedTuple):
    """The estimate for one step."""

    seconds: float
    bubble: float
    """The share of it that the busiest rank spends waiting for the pipeline."""


class _ExpertWgrads(NamedTuple):
    """When the routed experts' wgrad GEMMs run."""

    merged: int
    """The micro-batches that share one."""
    delayed_in_pairs: bool


class _Computing(NamedTuple):
    """A unit's times for one micro-batch without its exchanges, and the parts of them that are the routed experts'."""

    whole: PassSeconds
    routed: PassSeconds


def _computing_seconds(
    planned: PlannedModel, unit: PlannedUnit, work: Workload, rates: Rates, merged: int
) -> _Computing:
    """Each tensor-parallel rank does the FLOPs of its share of the tokens, and waits for that group's collectives."""
    tokens = work.tokens / work.tp
    dense, experts = unit_weights(unit, WeightSharding(work.tp, work.ep, shards=work.ep, replicas=1))
    weights = dense.local + experts.local  # which FSDP's shards do not change

    # With few tokens, a GEMM waits for its weights, and a wgrad for reading and writing its FP32 sum.
    arithmetic = tokens * unit.gemm_flops / rates.gemm
    gemms = max(arithmetic, weights * work.saved_bytes / rates.memory)
    wgrad = max(arithmetic, 2 * FP32_BYTES * (dense.local + experts.local / merged) / rates.memory)
    attention = tokens * unit.mixing_flops / rates.attention
    footprint = unit_footprint(unit, workload(planned, work.tokens * work.cp, work.tp, work.ep, work.cp, "none"))
    pointwise = 2 * (footprint.saved + footprint.delayed) / rates.memory  # each tensor is written once and read once
    for connection in unit.connections:  # it counts its own passes, of which a third stand for forward's
        moved = connection.vectors_moved() * tokens * unit.hidden_size * work.value_bytes
        pointwise += (moved / 3 - 2 * connection.footprint(work).saved) / rates.memory

    context = context_traffic(unit, work)  # backward repeats this work, and adds its dgrad and its wgrad
    repeated = context.repeated_flops / rates.gemm + context.repeated_bytes / rates.memory

    launch = LAUNCH_SECONDS if unit.block else 0
    forward = max(gemms + attention + pointwise + repeated, launch)
    backward = max(gemms + 2.5 * attention + 2 * pointwise + 3 * repeated, 1.5 * launch)
    if work.recompute == "blocks" and unit.block:
        backward += forward
    elif work.recompute == "projections" and unit.recomputed_flops:
        backward += max(unit.recomputed_flops * tokens / rates.gemm + pointwise / 4, launch / 2)

    sent, tensor_link = unit_traffic(unit, work, planned.trains_everything), rates.ring(work.tp, 1)
    head = 3 * tokens * unit.head_flops / rates.head  # it forms its two gradients in forward
    forward += sent.forward.tensor / tensor_link + head
    backward += sent.backward.tensor / tensor_link
    forward += _context_seconds(sent.forward.context, sent.forward_all_to_all, work, rates)
    backward += _context_seconds(sent.backward.context, sent.backward_all_to_all, work, rates)
    share = unit.routed_flops / unit.gemm_flops if unit.routed_flops else 0
    routed = PassSeconds(share * (gemms + pointwise), share * (gemms + 2 * pointwise), share * wgrad)
    return _Computing(PassSeconds(forward, backward, wgrad), routed)


def _context_seconds(sent: float, by_all_to_all: float, work: Workload, rates: Rates) -> float:
    """To send so many bytes to the ranks that share the sequences, some by all-to-all and the rest round a ring."""
    return (sent - by_all_to_all) / rates.ring(work.cp, work.tp) + by_all_to_all / rates.all_to_all(work.cp, work.tp)


class _UnitSeconds(NamedTuple):
    """One micro-batch through one unit."""

    alone: PassSeconds
    """With its waits for the exchanges."""
    hidden: float
    """How much less a forward and a backward take if they take turns."""


@lru_cache(1 << 14)
def _unit_seconds(
    planned: PlannedModel, unit: PlannedUnit, work: Workload, rates: Rates, wgrads: _ExpertWgrads
) -> _UnitSeconds:
    whole, routed = _computing_seconds(planned, unit, work, rates, wgrads.merged)
    sent = unit_traffic(unit, work, planned.trains_everything)
    # One hop uses the links within a node and the network at once, and takes as long as the slower. Two take turns.
    in_node, over_network = (1 - sent.network_share) / rates.link, sent.network_share / rates.network
    per_byte = in_node + over_network if work.two_hops else max(in_node, over_network)

    forward = PassParts(
        attention=whole.forward - routed.forward,
        dispatch=sent.forward.dispatch * per_byte,
        experts=routed.forward,
        combine=sent.forward.combine * per_byte,
    )
    if not unit.trains:
        return _UnitSeconds(PassSeconds(forward.alone, 0, 0), 0)
    shared_expert = sent.overlapped_flops / rates.gemm  # its dgrad; its wgrad may be put off, and is not counted on
    backward = PassParts(
        attention=whole.dgrad + whole.wgrad - routed.dgrad - routed.wgrad - shared_expert,
        dispatch=sent.backward.dispatch * per_byte,
        experts=routed.dgrad + routed.wgrad,
        combine=sent.backward.combine * per_byte,
        during_combine=shared_expert,
    )
    alone = PassSeconds(forward.alone, backward.alone - whole.wgrad, whole.wgrad)
    if not sent.forward.dispatch:
        return _UnitSeconds(alone, 0)

    paired = 0.0
    if work.recompute == "blocks":  # the forward has ended when the backward has made half of its transfers
        paired += forward.dispatch + forward.combine
        own_dispatch, own_combine = backward.dispatch - forward.dispatch, max(0, backward.combine - forward.combine)
        backward = backward._replace(dispatch=own_dispatch, combine=own_combine)
    # A merged wgrad comes in one of several backwards, and covers nothing in the others.
    for wgrad, backwards in ((wgrads.merged * routed.wgrad, 1), (0.0, wgrads.merged - 1)):
        before, after = (0, wgrad) if wgrads.delayed_in_pairs else (wgrad, 0)
        parts = backward._replace(experts=routed.dgrad + before, during_combine=shared_expert + after)
        paired += paired_seconds(forward, parts) * backwards / wgrads.merged
    return _UnitSeconds(alone, max(0, sum(alone) - paired))


@lru_cache(1 << 14)
def _model_seconds(planned: PlannedModel, work: Workload, rates: Rates, wgrads: _ExpertWgrads) -> _UnitSeconds:
    """One micro-batch through every unit of the model."""
    alone, hidden = [0.0, 0.0, 0.0], 0.0
    for unit, count in planned.counts.items():
        seconds = _unit_seconds(planned, unit, work, rates, wgrads)
        alone = [total + count * part for total, part in zip(alone, seconds.alone, strict=True)]
        hidden += count * seconds.hidden
    return _UnitSeconds(PassSeconds(*alone), hidden)


def least_pass_seconds(planned: PlannedModel, work: Workload, rates: Rates) -> float:
    """One micro-batch through the whole model, forward and backward, with all that a layout could overlap or merge."""
    counts = range(1, planned.config.parallel.max_merged_wgrads + 1)
    choices = (_model_seconds(planned, work, rates, _ExpertWgrads(merged, True)) for merged in counts)
    return min(sum(seconds.alone) - seconds.hidden for seconds in choices)


@lru_cache(64)
def rates_beside_nccl(rates: Rates, reserved: int) -> Rates:
    """The rates when the linear layers' GEMMs leave so many multiprocessors to NCCL."""
    free = max(rates.multiprocessors - reserved, (rates.multiprocessors + 1) // 2)
    return replace(rates, gemm=rates.gemm * free / rates.multiprocessors)


def step_time(job: Job, rates: Rates) -> StepTime:
    """The time of one step of `job.batch_size` sequences."""
    parallel, sharding, micro_batches = job.layout.parallel, job.sharding, job.micro_batches
    rates = rates_beside_nccl(rates, reserved_multiprocessors(job.layout, micro_batches))
    wgrads = _ExpertWgrads(job.merged_wgrads, parallel.delays_paired_wgrads)
    busy, hidden, stages = _busiest_rank(job, rates, wgrads)
    unpaired = hidden * unpaired_micro_batches(parallel.schedule, parallel.pp, micro_batches)
    idle = _idle_seconds(job, rates, wgrads) if parallel.pp > 1 else 0

    sent = data_traffic(job, stages)
    fsdp = sent.dense / rates.ring(sharding.shards, parallel.tp)
    fsdp += sent.experts / rates.ring(sharding.expert_shards, parallel.ep)
    fsdp += sent.replicas / rates.ring(sharding.replicas, sharding.shards * parallel.tp)
    if parallel.zero_stage > 1:
        cover = busy * micro_batches
    elif parallel.pp == 1:  # ZeRO 1 gathers in the first forward, and reduces in the last backward
        cover = busy
    else:  # in a pipeline it reduces after that
        cover = 0
    overlapped = min(OVERLAP_SHARE * fsdp, cover)

    optimizer = 0.0
    for stage in stages:
        for unit, count in stage.runs:
            dense, experts = unit_weights(unit, sharding)
            optimizer += count * update_seconds(job.planned, unit, sharding, dense.shard + experts.shard, rates)

    seconds = busy * micro_batches + unpaired + idle + fsdp - overlapped + optimizer
    return StepTime(seconds, idle / seconds)


def _busiest_rank(job: Job, rates: Rates, wgrads: _ExpertWgrads) -> tuple[float, float, RankStages]:
    """For the busiest pipeline rank: its seconds on one micro-batch in pairs, what those hide, and its stages."""
    planned, work, parallel = job.planned, job.work, job.layout.parallel
    seconds = {unit: _unit_seconds(planned, unit, work, rates, wgrads) for unit in planned.counts}
    alone = {unit: sum(found.alone) for unit, found in seconds.items()}
    overlaps, ranks = parallel.overlaps, []
    for stages in dict.fromkeys(job.stages):
        busy, hidden = sum([alone[unit] * count for stage in stages for unit, count in stage.runs]), 0.0
        if overlaps:  # a pair may have a pass of each stage, and then overlaps only while both have MoE blocks left
            by_stage = [sum([seconds[unit].hidden * count for unit, count in stage.runs]) for stage in stages]
            hidden = len(stages) * min(by_stage)
        ranks.append((busy - hidden, hidden, stages))
    return max(ranks)


def _idle_seconds(job: Job, rates: Rates, wgrads: _ExpertWgrads) -> float:
    """The bubble of a pipeline with equal ranks, and the hops of one micro-batch to the last stage and back."""
    parallel = job.layout.parallel
    whole_model = _model_seconds(job.planned, job.work, rates, wgrads).alone
    per_rank = [seconds / parallel.pp for seconds in whole_model]
    mean_bytes = sum(job.output_bytes[:-1]) / max(1, parallel.stages - 1)
    hop = mean_bytes / (rates.link if job.ranks <= rates.per_node else rates.network)
    return bubble_time(parallel.schedule, parallel.pp, job.micro_batches, *per_rank) + 2 * hop * (parallel.stages - 1)


def run_seconds(job: Job, rates: Rates) -> float:
    """The time of all the run's steps, through the batch ramp."""
    train = job.planned.config.train
    steps_per_size = train.batch_ramp.every if train.batch_ramp else 1
    passed = train.batch_sizes[:-1][: (train.steps - 1) // steps_per_size]  # the sizes that the run reaches and leaves

    def seconds(batch_size: int) -> float:
        return step_time(replace(job, batch_size=batch_size), rates).seconds

    at_last_size = (train.steps - len(passed) * steps_per_size) * seconds(train.batch_sizes[len(passed)])
    # A long ramp is taken in groups of neighbouring sizes, each at the time of its middle one.
    width = max(1, -(-len(passed) // RAMP_GROUPS))
    groups = (passed[start : start + width] for start in range(0, len(passed), width))
    return at_last_size + sum(len(group) * steps_per_size * seconds(group[len(group) // 2]) for group in groups)
