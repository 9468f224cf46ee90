"""The routed experts that a rank holds, and the seam through which tokens reach them.

A token's way has three phases: dispatch, the experts' GEMMs, and combine. They are separate calls, so that under expert
parallelism other work can run while the two all-to-alls are in flight. Here all experts are local, and nothing moves.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

from megatrain.kernels.operands import QuantizedTensor
from megatrain.model.builder import Builder
from megatrain.precision import routed_experts
from megatrain.precision.transfer import Handover
from megatrain.spec.activation import SWIGLU, Activation


class Experts(nn.Module):
    """SwiGLU MLPs whose weights are stacked along rows, and which run as grouped GEMMs."""

    def __init__(self, build: Builder, activation: Activation = SWIGLU) -> None:
        super().__init__()
        self.gate_up_proj = build.linear("gate_up_proj")
        self.gate_up_proj.activation = activation
        self.down_proj = build.linear("down_proj")

    def forward(
        self,
        x: Tensor | Handover,
        expert_ids: Tensor,
        routing_weights: Tensor,
        assignments: int | None = None,
        rows: QuantizedTensor | None = None,
    ) -> Tensor:
        """For each token of x [T, d], the weighted sum of its experts [T, K]. See `routed_experts`."""
        return routed_experts(x, expert_ids, routing_weights, self.gate_up_proj, self.down_proj, assignments, rows)


class ExpertExchange(Protocol):
    """One micro-batch's tokens, from the start of their dispatch until they are back."""

    def run_experts(self, experts: Experts) -> None:
        """Waits for the tokens that come to this rank, runs its experts on them, and starts their way back."""

    def combine(self) -> Tensor:
        """Waits for this rank's own tokens, and returns the weighted sum of each one's experts, [T, d]."""


Dispatcher = Callable[[Tensor, Tensor, Tensor, QuantizedTensor | None], ExpertExchange]
"""Starts an exchange, given the tokens [T, d], their experts' ids [T, K] and their routing weights [T, K]; and
the tokens' row tiles, if they have been made already."""


class LocalExchange:
    """The dispatcher of a rank that holds all experts."""

    def __init__(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, rows: QuantizedTensor | None) -> None:
        self.tensors: tuple[Tensor, ...] = x, expert_ids, routing_weights
        self.rows = rows

    def run_experts(self, experts: Experts) -> None:
        self.tensors, self.rows = (experts(*self.tensors, rows=self.rows),), None

    def combine(self) -> Tensor:
        (result,) = self.tensors
        return result
