"""Moves the residual stream, or its gradient, from one pipeline stage to another.

Training, evaluation and generation all send it this way. A message is the bare tensor, with no header and no tag: the
receiver knows how many tokens to expect, the model says how wide they are at that place, and the n-th send from
one rank to another fills the n-th receive.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.model import Model


class SendQueue:
    """Starts sends to the ranks of `group`, and keeps each tensor alive until its send has been waited for.

    With more than `max_pending` sends under way, it waits for the oldest, which frees that tensor. With 0, every send
    blocks. A `group` of None is the whole job.
    """

    def __init__(self, group: dist.ProcessGroup | None, max_pending: int) -> None:
        self.group = group
        self.max_pending = max_pending
        self._pending: deque[tuple[Any, Tensor]] = deque()

    def send(self, tensor: Tensor, destination: int) -> None:
        """Starts to send a tensor to a rank of the group. The caller must not write to it afterwards."""
        tensor = tensor.contiguous()
        self._pending.append((dist.isend(tensor, group=self.group, group_dst=destination), tensor))
        self._wait_until_at_most(self.max_pending)

    def flush(self) -> None:
        """Waits for every send that is under way."""
        self._wait_until_at_most(0)

    def _wait_until_at_most(self, count: int) -> None:
        while len(self._pending) > count:
            work, _ = self._pending.popleft()
            work.wait()


class StageTransport(SendQueue):
    """A rank's link to the other stages of its pipeline: a `SendQueue` that can also receive the residual stream."""

    def __init__(self, model: Model, device: torch.device, group: dist.ProcessGroup | None, max_pending: int) -> None:
        super().__init__(group, max_pending)
        self.model = model
        self.device = device

    def receive(self, tokens: int, source: int, unit: int) -> Callable[[], Tensor]:
        """Starts to receive what enters `unit` for `tokens` tokens, or its gradient, from a rank of the group.

        Returns a function that waits for the tensor and returns it. The buffer is allocated now.
        """
        buffer = self.model.empty_residual(tokens, self.device, unit)
        work: Any = dist.irecv(buffer, group=self.group, group_src=source)

        def wait() -> Tensor:
            work.wait()
            return buffer

        return wait
