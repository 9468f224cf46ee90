"""Turns a pipeline schedule into each rank's list of actions: its computations, with the sends and receives between.

NCCL has no tags, and runs the transfers on a stream strictly in turn. Two ranks must therefore meet their transfers in
the same order, or each waits for the other for ever. To get such an order, every rank simulates the whole pipeline,
and enters each transfer in the sender's list and in the receiver's at the same moment. All lists then
follow one global order, in which nothing waits for something later.

This file imports no torch.
"""

from collections import deque
from functools import cache
from itertools import count
from typing import Literal, NamedTuple

from megatrain.config.layout import Layout
from megatrain.config.schedules import (
    BACKWARD,
    DGRAD,
    FORWARD,
    WGRAD,
    Computation,
    ComputeKind,
    Pair,
    rank_schedule,
    unpaired,
)


class StageWork(NamedTuple):
    """One stage's computation on one micro-batch."""

    kind: ComputeKind
    stage: int
    micro_batch: int


class Message(NamedTuple):
    """What a stage needs from its neighbour: the residual stream for a forward, or its gradient for a backward."""

    content: Literal["residual", "gradient"]
    stage: int
    """The stage that it is for."""
    micro_batch: int


class Send(NamedTuple):
    """Starts to send a message to the pipeline rank `destination`."""

    message: Message
    destination: int


class Receive(NamedTuple):
    """Starts to receive a message from the pipeline rank `source`."""

    message: Message
    source: int


Scheduled = StageWork | Pair[StageWork]
Action = Scheduled | Send | Receive


def input_of(work: StageWork, stages: int) -> Message | None:
    """Returns the message that a computation needs, if any, in a pipeline of `stages` stages."""
    kind, stage, micro_batch = work
    if kind is FORWARD and stage > 0:
        return Message("residual", stage, micro_batch)
    if kind in (BACKWARD, DGRAD) and stage < stages - 1:
        return Message("gradient", stage, micro_batch)
    return None


def output_of(work: StageWork, stages: int) -> Message | None:
    """Returns the message that a computation makes, if any, in a pipeline of `stages` stages."""
    kind, stage, micro_batch = work
    if kind is FORWARD and stage < stages - 1:
        return Message("residual", stage + 1, micro_batch)
    if kind in (BACKWARD, DGRAD) and stage > 0:
        return Message("gradient", stage - 1, micro_batch)
    return None


@cache
def rank_actions(layout: Layout, rank: int, micro_batches: int) -> list[Action]:
    """Returns everything that a pipeline rank does in a step, in order."""
    return all_actions(layout, micro_batches)[rank]


def all_actions(layout: Layout, micro_batches: int) -> list[list[Action]]:
    """Simulates the schedule, and returns every rank's actions.

    The ranks take turns, and in its turn a rank runs its next computation if the input for it has been made. The output
    is sent at once, so that it travels while both ranks compute.
    """
    pp, stages = layout.parallel.pp, len(layout.stages)
    to_do = [_numbered(layout, rank, micro_batches) for rank in range(pp)]
    actions: list[list[Action]] = [[] for _ in range(pp)]
    available: set[Message | None] = {None}  # None stands for the input of a computation that needs none
    while any(to_do):
        stuck = True
        for rank, queue in enumerate(to_do):
            if not queue:
                continue
            parts = unpaired([queue[0]])
            if any(input_of(work, stages) not in available for work in parts):
                continue
            stuck = False
            actions[rank].append(queue.popleft())
            for work in parts:
                if message := output_of(work, stages):
                    available.add(message)
                    destination = layout.pipeline_rank(message.stage)
                    if destination != rank:  # at the bottom of a V, one rank holds both stages
                        actions[rank].append(Send(message, destination))
                        actions[destination].append(Receive(message, rank))
        if stuck:
            raise RuntimeError(f"the ranks of the schedule {layout.parallel.schedule} all wait for each other")
    return actions


def _numbered(layout: Layout, rank: int, micro_batches: int) -> deque[Scheduled]:
    """Returns a rank's schedule with the stage and the micro-batch of each computation filled in."""
    stage_of_chunk = [stage for stage in range(len(layout.stages)) if layout.pipeline_rank(stage) == rank]
    # For each chunk: the micro-batches that are next to go forward and backward, and those whose wgrads are due.
    forwards = [count() for _ in stage_of_chunk]
    backwards = [count() for _ in stage_of_chunk]
    wgrads_due = [deque[int]() for _ in stage_of_chunk]

    def number(computation: Computation) -> StageWork:
        kind, chunk = computation
        if kind is FORWARD:
            micro_batch = next(forwards[chunk])
        elif kind is WGRAD:
            micro_batch = wgrads_due[chunk].popleft()
        else:
            micro_batch = next(backwards[chunk])
            if kind is DGRAD:
                wgrads_due[chunk].append(micro_batch)
        return StageWork(kind, stage_of_chunk[chunk], micro_batch)

    parallel, numbered = layout.parallel, deque[Scheduled]()
    for entry in rank_schedule(parallel.schedule, parallel.pp, rank, micro_batches, parallel.overlaps):
        if isinstance(entry, Pair):
            numbered.append(Pair(number(entry.forward), number(entry.backward)))
        else:
            numbered.append(number(entry))
    if any(next(counter) != micro_batches for counter in (*forwards, *backwards)):
        raise ValueError(f"{parallel.schedule} cannot run {micro_batches} micro-batches on this layout")
    return numbered
