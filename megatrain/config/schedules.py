"""The pipeline schedules: the order in which each rank runs its forward and backward passes.

The trainer and the planner both read them from here, so this file imports no torch. `parallel/actions.py` adds the
sends and receives.

Under `1f1b` a rank holds one stage. Under the other schedules it holds two, which Megatron calls model chunks, or
virtual stages: chunk 0 is the earlier in the model, and chunk 1 the later. Every chunk takes the micro-batches in
order, so a schedule only says what kind of computation comes next, and on which chunk.

A schedule is written in the notation of the papers, with the chunk as a digit:

    F   forward
    B   backward, whole
    I   the first half of a split backward: the gradients of the inputs (dgrad), for which the stage before is waiting
    W   its second half: the gradients of the weights (wgrad), for which nothing waits, so that it can fill a bubble

With `parallel.overlap`, the forward and the backward of a `Pair` take turns (`parallel/overlap.py`). DualPipeV has
pairs by design. `1f1b` and `interleaved` get them by running further ahead, so that a backward no longer needs the
forward next to it. The forwards keep their order, and so do the backwards.
"""

from collections import Counter, deque
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", covariant=True)

MAX_PENDING_SENDS = 4
"""A rank waits for older sends, to free their tensors. The schedule has had their receivers ready long since."""


class ComputeKind(StrEnum):
    """What a stage can do with a micro-batch."""

    FORWARD = "F"
    BACKWARD = "B"
    DGRAD = "I"
    WGRAD = "W"


FORWARD, BACKWARD, DGRAD, WGRAD = ComputeKind.FORWARD, ComputeKind.BACKWARD, ComputeKind.DGRAD, ComputeKind.WGRAD


class Computation(NamedTuple):
    """One kind of computation on one of a rank's model chunks, for the next micro-batch that is due for it."""

    kind: ComputeKind
    chunk: int


class Pair(NamedTuple, Generic[T]):
    """A forward and a backward that do not depend on each other, and that the schedule allows to overlap."""

    forward: T
    backward: T


F0, F1 = Computation(FORWARD, 0), Computation(FORWARD, 1)
B0, B1 = Computation(BACKWARD, 0), Computation(BACKWARD, 1)
I0, I1 = Computation(DGRAD, 0), Computation(DGRAD, 1)
W0, W1 = Computation(WGRAD, 0), Computation(WGRAD, 1)

RankSchedule = list[Computation | Pair[Computation]]


def rank_schedule(schedule: str, pp: int, rank: int, micro_batches: int, overlap: bool = False) -> RankSchedule:
    """Returns what one of `pp` ranks computes in a step, in order. `schedule` is a value of `parallel.schedule`,
    and `overlap` is `ParallelConfig.overlaps`.

    The order is right only for a number of micro-batches that `config/layout.py` accepts for the schedule. Others are
    not refused here, as the planner sizes up a layout before it checks it.
    """
    if pp == 1 or schedule == "1f1b":  # on one rank, that is plain gradient accumulation
        return _one_forward_one_backward(pp, rank, micro_batches, overlap)
    if schedule == "interleaved":
        return _interleaved(pp, rank, micro_batches, overlap)
    return _V_SCHEDULES[schedule](pp, rank, micro_batches)


@lru_cache(4096)  # the planner asks for the same few in every layout that it tries
def computations(
    schedule: str, pp: int, rank: int, micro_batches: int, overlap: bool = False
) -> tuple[Computation | Pair[Computation], ...]:
    """Returns `rank_schedule` as it runs: without overlap, each pair is taken apart, its forward first."""
    order = rank_schedule(schedule, pp, rank, micro_batches, overlap)
    return tuple(order if overlap else unpaired(order))


def round_size(pp: int, micro_batches: int) -> int:
    """The micro-batches that `interleaved` sends through one chunk before it turns to the other."""
    return micro_batches // max(1, micro_batches // pp)


def most_receive_buffers(schedule: str, pp: int, micro_batches: int, overlap: bool) -> int:
    """A close bound on the messages that a rank has started to receive at one time, and has not yet used."""
    if schedule == "interleaved":  # a whole round comes back to rank 0 before that turns to chunk 1
        return max(4, round_size(pp, micro_batches) + 1)
    if schedule == "1f1b":
        return 3 if overlap else 2
    return 4 if schedule == "dualpipev" else 3


def unpaired(order: Iterable[T | Pair[T]]) -> list[T]:
    """Returns an order with each pair replaced by its forward and then its backward."""
    parts: list[T] = []
    for entry in order:
        if isinstance(entry, Pair):
            parts += entry
        else:
            parts.append(entry)
    return parts


def _one_forward_one_backward(pp: int, rank: int, micro_batches: int, overlap: bool) -> RankSchedule:
    """1F1B: a rank runs ahead by one forward for each later rank, and so holds at most `pp - rank` micro-batches.

    In pairs, a micro-batch spends a whole pair's time on each rank, both on its way there and on its way back. A rank
    must then run twice as far ahead, and holds about twice as many.
    """
    later_ranks = pp - 1 - rank
    ahead = 2 * later_ranks + 1 if overlap else later_ranks
    return _alternate([F0] * micro_batches, [B0] * micro_batches, ahead, overlap)


def _alternate(forwards: list[Computation], backwards: list[Computation], ahead: int, paired: bool) -> RankSchedule:
    """A warmup of `ahead` forwards, then forwards and backwards in turn, then a cooldown of the backwards left."""
    warmup, later_forwards = forwards[:ahead], forwards[ahead:]
    steady: RankSchedule = [Pair(*both) for both in zip(later_forwards, backwards, strict=False)]
    cooldown = backwards[len(steady) :]
    return [*warmup, *(steady if paired else unpaired(steady)), *cooldown]


def _interleaved(pp: int, rank: int, micro_batches: int, overlap: bool) -> RankSchedule:
    """Megatron's interleaved 1F1B (arXiv 2104.04473). Rank r holds stages r and pp + r, which halves the bubble.

    The micro-batches go in rounds of at least `pp`. A round goes forward through chunk 0 and then through chunk 1, and
    backward through them in the opposite order. For pairs, each rank runs ahead by one more forward.
    """
    size = round_size(pp, micro_batches)
    rounds = max(1, micro_batches // pp)
    forwards = ([F0] * size + [F1] * size) * rounds
    backwards = ([B1] * size + [B0] * size) * rounds
    ahead = size + 2 * (pp - 1 - rank) + (1 if overlap else 0)
    return _alternate(forwards, backwards, ahead, overlap)


def _zero_bubble(pp: int, rank: int, micro_batches: int) -> RankSchedule:
    """ZB-V (arXiv 2401.10241, section 6), which has no bubble if F, I and W take equally long.

    The stages lie in a V: rank r holds stages r and 2 pp - 1 - r. Every backward is split, and the cooldown puts its
    wgrads off, so that the gradients of the inputs reach the other ranks sooner.
    """
    later_ranks = pp - 1 - rank
    filled = max(micro_batches, 2 * pp - 1)  # the warmup alone takes this many on rank 0

    warmup = [F0] * (2 * later_ranks + 1)  # until the first micro-batch has come back up the V
    warmup += [F1, F0] * rank  # until its gradient arrives
    warmup += [F1, I1, W1] * (later_ranks + 1)  # until that gradient has reached chunk 0
    steady = [F0, I0, W0, F1, I1, W1] * (filled - (2 * pp - 1 - rank))
    steady += [I0, W0, F1, I1, W1] * later_ranks  # chunk 0 has no forwards left
    cooldown = [I0, I1] * rank + [I0, W0] * (later_ranks + 1)
    delayed_wgrads = [W1] * rank + [W0] * rank

    order = [*warmup, *steady, *cooldown, *delayed_wgrads]
    return [*order] if filled == micro_batches else _first_micro_batches(order, micro_batches)


def _first_micro_batches(order: Iterable[Computation | Pair[Computation]], micro_batches: int) -> RankSchedule:
    """Cuts a schedule that was laid out for more micro-batches down to the computations of the first ones.

    No micro-batch needs another's results, so what is left can still run in this order. Half a pair runs alone.
    """
    forwards, backwards = Counter[int](), Counter[int]()  # so far, by chunk
    wgrads_due = deque[bool](), deque[bool]()  # for each chunk, oldest first: whether the wgrad stays

    def stays(computation: Computation) -> bool:
        kind, chunk = computation
        if kind is WGRAD:
            return wgrads_due[chunk].popleft()
        seen = forwards if kind is FORWARD else backwards
        seen[chunk] += 1
        if kind is DGRAD:
            wgrads_due[chunk].append(seen[chunk] <= micro_batches)
        return seen[chunk] <= micro_batches

    kept: RankSchedule = []
    for entry in order:
        parts = [part for part in unpaired([entry]) if stays(part)]
        kept += [Pair(*parts)] if len(parts) == 2 else parts
    return kept


def _dualpipev(pp: int, rank: int, micro_batches: int) -> RankSchedule:
    """DualPipeV, the V-shaped form of DeepSeek-V3's DualPipe (arXiv 2412.19437).

    The stages lie as in ZB-V. In the steady state, each forward on one chunk is paired with a backward on the other.
    Backward is split only while the pipeline fills and drains.
    """
    if micro_batches < 2 * pp:  # too few to fill it
        return _first_micro_batches(_dualpipev(pp, rank, 2 * pp), micro_batches)
    later_ranks = pp - 1 - rank

    warmup = [F0] * (2 * later_ranks)  # until the first micro-batch has come back up the V
    warmup += [F0, F1] * (rank + 1)  # until its gradient arrives
    warmup += [I1, W1, F1] * later_ranks  # until that gradient has reached chunk 0

    steady: RankSchedule = [Pair(F0, B1), Pair(F1, B0)] * (micro_batches - 2 * pp + rank + 1)
    if later_ranks == 0:  # the bottom of the V does not hold up its first forward until a gradient arrives
        steady[:1] = [F0, B1]
    steady += [B1, Pair(F1, B0)] * later_ranks  # chunk 0 has no forwards left

    # With no forwards left, the chunks take turns at backward. The second half of those turns put their wgrads off.
    chunks = [1, 0] * (rank + 1)
    whole, split = chunks[: rank + 1], chunks[rank + 1 :]
    cooldown = [Computation(BACKWARD, chunk) for chunk in whole]
    cooldown += [Computation(DGRAD, chunk) for chunk in split]
    # Chunk 0 finishes alone, and the oldest wgrad that is due fills the wait for each of its gradients.
    wgrads = [Computation(WGRAD, chunk) for chunk in split] + [W0] * later_ranks
    for wgrad in wgrads[:later_ranks]:
        cooldown += [wgrad, I0]
    return [*warmup, *steady, *cooldown, *wgrads[later_ranks:]]


_V_SCHEDULES = {"zero_bubble": _zero_bubble, "dualpipev": _dualpipev}
