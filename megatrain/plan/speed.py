"""An estimate of a step's time. None of its constants was fitted to a run of this trainer.

A unit's time is that of its GEMMs, its attention, its pointwise operations and the traffic that it waits for. A step is
the busiest rank's units for every micro-batch, then the pipeline bubble, FSDP's exposed traffic and the optimizer.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from megatrain.plan.activations import unit_footprint
from megatrain.plan.bubble import bubble_time
from megatrain.plan.job import Job, RankStages
from megatrain.plan.optimizer import update_seconds
from megatrain.plan.rates import Rates
from megatrain.plan.traffic import Traffic, data_traffic, unit_traffic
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


@lru_cache(1 << 14)
def _unit_seconds(planned: PlannedModel, unit: PlannedUnit, work: Workload, rates: Rates) -> PassSeconds:
    """One micro-batch through one unit. Each tensor-parallel rank does the FLOPs of its share of the tokens."""
    tokens = work.tokens / work.tp
    dense, experts = unit_weights(unit, WeightSharding(work.tp, work.ep, shards=work.ep, replicas=1))
    weights = dense.local + experts.local  # which FSDP's shards do not change

    # With few tokens, a GEMM waits for its weights, and a wgrad for reading and writing its FP32 sum.
    arithmetic = tokens * unit.gemm_flops / rates.gemm
    gemms = max(arithmetic, weights * work.saved_bytes / rates.memory)
    wgrad = max(arithmetic, 2 * FP32_BYTES * weights / rates.memory)
    attention = tokens * unit.mixing_flops / rates.attention
    footprint = unit_footprint(unit, workload(planned, work.tokens, work.tp, work.ep, "none"))
    pointwise = 2 * (footprint.saved + footprint.delayed) / rates.memory  # each tensor is written once and read once

    launch = LAUNCH_SECONDS if unit.block else 0
    forward = max(gemms + attention + pointwise, launch)
    backward = max(gemms + 2.5 * attention + 2 * pointwise, 1.5 * launch)
    if work.recompute == "blocks" and unit.block:
        backward += forward
    elif work.recompute == "projections" and unit.recomputed_flops:
        backward += max(unit.recomputed_flops * tokens / rates.gemm + pointwise / 4, launch / 2)

    sent = unit_traffic(unit, work, planned.trains_everything)
    overlapped = sent.overlapped_flops / rates.gemm
    head = 3 * tokens * unit.head_flops / rates.head  # it forms its two gradients in forward
    forward = forward + _waiting_seconds(sent.forward, sent.network_share, 0, work, rates) + head
    if not unit.trains:
        return PassSeconds(forward, 0, 0)
    backward += _waiting_seconds(sent.backward, sent.network_share, overlapped, work, rates)
    return PassSeconds(forward, backward, wgrad)


def _waiting_seconds(sent: Traffic, network_share: float, overlapped: float, work: Workload, rates: Rates) -> float:
    """How long a unit waits for its traffic, if it computes for `overlapped` seconds during the combine."""
    # One hop uses the links within a node and the network at once, and takes as long as the slower. Two take turns.
    in_node, over_network = (1 - network_share) / rates.link, network_share / rates.network
    seconds_per_byte = in_node + over_network if work.two_hops else max(in_node, over_network)
    combine = max(0, sent.combine * seconds_per_byte - overlapped)
    return sent.dispatch * seconds_per_byte + combine + sent.tensor / rates.ring(work.tp, 1)


@lru_cache(1 << 14)
def pass_seconds(planned: PlannedModel, work: Workload, rates: Rates) -> PassSeconds:
    """One micro-batch through every unit of the model."""
    parts = [
        [seconds * count for seconds in _unit_seconds(planned, unit, work, rates)]
        for unit, count in planned.counts.items()
    ]
    return PassSeconds(*map(sum, zip(*parts, strict=True)))


def step_time(job: Job, rates: Rates) -> StepTime:
    """The time of one step of `job.batch_size` sequences."""
    parallel, sharding, micro_batches = job.layout.parallel, job.sharding, job.micro_batches
    busy, stages = _busiest_rank(job, rates)
    idle = _idle_seconds(job, rates) if parallel.pp > 1 else 0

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

    seconds = busy * micro_batches + idle + fsdp - overlapped + optimizer
    return StepTime(seconds, idle / seconds)


def _busiest_rank(job: Job, rates: Rates) -> tuple[float, RankStages]:
    """The seconds that the busiest pipeline rank spends on one micro-batch, and its stages."""
    planned, work = job.planned, job.work
    seconds = {unit: sum(_unit_seconds(planned, unit, work, rates)) for unit in planned.counts}
    distinct_ranks = dict.fromkeys(job.stages)
    return max(
        (sum([seconds[unit] * count for stage in stages for unit, count in stage.runs]), stages)
        for stages in distinct_ranks
    )


def _idle_seconds(job: Job, rates: Rates) -> float:
    """The bubble of a pipeline with equal ranks, and the hops of one micro-batch to the last stage and back."""
    parallel = job.layout.parallel
    per_rank = [seconds / parallel.pp for seconds in pass_seconds(job.planned, job.work, rates)]
    hop = job.hidden_bytes / (rates.link if job.ranks <= rates.per_node else rates.network)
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
