"""What the passes in `fused.py` need of a layer, and of the state that a model's layers share.

A layer calls the passes, and the passes call back for its working copy and to deliver its gradient. These protocols
state that second direction, so that the imports need only the first. `Linear`, `RMSNorm` and `Precision` fulfil them,
and document each member.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.precision.wgrad_queue import WgradQueue
from megatrain.spec.activation import Activation

WeightGradient = Callable[[Tensor, bool], None]
"""`wgrad(out, accumulate)` writes a weight's gradient to FP32 `out`, or adds it there."""


class NormLayer(Protocol):
    """An `RMSNorm`."""

    weight: nn.Parameter
    eps: float
    stream: Tensor | None

    def __call__(self, x: Tensor) -> Tensor: ...


class GatheredWeight(Protocol):
    """A weight that data parallelism gathers in the recipe's format. See `parallel/narrow_gather.py`."""

    def working_copy(self, backward: bool) -> Operand: ...
    def count_nonzero(self) -> Tensor: ...


class DecodingWeight(Protocol):
    """A frozen FP32 weight in the form in which a CPU multiplies a few rows by it. See `decoding.py`."""

    def times(self, x: Tensor, expert: int = 0) -> Tensor: ...
    def traced_times(self, x: Tensor, experts: Tensor | None) -> Tensor: ...


class LinearLayer(Protocol):
    """A `Linear`."""

    weight: nn.Parameter
    experts: int
    routed: bool
    protected: bool
    activation: Activation
    name: str
    pinned: Operand | None
    for_decoding: DecodingWeight | None
    gathered: GatheredWeight | None
    wgrad_queue: WgradQueue | None

    @property
    def precision(self) -> "SharedState": ...
    @property
    def kernels(self) -> TorchKernels: ...
    def by_expert(self, matrix: Tensor) -> Tensor: ...
    def cast_weight(self, backward: bool) -> Operand: ...


class SharedState(Protocol):
    """A `Precision`."""

    plain_kernels: TorchKernels
    chosen: dict[str, str | None]

    def working_copy(self, layer: LinearLayer, backward: bool) -> Operand: ...
    def deliver_gradient(self, weight: Tensor, wgrad: WeightGradient, routed: bool = False) -> Tensor | None: ...
    def watches(self, layer: LinearLayer, backward: bool) -> bool: ...
    def count_underflow(
        self, layer: LinearLayer, exact: Tensor, rounded: QuantizedTensor, live: Tensor | None = None
    ) -> None: ...
