"""The most memory that a rank holds in a step, found by playing its pipeline schedule through.

Master weights, optimizer state and most working weights stay for the whole step. On top of them, each forward adds
its saved activations and each backward frees them, and a stage's gradients appear in its first backward. The peak
lies inside a backward or just before a delayed wgrad, so those are the moments that are looked at. With
`parallel.overlap`, a forward adds its activations block by block while the backward of its pair frees others.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from megatrain.config.schedules import (
    DGRAD,
    FORWARD,
    MAX_PENDING_SENDS,
    WGRAD,
    Pair,
    computations,
    most_receive_buffers,
    round_size,
)
from megatrain.plan.activations import head_footprint, unit_footprint
from megatrain.plan.gathers import unit_gathers
from megatrain.plan.job import Job
from megatrain.plan.optimizer import state_bytes
from megatrain.plan.units import PlannedModel, PlannedUnit
from megatrain.plan.weights import WeightSharding, unit_weights
from megatrain.spec.costs import FP32_BYTES, NO_FOOTPRINT, Footprint


class Memory(NamedTuple):
    """Bytes by kind, at the peak."""

    weights: float
    """This rank's shards of the FP32 master weights."""
    optimizer: float
    working_weights: float
    """Gathered weights, and what the rank derives from them or from its shards."""
    gradients: float
    activations: float
    temporary: float
    """The running unit's scratch tensors, and the buffers of collectives."""


Moment = tuple[float, float, float]
"""The last three kinds of `Memory`, which change within a step: gradients, activations and temporaries."""


def fullest_rank(job: Job) -> tuple[int, Memory]:
    """The pipeline rank that needs most memory, and its peak."""
    peaks = [rank_memory(job, rank) for rank in range(job.layout.parallel.pp)]
    return max(enumerate(peaks), key=lambda found: sum(found[1]))


def fits(job: Job, limit: float) -> bool:
    """Whether every rank's peak is within `limit` bytes. It stops at the first sign that one is not."""
    planned, sharding, zero, pp = job.planned, job.sharding, _zero_stage(job), job.layout.parallel.pp
    counts = planned.counts.items()
    weights = (count * _weight_memory(planned, unit, sharding, zero, _runs_once(job)).lasting for unit, count in counts)
    if sum(weights) > limit * pp:
        return False
    ends_first = dict.fromkeys((0, pp - 1, *range(pp)))  # the fullest rank is usually one of those two
    return all(sum(rank_memory(job, rank)) <= limit for rank in ends_first)


def rank_memory(job: Job, rank: int) -> Memory:
    """The peak of one pipeline rank."""
    zero = _zero_stage(job)
    stages = _stage_memories(job, rank, zero)
    weights = optimizer = working_weights = 0.0
    for stage in stages:
        for segment in stage.segments:
            weights += segment.repeats * segment.weights.masters
            optimizer += segment.repeats * segment.weights.optimizer
            working_weights += segment.repeats * segment.weights.working
    gradients, activations, temporary = max(_possible_peaks(job, rank, stages, zero), key=sum)
    in_backward = gradients, activations + _held_wgrad_operands(job, rank), temporary
    last_reduction = max(segment.weights.last_reduction for stage in stages for segment in stage.segments)
    at_the_end = sum(stage.gradients for stage in stages), 0, last_reduction
    return Memory(weights, optimizer, working_weights, *max(in_backward, at_the_end, key=sum))


def _held_wgrad_operands(job: Job, rank: int) -> float:
    """What the experts' wgrad queues hold at most. A stage's blocks take turns, so they are never all full."""
    merged, total = job.merged_wgrads, 0.0
    for stage in job.stages[rank] if merged > 1 else ():
        for unit, blocks in stage.runs:
            if unit.trains and unit.expert_layers:
                rounds, rest = divmod(blocks, merged)
                micro_batches = rounds * sum(range(merged)) + sum(range(merged - rest, merged))
                total += micro_batches * sum(layer.footprint(job.work).delayed for layer in unit.expert_layers)
    return total


def _runs_once(job: Job) -> bool:
    """Whether a step is one forward and one backward, which as the step's last reduces and frees as it goes."""
    return job.layout.parallel.pp == 1 and job.micro_batches == 1


def _zero_stage(job: Job) -> int:
    """With a single backward, ZeRO 1 behaves as ZeRO 2."""
    stage = job.layout.parallel.zero_stage
    return 2 if stage == 1 and _runs_once(job) else stage


class _WeightMemory(NamedTuple):
    """The bytes that a unit's weights cost one rank."""

    masters: int = 0
    optimizer: int = 0
    working: int = 0
    """The working weights that stay for the whole step."""
    gradients: int = 0
    """From the unit's first backward on."""
    reduction: int = 0
    """Under ZeRO 2 and 3, the unsharded gradients that FSDP reduces as one group after each backward."""
    expert_reduction: int = 0
    """Those of the routed experts, if they are a second group."""
    gathered: int = 0
    """The working weights that exist only while the unit runs: under ZeRO 3, all of them."""
    prefetched: int = 0
    """Under ZeRO 3, the part of those that arrives while the unit before it runs."""
    last_reduction: int = 0
    """Under ZeRO 1, what the step's one reduction adds: a copy of a group's gradients, less the weights it frees."""

    @property
    def lasting(self) -> int:
        """What is held at the end of a step."""
        return self.masters + self.optimizer + self.working + self.gradients


@lru_cache(1 << 14)
def _weight_memory(
    planned: PlannedModel, unit: PlannedUnit, sharding: WeightSharding, zero: int, once: bool, is_cast: bool = True
) -> _WeightMemory:
    """`once` is `_runs_once`. `is_cast` is False for the embedding, which is read from its master with no copy."""
    dense, experts = unit_weights(unit, sharding)
    shard = dense.shard + experts.shard
    owned = shard + unit.lookup_table_size // sharding.ranks  # a table is never gathered, and has no whole gradient
    gathers = unit_gathers(planned, unit, sharding, is_cast)
    gathered = sum(part.gathered for part in gathers)
    prepared = sum(part.prepared for part in gathers)
    while_running = gathered + sum(part.derived for part in gathers)
    if zero == 3 and unit is not planned.vocabulary:  # the embedding and head stay gathered through a stage
        frozen = _WeightMemory(FP32_BYTES * owned, working=prepared, gathered=while_running, prefetched=gathered)
    else:
        # A GPU transposes gathered codes in their first backward, unless it is compiled, and frees them after the last.
        are_brief = once and planned.gpu and not planned.config.train.compile
        transposed = sum(part.derived for part in gathers if part.prepared) if are_brief else 0
        frozen = _WeightMemory(FP32_BYTES * owned, working=prepared + while_running - transposed, gathered=transposed)
    if not unit.trains:
        return frozen

    trained = frozen._replace(optimizer=state_bytes(planned, unit, sharding, owned))
    experts_apart = FP32_BYTES * experts.gathered if sharding.tp * sharding.ep > 1 else 0
    reduction = FP32_BYTES * (dense.gathered + experts.gathered) - experts_apart
    if zero > 1:
        return trained._replace(gradients=FP32_BYTES * shard, reduction=reduction, expert_reduction=experts_apart)
    last_reduction = max(reduction, experts_apart) - gathered if reduction or experts_apart else 0
    return trained._replace(gradients=FP32_BYTES * (dense.local + experts.local), last_reduction=last_reduction)


class _BackwardSegment(NamedTuple):
    """A part of a stage: a run of like units, or one use of the embedding or the head."""

    repeats: int
    footprint: Footprint
    weights: _WeightMemory = _WeightMemory()
    vocabulary_gradient: float = 0
    """The unsharded gradient of the embedding or the head, which is reduced only at the end of the stage."""
    exchanges: bool = False
    """Whether its units send tokens to experts. The passes of a pair take turns at those."""


class _StageMemory:
    """The bytes of one stage, for one micro-batch."""

    def __init__(self, segments: list[_BackwardSegment]) -> None:
        self.segments = segments
        """In the order of backward."""
        self.saved = sum([segment.repeats * segment.footprint.saved for segment in segments])
        self.delayed = sum([segment.repeats * segment.footprint.delayed for segment in segments])
        self.gradients = sum([segment.repeats * segment.weights.gradients for segment in segments])

    @cached_property
    def saved_by_exchange(self) -> list[float]:
        """Item n is what a forward has saved once it is through n blocks with exchanges."""
        totals, saved = [0.0], 0.0
        for segment in reversed(self.segments):
            if segment.exchanges:
                totals += [saved + (done + 1) * segment.footprint.saved for done in range(segment.repeats)]
            saved += segment.repeats * segment.footprint.saved
        return totals

    def paired_forward(self, exchanges: int) -> tuple[float, float]:
        """What a forward has saved, and its most scratch, while the backward is in its n-th block with exchanges.

        The two keep step. If the forward has fewer such blocks, it runs to its end in one turn, the head included.
        """
        if exchanges < len(self.saved_by_exchange):
            return self.saved_by_exchange[exchanges], 0
        if exchanges == len(self.saved_by_exchange):
            return self.saved, max(segment.footprint.peak - segment.footprint.saved for segment in self.segments)
        return self.saved, 0

    def backward(self, is_first: bool, delays_wgrad: bool, zero: int, partner: Self | None) -> Iterator[Moment]:
        """The moments at which one backward can peak. Gradients and activations are changes since its start.

        `partner` is the stage whose forward takes turns with it, if any.
        """
        gradients = activations = vocabulary_gradients = last_reduction = 0.0
        exchanges = 0
        for position, (repeats, footprint, weights, vocabulary_gradient, has_exchange) in enumerate(self.segments):
            vocabulary_gradients += vocabulary_gradient
            new_gradients = weights.gradients if is_first and not delays_wgrad else 0
            delayed = footprint.delayed if delays_wgrad else 0
            new_activations = delayed - footprint.saved
            scratch = max(footprint.peak - footprint.saved, delayed)
            reduction, expert_reduction = weights.reduction, weights.expert_reduction

            # Between the second unit of a run and its last but one, everything changes linearly, if it runs alone.
            for done in (0, 1, repeats - 2, repeats - 1) if repeats > 4 and not partner else range(repeats):
                exchanges += has_exchange
                partners_saved, partners_scratch = partner.paired_forward(exchanges) if partner else (0, 0)
                # FSDP keeps the input of the previous reduction until it starts the next.
                previous = reduction if done else last_reduction
                reducing = expert_reduction + max(reduction, previous) if expert_reduction else reduction + previous
                temporary = max(scratch, partners_scratch) + reducing
                # Once the unit's activations and gathered weights are freed, a reduction holds its group twice.
                twice = 2 * max(reduction, expert_reduction) - footprint.saved
                prefetched = weights.prefetched if done < repeats - 1 else self._prefetched_after(position)
                temporary = max(temporary + weights.gathered, twice) + prefetched
                yield (
                    gradients + new_gradients * (done + 1),
                    activations + new_activations * done + partners_saved,
                    vocabulary_gradients + temporary,
                )
            gradients += new_gradients * repeats
            activations += new_activations * repeats
            last_reduction = reduction or last_reduction
        yield gradients, activations, 2 * vocabulary_gradients if zero > 1 else vocabulary_gradients

    def _prefetched_after(self, position: int) -> int:
        """The gathered weights of the next block after this segment, under ZeRO 3; or 0."""
        for segment in self.segments[position + 1 :]:
            if segment.weights.prefetched:
                return segment.weights.prefetched
        return 0


def _stage_memories(job: Job, rank: int, zero: int) -> list[_StageMemory]:
    """Those of a pipeline rank's stages, in the model's order."""
    planned, sharding, work = job.planned, job.sharding, job.work
    pipelined = job.layout.parallel.pp > 1
    embedding = "head" if planned.model.tie_word_embeddings else "embedding"
    on_rank: set[str] = set()
    in_stage: set[str] = set()

    def use_of(matrix: str, footprint: Footprint) -> _BackwardSegment:
        """A rank holds the embedding or the head once, and each stage reduces its gradient once."""
        whole = _weight_memory(planned, planned.vocabulary, sharding, zero, _runs_once(job), matrix == "head")
        weights = _WeightMemory()
        if matrix not in on_rank:
            weights = _WeightMemory(whole.masters, whole.optimizer, whole.working, whole.gradients)
            weights = weights._replace(last_reduction=whole.last_reduction)
        gradient = 0 if matrix in in_stage else whole.reduction
        on_rank.add(matrix)
        in_stage.add(matrix)
        return _BackwardSegment(1, footprint, weights, gradient)

    stages = []
    for number in reversed(job.stage_numbers(rank)):  # the later one runs its backward first
        stage = job.stages[rank][number // job.layout.parallel.pp]
        output = job.output_bytes[number] if pipelined else 0  # which a stage keeps for its backward
        in_stage.clear()
        segments = [_BackwardSegment(1, Footprint(output, 0, 0))]
        if stage.predicts:
            segments.append(use_of("head", head_footprint(planned, stage.predicts, work)))
        for unit, repeats in reversed(stage.runs):
            # Without a pipeline, no gradient comes back as far as a frozen unit.
            footprint = unit_footprint(unit, work) if unit.trains or pipelined else NO_FOOTPRINT
            weights = _weight_memory(planned, unit, sharding, zero, _runs_once(job))
            segments.append(_BackwardSegment(repeats, footprint, weights, exchanges=bool(unit.expert_layers)))
            if unit.embeds:
                segments.append(use_of(embedding, NO_FOOTPRINT))
        stages.append(_StageMemory(segments))
    return stages[::-1]


def _micro_batches_to_play(job: Job) -> int:
    """Once the pipeline is full, further micro-batches only repeat the pattern."""
    parallel, micro_batches = job.layout.parallel, job.micro_batches
    if parallel.stages == parallel.pp:
        return min(micro_batches, (2 * parallel.pp if parallel.overlaps else parallel.pp) + 1)
    return min(micro_batches, 4 * round_size(parallel.pp, micro_batches))


def _bytes_in_transit(job: Job, rank: int) -> int:
    """The buffers of a pipeline rank's sends and receives."""
    parallel = job.layout.parallel
    if parallel.pp == 1:
        return 0
    receives = most_receive_buffers(parallel.schedule, parallel.pp, job.micro_batches, parallel.overlaps)
    largest = max(job.output_bytes[max(0, stage + side)] for stage in job.stage_numbers(rank) for side in (-1, 0))
    return (MAX_PENDING_SENDS + receives) * largest


def _possible_peaks(job: Job, rank: int, stages: list[_StageMemory], zero: int) -> Iterator[Moment]:
    """Plays the rank's schedule, and yields each moment that may be its peak."""
    parallel = job.layout.parallel
    gradients = 0.0
    activations: float = _bytes_in_transit(job, rank)
    has_gradients = [False, False]  # for each of the rank's stages
    # Backwards that are alike differ only in what is held when they start, so only the fullest of each is looked into.
    fullest_start: dict[tuple[int, bool, bool, _StageMemory | None], tuple[float, float]] = {}

    for entry in computations(parallel.schedule, parallel.pp, rank, _micro_batches_to_play(job), parallel.overlaps):
        partner = stages[entry.forward.chunk] if isinstance(entry, Pair) else None
        kind, chunk = entry.backward if isinstance(entry, Pair) else entry
        stage = stages[chunk]
        if kind is FORWARD:
            activations += stage.saved
            continue
        if kind is not WGRAD:  # a whole backward, or its dgrad half
            alike = chunk, not has_gradients[chunk], kind is DGRAD, partner
            held_gradients, held_activations = fullest_start.get(alike, (0, 0))
            if gradients + activations >= held_gradients + held_activations:
                fullest_start[alike] = gradients, activations
            activations += stage.delayed - stage.saved if kind is DGRAD else -stage.saved
            activations += partner.saved if partner else 0
        if kind is not DGRAD and not has_gradients[chunk]:
            gradients += stage.gradients
            has_gradients[chunk] = True
        if kind is WGRAD:
            yield gradients, activations, 0
            activations -= stage.delayed

    for (chunk, is_first, delays_wgrad, partner), (gradients, activations) in fullest_start.items():
        moments = stages[chunk].backward(is_first, delays_wgrad, zero, partner)
        for more_gradients, more_activations, temporary in moments:
            yield gradients + more_gradients, activations + more_activations, temporary
