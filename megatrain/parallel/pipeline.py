"""Runs micro-batches through a rank's stages. One stage alone is plain gradient accumulation."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.config.layout import Layout
from megatrain.model.objective import MicroBatch, Objective
from megatrain.parallel.mesh import Axis
from megatrain.parallel.schedules import rank_order

Address = tuple[str, int, int]  # "hidden" or "grad", the stage that it is for, the micro-batch


class StageRunner:
    """One pass over a batch: forward, and backward too if gradients are enabled.

    Only the hidden state passes between stages. Each stage has the tokens, and starts backward from its own part of
    the loss as well as from the gradient that it receives.
    """

    def __init__(self, objective: Objective, layout: Layout, pp: Axis, batches: Sequence[MicroBatch]) -> None:
        self.objective, self.layout, self.pp, self.batches = objective, layout, pp, batches
        self.last_stage = len(layout.stages) - 1
        self.mail: dict[Address, Tensor] = {}
        self.receiving: dict[Address, Any] = {}
        self.sending: deque[tuple[Any, Tensor]] = deque()
        self.graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor, Tensor]] = {}
        self.delayed: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def run(self, before_last_backward: Callable[[], None] = lambda: None) -> None:
        order = rank_order(self.layout, self.pp.rank, len(self.batches))
        final = next(action for action in reversed(order) if action.kind.startswith("backward"))
        if not torch.is_grad_enabled():
            order = [action for action in order if action.kind in ("forward", "send_hidden", "receive_hidden")]
        for action in order:
            if action == final and action.kind == "backward" and self.pp.size == 1:
                before_last_backward()
            getattr(self, action.kind)(action.stage, action.batch)
        for work, _ in self.sending:
            work.wait()

    def forward(self, stage: int, batch: int) -> None:
        source = self._take(("hidden", stage, batch)).requires_grad_(torch.is_grad_enabled()) if stage else None
        hidden, loss = self.objective(self.batches[batch], self.layout.stages[stage], source)
        if torch.is_grad_enabled():
            self.graphs[stage, batch] = source, hidden, loss
        if stage < self.last_stage:
            self.mail["hidden", stage + 1, batch] = hidden.detach()

    def backward(self, stage: int, batch: int) -> None:
        source, hidden, loss = self.graphs.pop((stage, batch))
        roots: list[tuple[Tensor, Any]] = [(loss, None)]
        if stage < self.last_stage:
            roots.append((hidden, self._take(("grad", stage, batch))))
        if roots := [(output, grad) for output, grad in roots if output.requires_grad]:
            torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
        if source is not None:
            assert source.grad is not None
            self.mail["grad", stage - 1, batch] = source.grad

    def backward_input(self, stage: int, batch: int) -> None:
        with self.objective.model.precision.defer_weight_gradients() as products:
            self.backward(stage, batch)
        self.delayed[stage, batch] = products

    def backward_weight(self, stage: int, batch: int) -> None:
        for product in self.delayed.pop((stage, batch)):
            product()

    def send_hidden(self, stage: int, batch: int) -> None:
        self._send(("hidden", stage + 1, batch))

    def send_grad(self, stage: int, batch: int) -> None:
        self._send(("grad", stage - 1, batch))

    def receive_hidden(self, stage: int, batch: int) -> None:
        self._receive(("hidden", stage, batch), stage - 1)

    def receive_grad(self, stage: int, batch: int) -> None:
        self._receive(("grad", stage, batch), stage + 1)

    def _send(self, address: Address) -> None:
        tensor = self.mail.pop(address).contiguous()
        work = dist.isend(tensor, group=self.pp.group, group_dst=self.layout.pipeline_rank(address[1]))
        self.sending.append((work, tensor))
        if len(self.sending) > 4:  # frees old buffers; the schedule has their receivers ready long since
            self.sending.popleft()[0].wait()

    def _receive(self, address: Address, sender: int) -> None:
        ids, model = self.batches[address[2]].ids, self.objective.model
        shape = (ids.numel() // self.layout.parallel.tp, model.config.hidden_size)
        self.mail[address] = ids.new_empty(shape, dtype=model.precision.dtype)
        source = self.layout.pipeline_rank(sender)
        self.receiving[address] = dist.irecv(self.mail[address], group=self.pp.group, group_src=source)

    def _take(self, address: Address) -> Tensor:
        if address in self.receiving:
            self.receiving.pop(address).wait()
        return self.mail.pop(address)
