"""The most memory that a rank holds in a step, found by playing its schedule through."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from megatrain.config.schedules import DGRAD, FORWARD, WGRAD, computations
from megatrain.plan.activations import Footprint, head_footprint, unit_footprint
from megatrain.plan.job import Job, Shape, Sharing, held
from megatrain.plan.traffic import hidden_bytes

HIDDEN_STATES_IN_TRANSIT = 6


class Memory(NamedTuple):
    """Bytes by kind, at the peak."""

    weights: float
    """This rank's shards of the FP32 masters."""
    optimizer: float
    working_weights: float
    """Gathered FP32 weights, and the copies in the recipe's format."""
    gradients: float
    activations: float
    temporary: float
    """The running unit's scratch tensors, and the buffers of collectives."""


class _State(NamedTuple):
    """What a unit's weights cost."""

    weights: float = 0
    optimizer: float = 0
    working: float = 0  # for the whole step
    gradients: float = 0  # from its first backward on
    # The rest are for ZeRO 2 and 3. FSDP reduces a block as one group, or its experts as a second.
    group: float = 0
    expert_group: float = 0
    gathered: float = 0  # working weights that exist only while it runs


@lru_cache(1 << 14)
def _state(shape: Shape, sharing: Sharing, index: int | None, zero: int, low_precision: bool = True) -> _State:
    trains = shape.table_trains if index is None else shape.trains(index)
    moments = 4 if shape.config.optimizer.moments == "bf16" else 8
    dense, experts = held(shape, sharing, index)
    shard, gathered = dense.shard + experts.shard, 4 * (dense.gathered + experts.gathered)
    # FP8 has a transposed copy for backward, so it takes two bytes as BF16 does.
    working = gathered + 2 * (dense.low_precision + experts.low_precision) * (shape.value_bytes == 2 and low_precision)
    gradients = 4 * (shard if zero > 1 else dense.whole + experts.whole)
    apart = 4 * experts.gathered * (sharing.tp * sharing.ep > 1)
    passing = working * (zero == 3 and index is not None)  # the embedding and head stay gathered through a stage
    group, expert_group = (size * (zero > 1 and trains) for size in (gathered - apart, apart))
    if index is not None:  # an Engram table has no whole gradient, and is never gathered
        shard += sum(weight.size for weight in shape.units[index].weights if weight.cut == "table") // sharing.ranks
    return _State(
        4 * shard, moments * shard * trains, working - passing, gradients * trains, group, expert_group, passing
    )


class _Link(NamedTuple):
    """A run of like units, or one use of the embedding or the head."""

    repeats: int
    footprint: Footprint
    state: _State = _State()
    lingers: float = 0  # a table's whole gradient, which is reduced at the end of the stage


@dataclass
class _StageCosts:
    links: list[_Link]  # in the order of backward

    def __post_init__(self) -> None:
        self.saved = sum(link.repeats * link.footprint.saved for link in self.links)
        self.delayed = sum(link.repeats * link.footprint.delayed for link in self.links)
        self.gradients = sum(link.repeats * link.state.gradients for link in self.links)

    def backward(self, first: bool, delays: bool, zero: int) -> Iterator[tuple[float, float, float]]:
        """Wherever it can peak: the change in gradients and activations since its start, and the temporaries."""
        gradients = activations = tables = last = 0.0
        for place, (repeats, (saved, peak, delayed), state, lingers) in enumerate(self.links, 1):
            grows, changes = state.gradients * (first and not delays), delayed * delays - saved
            group, experts, tables = state.group, state.expert_group, tables + lingers
            following = next((link.state.group for link in self.links[place:] if link.state.group), 0)
            for done in (0, 1, repeats - 2, repeats - 1) if repeats > 4 else range(repeats):  # it is linear in between
                kept = group if done else last  # the input of the last reduction
                reducing = experts + max(group, kept) if experts else group + kept
                running = max(peak - saved, delayed * delays) + reducing
                if zero == 3:  # its weights and the next block's, which a reduction's second copy replaces
                    running += state.gathered + (group if done < repeats - 1 else following)
                else:
                    running = max(running, 2 * max(group, experts) - saved)
                yield gradients + grows * (done + 1), activations + changes * done, tables + running
            gradients, activations, last = gradients + grows * repeats, activations + changes * repeats, group or last
        yield gradients, activations, tables * (1 + (zero == 2))


def _stage_costs(job: Job, rank: int, zero: int) -> list[_StageCosts]:
    shape, sharing, tokens, costs = job.shape, job.sharing, job.tokens, list[_StageCosts]()
    tp, pipelined = sharing.tp, job.layout.parallel.pp > 1
    embedding = "head" if shape.model.tie_word_embeddings else "embedding"
    counted: set[str] = set()

    def use(name: str, footprint: Footprint, used: set[str]) -> _Link:
        """A table's costs arise once for a rank, or once for a stage."""
        state = _state(shape, sharing, None, zero, low_precision=name == "head")
        link = _Link(1, footprint, _State(*state[:4] * (name not in counted)), state.group * (name not in used))
        counted.add(name)
        used.add(name)
        return link

    for stage in reversed(job.stages[rank]):  # the later one runs its backward first
        links, used = [_Link(1, Footprint(hidden_bytes(job) * pipelined))], set[str]()
        if stage.predicts:
            links.append(use("head", head_footprint(shape, stage.predicts, tokens, tp), used))
        for index, repeats in reversed(stage.runs):
            footprint = unit_footprint(shape, index, tokens, tp, sharing.ep, job.recompute)
            if not shape.trains(index) and not pipelined:  # no gradient comes back this far
                footprint = Footprint()
            links.append(_Link(repeats, footprint, _state(shape, sharing, index, zero)))
            if shape.units[index].embeds:
                links.append(use(embedding, Footprint(), used))
        costs.insert(0, _StageCosts(links))
    return costs


def _zero_stage(job: Job) -> int:
    """A step's last backward reduces as it goes, so with one micro-batch ZeRO 1 is ZeRO 2."""
    return max(job.layout.parallel.zero_stage, 2 if job.micro_batches == job.layout.parallel.pp == 1 else 1)


def rank_memory(job: Job, rank: int) -> Memory:
    """For one rank of the pipeline."""
    zero = _zero_stage(job)
    costs = _stage_costs(job, rank, zero)
    weights, optimizer, working = (
        sum(link.repeats * link.state[kind] for stage in costs for link in stage.links) for kind in range(3)
    )
    return Memory(weights, optimizer, working, *max(_moments(job, rank, costs, zero), key=sum))


def _moments(job: Job, rank: int, costs: list[_StageCosts], zero: int) -> Iterator[tuple[float, float, float]]:
    """Gradients, activations and temporaries wherever a peak can be."""
    parallel = job.layout.parallel
    # Once the pipeline is full, further micro-batches only repeat the pattern.
    per_round = job.micro_batches // max(1, job.micro_batches // parallel.pp)
    batches = min(job.micro_batches, 4 * per_round if parallel.stages > parallel.pp else parallel.pp + 1)
    gradients, activations = 0.0, HIDDEN_STATES_IN_TRANSIT * hidden_bytes(job) * (parallel.pp > 1)
    started = [False, False]
    highest: dict[tuple[int, bool, bool], tuple[float, float]] = {}
    for action, stage in computations(parallel.schedule, parallel.pp, rank, batches):
        cost = costs[stage]
        if action is FORWARD:
            activations += cost.saved
            continue
        if action is not WGRAD:
            key = stage, not started[stage], action is DGRAD
            if gradients + activations >= sum(highest.get(key, ())):
                highest[key] = gradients, activations
            activations += cost.delayed * (action is DGRAD) - cost.saved
        if action is not DGRAD and not started[stage]:
            gradients, started[stage] = gradients + cost.gradients, True
        if action is WGRAD:
            yield gradients, activations, 0
            activations -= cost.delayed
    for (stage, first, delays), (gradients_before, activations) in highest.items():
        for grown, changed, temporary in costs[stage].backward(first, delays, zero):
            yield gradients_before + grown, activations + changed, temporary


def fullest_rank(job: Job) -> tuple[int, Memory]:
    ranks = [rank_memory(job, rank) for rank in range(job.layout.parallel.pp)]
    return max(enumerate(ranks), key=lambda found: sum(found[1]))


def fits(job: Job, limit: float) -> bool:
    """It stops at the first sign that it does not."""
    shape, sharing, pp = job.shape, job.sharing, job.layout.parallel.pp
    state = sum(count * sum(_state(shape, sharing, i, _zero_stage(job))[:4]) for i, count in shape.counts.items())
    ends_first = dict.fromkeys((0, pp - 1, *range(pp)))
    return state <= limit * pp and all(sum(rank_memory(job, rank)) <= limit for rank in ends_first)
