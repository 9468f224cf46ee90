"""Runs a step's micro-batches through this rank's pipeline stages, by carrying out its list of actions.

`config/schedules.py` orders the computations, and `parallel/actions.py` adds the sends and receives. Without a pipeline
the list is a forward and a backward for each micro-batch in turn, which is plain gradient accumulation. With
`parallel.overlap`, the two passes of a pair take turns, as `parallel/overlap.py` describes.

Only the residual stream and its gradient pass between stages. Every stage has the micro-batches' tokens, and may have
a part of the loss of its own, such as its routers' balance loss. So a backward starts from that part as well as from
the gradient that the next stage sends.

The runtime of torch.distributed.pipelining does not serve here: it keeps a receive buffer for every micro-batch of the
step, and reshards weights while their delayed gradients are still to come.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.config.layout import Layout
from megatrain.config.schedules import MAX_PENDING_SENDS, ComputeKind, Pair, unpaired
from megatrain.model.objective import MicroBatch, Objective
from megatrain.parallel.actions import Action, Message, Receive, Send, StageWork, input_of, output_of, rank_actions
from megatrain.parallel.mesh import Axis
from megatrain.parallel.overlap import SaveState, nothing_to_save, run_pair
from megatrain.parallel.transport import StageTransport


class _Graph(NamedTuple):
    """The ends of a forward's autograd graph, which its backward needs."""

    stage_input: Tensor | None
    stage_output: Tensor
    loss: Tensor


class StageRunner:
    """Makes one pass over a step's micro-batches: forward, and backward too if gradients are enabled.

    `save_pass_state` saves what the engine notes about the pass that is under way, for when two passes take turns.
    """

    def __init__(
        self,
        objective: Objective,
        layout: Layout,
        pp: Axis,
        batches: Sequence[MicroBatch],
        save_pass_state: SaveState = nothing_to_save,
    ) -> None:
        self.save_pass_state = save_pass_state
        self.objective = objective
        self.layout = layout
        self.pp = pp
        self.batches = batches
        self.transport = StageTransport(objective.model, batches[0].batch.ids.device, pp.group, MAX_PENDING_SENDS)
        self.made: dict[Message, Tensor] = {}  # until it is sent, or this rank's other stage takes it
        self.arriving: dict[Message, Callable[[], Tensor]] = {}
        # These two are by stage and micro-batch.
        self.graphs: dict[tuple[int, int], _Graph] = {}
        self.delayed_wgrads: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def run(self, before_last_backward: Callable[[], None] = lambda: None) -> None:
        """Carries out this rank's actions. Without overlap, a pair runs as its forward and then its backward.

        `before_last_backward` is called only when there is no pipeline: in one, each stage has a last backward of its
        own, and delayed wgrads may follow it.
        """
        actions: Sequence[Action] = rank_actions(self.layout, self.pp.rank, len(self.batches))
        one_by_one: list[StageWork | Send | Receive] = unpaired(actions)
        if not torch.is_grad_enabled():
            actions = [action for action in one_by_one if _belongs_to_forward(action)]
        elif not self.layout.parallel.overlaps:
            actions = one_by_one
        last_backward = StageWork(ComputeKind.BACKWARD, 0, len(self.batches) - 1) if self.pp.size == 1 else None
        for action in actions:
            if action == last_backward:
                before_last_backward()
            self._carry_out(action)
        self.transport.flush()

    def _carry_out(self, action: Action) -> None:
        match action:
            case Pair(forward, backward):
                self._pair(forward, backward)
            case Send(message, destination):
                self.transport.send(self.made.pop(message), destination)
            case Receive(message, source):
                # Between blocks, each tensor- and context-parallel rank holds a slice of the tokens.
                tokens = self.batches[message.micro_batch].batch.ids.numel() // self.layout.parallel.token_shares
                span = self.layout.stages[message.stage]
                entered = span.start if message.content == "residual" else span.stop
                self.arriving[message] = self.transport.receive(tokens, source, entered)
            case StageWork(ComputeKind.FORWARD):
                self._forward(action)
            case StageWork(ComputeKind.BACKWARD):
                self._backward(action)
            case StageWork(ComputeKind.DGRAD):
                self._dgrad(action)
            case StageWork(ComputeKind.WGRAD):
                self._wgrad(action)

    def _pair(self, forward: StageWork, backward: StageWork) -> None:
        """Runs a forward and a backward in turns.

        The forward's experts alone are too quick to cover the return of the tokens' gradients. So the routed experts'
        wgrads wait until that transfer has started, where the layout allows it.
        """
        wgrads: list[Callable[[], None]] = []

        def run_wgrads() -> None:
            while wgrads:
                wgrads.pop(0)()

        with ExitStack() as deferring:
            if self.layout.parallel.delays_paired_wgrads:
                precision = self.objective.model.precision
                wgrads = deferring.enter_context(precision.defer_weight_gradients(routed_only=True))
            passes = partial(self._carry_out, forward), partial(self._carry_out, backward)
            run_pair(*passes, self.transport.device, self.save_pass_state, run_wgrads)
        run_wgrads()

    def _forward(self, work: StageWork) -> None:
        stage_input = self._take_input(work)
        if stage_input is not None:
            stage_input.requires_grad_(torch.is_grad_enabled())
        stage_output, loss = self.objective(self.batches[work.micro_batch], self.layout.stages[work.stage], stage_input)
        if torch.is_grad_enabled():
            self.graphs[work.stage, work.micro_batch] = _Graph(stage_input, stage_output, loss)
        if message := output_of(work, len(self.layout.stages)):
            self.made[message] = stage_output.detach()

    def _backward(self, work: StageWork) -> None:
        stage_input, stage_output, loss = self.graphs.pop((work.stage, work.micro_batch))
        output_gradient = self._take_input(work)
        roots: list[Tensor] = []
        gradients: list[Any] = []
        # Either root may have no graph behind it: a stage can be without a loss, and the first one can be frozen.
        if loss.requires_grad:
            roots.append(loss)
            gradients.append(None)
        if output_gradient is not None and stage_output.requires_grad:
            roots.append(stage_output)
            gradients.append(output_gradient)
        if roots:
            torch.autograd.backward(roots, gradients)
        if message := output_of(work, len(self.layout.stages)):
            assert stage_input is not None and stage_input.grad is not None
            self.made[message] = stage_input.grad

    def _dgrad(self, work: StageWork) -> None:
        """Runs a backward in which the layers queue their wgrad GEMMs, and keeps those for `_wgrad`."""
        with self.objective.model.precision.defer_weight_gradients() as wgrads:
            self._backward(work)
        self.delayed_wgrads[work.stage, work.micro_batch] = wgrads

    def _wgrad(self, work: StageWork) -> None:
        for wgrad in self.delayed_wgrads.pop((work.stage, work.micro_batch)):
            wgrad()

    def _take_input(self, work: StageWork) -> Tensor | None:
        """Returns what a computation needs from the neighbouring stage. If another rank sends it, this waits."""
        message = input_of(work, len(self.layout.stages))
        if message is None:
            return None
        if message in self.arriving:
            wait = self.arriving.pop(message)
            return wait()
        return self.made.pop(message)


def _belongs_to_forward(action: StageWork | Send | Receive) -> bool:
    if isinstance(action, StageWork):
        return action.kind is ComputeKind.FORWARD
    return action.message.content == "residual"
