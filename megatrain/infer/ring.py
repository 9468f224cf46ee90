"""Moves generation's forward passes through the pipeline stages, which form a ring.

Rank r holds stage r − 1, so that rank 0, which schedules, samples and prints, holds the last stage. To start a pass,
rank 0 announces its tokens to every other rank, over Gloo. The first stage then embeds them, and the residual
stream goes from each stage to the next on the device, until it is back at rank 0.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.infer.stage import InferenceStage, Segment, padded_width
from megatrain.parallel.transport import SendQueue, StageTransport
from megatrain.parallel.world import World

HEADER_SIZE = 4  # in an announcement, a segment's ids follow its slot, start, position and length


class Ring:
    """One rank's end of the ring. A pass has at most `max_tokens` tokens, and at most `max_in_flight` are under way."""

    def __init__(self, world: World, stage: InferenceStage, max_tokens: int, max_in_flight: int) -> None:
        self.world = world
        self.stage = stage
        self.max_in_flight = max_in_flight
        self.host_group = world.hosts.group if world.hosts else None
        self.announcement_size = 1 + (HEADER_SIZE + 1) * max_tokens  # at worst, each token is a segment of its own
        # Older sends than these belong to passes that have finished, so waiting for them never blocks.
        max_pending = max_in_flight * world.size
        self.announcements = SendQueue(self.host_group, max_pending)
        self.transport = StageTransport(stage.model, world.device, None, max_pending)

    def submit(self, segments: list[Segment]) -> Callable[[], Tensor | None]:
        """Starts a pass, on rank 0. The function that it returns waits for the last stage's input.

        That input is None in a job of one rank, whose only stage begins with the embedding.
        """
        if self.world.size == 1:
            return lambda: None
        self._announce(segments)
        return self._receive(segments)

    def stop(self) -> None:
        """Ends `serve` on the other ranks, by announcing a pass without segments."""
        self._announce([])
        self.announcements.flush()

    def serve(self) -> None:
        """Runs this rank's stage for every pass that is announced, until `stop`. Every rank but 0 calls this."""
        announcement = torch.empty(self.announcement_size, dtype=torch.int32)
        arrival: Any = dist.irecv(announcement, 0, self.host_group)
        is_first_stage = self.world.rank == 1
        while True:
            arrival.wait()
            segments = _unpack(announcement)
            if not segments:
                break
            arrival = dist.irecv(announcement, 0, self.host_group)  # the next arrives while this one is worked on
            hidden = None if is_first_stage else self._receive(segments)()
            with self.stage.working():
                hidden = self.stage.run(segments, hidden)
            self.transport.send(hidden, (self.world.rank + 1) % self.world.size)
        self.transport.flush()

    def _announce(self, segments: list[Segment]) -> None:
        announcement = _pack(segments, self.announcement_size)
        for rank in range(1, self.world.size):
            self.announcements.send(announcement, rank)

    def _receive(self, segments: list[Segment]) -> Callable[[], Tensor]:
        padded_tokens = len(segments) * padded_width(segments)
        return self.transport.receive(padded_tokens, (self.world.rank - 1) % self.world.size, self.stage.span.start)


def _pack(segments: list[Segment], size: int) -> Tensor:
    """Writes the number of segments, and then each of them, into a tensor of the fixed size that receivers expect."""
    numbers = [len(segments)]
    for segment in segments:
        numbers += [segment.slot, segment.start, segment.position, len(segment.ids), *segment.ids]
    announcement = torch.zeros(size, dtype=torch.int32)
    announcement.numpy()[: len(numbers)] = numbers
    return announcement


def _unpack(announcement: Tensor) -> list[Segment]:
    numbers = announcement.numpy()
    segments = []
    offset = 1
    for _ in range(numbers[0]):
        slot, start, position, count = numbers[offset : offset + HEADER_SIZE].tolist()
        offset += HEADER_SIZE
        segments.append(Segment(slot, start, position, numbers[offset : offset + count].tolist()))
        offset += count
    return segments
