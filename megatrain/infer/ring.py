"""Moves passes through the stages. Rank r holds stage r − 1, so that rank 0, which samples and prints, holds the last.

Rank 0 tells every stage what a pass holds, over Gloo. Activations go from each stage to the next, on the device.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.infer.stage import InferenceStage, Row
from megatrain.parallel.world import World


class Ring:
    """A pass has at most `tokens` tokens, and at most `lanes` passes are in flight."""

    def __init__(self, world: World, stage: InferenceStage, tokens: int, lanes: int) -> None:
        self.world, self.stage, self.lanes = world, stage, lanes
        self.hosts = world.hosts.group if world.hosts else None
        self.message_size = 1 + 5 * tokens
        self.sending: deque[tuple[Any, Tensor]] = deque()

    def submit(self, rows: list[Row]) -> Callable[[], Tensor | None]:
        """Starts a pass. The function that it returns waits for the input of the last stage."""
        if self.world.size == 1:
            return lambda: None
        self._announce(rows)
        return self._receive(rows)

    def stop(self) -> None:
        self._announce([])
        self._drain(0)

    def serve(self) -> None:
        """What every rank but 0 does, until `stop`."""
        message = torch.empty(self.message_size, dtype=torch.int32)
        arrival: Any = dist.irecv(message, 0, self.hosts)
        while arrival.wait() and (rows := _unpack(message)):
            arrival = dist.irecv(message, 0, self.hosts)  # the next one arrives while this one is worked on
            hidden = self._receive(rows)() if self.world.rank > 1 else None
            with self.stage.working():
                hidden = self.stage.run(rows, hidden)
            self._send(hidden, (self.world.rank + 1) % self.world.size)
        self._drain(0)

    def _announce(self, rows: list[Row]) -> None:
        numbers = [len(rows), *(n for row in rows for n in (row.slot, row.start, row.cached, len(row.ids), *row.ids))]
        message = torch.zeros(self.message_size, dtype=torch.int32)
        message.numpy()[: len(numbers)] = numbers
        for rank in range(1, self.world.size):
            self._send(message, rank, self.hosts)

    def _receive(self, rows: list[Row]) -> Callable[[], Tensor]:
        model, tokens = self.stage.model, len(rows) * max(len(row.ids) for row in rows)
        hidden = torch.empty(tokens, model.config.hidden_size, dtype=model.precision.dtype, device=self.world.device)
        arrival: Any = dist.irecv(hidden, (self.world.rank - 1) % self.world.size)

        def wait() -> Tensor:
            arrival.wait()
            return hidden

        return wait

    def _send(self, tensor: Tensor, rank: int, group: dist.ProcessGroup | None = None) -> None:
        self.sending.append((dist.isend(tensor, rank, group), tensor))
        # Older sends belong to passes that have finished, so this never blocks.
        self._drain(self.lanes * self.world.size)

    def _drain(self, keep: int) -> None:
        while len(self.sending) > keep:
            self.sending.popleft()[0].wait()


def _unpack(message: Tensor) -> list[Row]:
    numbers, rows, at = message.numpy(), [], 1
    for _ in range(numbers[0]):
        slot, start, cached, count = numbers[at : at + 4].tolist()
        at += 4 + count
        rows.append(Row(slot, start, cached, numbers[at - count : at].tolist()))
    return rows
