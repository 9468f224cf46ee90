"""The layers that a model is built from: RMSNorm, linear layers, the SwiGLU MLP and routed experts.

They hold FP32 master weights, and leave the arithmetic to their `Precision`, so every recipe and back end comes with
them. A norm that is passed to the layer after it is fused with that layer's quantisation.
"""

import copy

import torch
from torch import Tensor, nn

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.precision.fused import rms_norm
from megatrain.precision.interfaces import DecodingWeight, GatheredWeight
from megatrain.precision.state import Precision
from megatrain.precision.transfer import Handover
from megatrain.precision.wgrad_queue import WgradQueue
from megatrain.recipes import RECIPES
from megatrain.spec.activation import SWIGLU

_PLAIN_TORCH = TorchKernels(RECIPES["fp32"])  # its norm keeps the input's dtype, whatever that is

Normed = tuple[Tensor, Tensor]
"""An RMSNorm's unquantised output [T, d] and 1 / RMS [T, 1], outside autograd."""


class RMSNorm(nn.Module):
    """Normalises the last dimension in FP32, and saves only its input and one number a row for backward.

    It runs on the back end of `precision`, if one is given and x has its dtype, and otherwise in plain torch.
    """

    def __init__(self, size: int, eps: float, precision: Precision | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=torch.float32))
        self.eps, self.precision = eps, precision
        self.stream: Tensor | None = None
        self.normed: Normed | None = None
        """For both, see `on_stream`."""

    def on_stream(self, x: Tensor, normed: Normed | None = None) -> "RMSNorm":
        """This norm for one use on the residual stream x. Afterwards its `stream` is what the layer's update joins.

        That is x, but passed through the autograd node that applied the norm. So that node gets the stream's gradient,
        and the norm's backward kernel adds it, where autograd would make a pass of its own. `normed` is this norm
        of x, if the kernel that wrote x gave it too.
        """
        twin = copy.copy(self)
        twin.stream, twin.normed = x, normed
        return twin

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self.forward(x.reshape(-1, x.shape[-1])).view(x.shape)
        if self.precision is not None and x.dtype == self.precision.dtype:
            return self.precision.layers.norm(self.precision.plain_kernels, x, self)
        return rms_norm(_PLAIN_TORCH, x, self)


class Linear(nn.Module):
    """A linear layer without bias. With `experts`, one for each routed expert, stacked by rows: [E * out, in].

    A `protected` layer is never quantised. Sharding replaces `weight` and `experts`, so every size is read from those
    two at each call.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        precision: Precision,
        experts: int | None = None,
        protected: bool = False,
    ) -> None:
        super().__init__()
        self.precision = precision
        self.experts = experts or 1
        self.routed = bool(experts)
        self.protected = protected
        self.weight = nn.Parameter(torch.empty(self.experts * out_features, in_features, dtype=torch.float32))
        self.activation = SWIGLU
        """If it is the first layer of an MLP: what joins the gate and up halves of its output."""
        self.name = "linear"
        """The model sets it to the layer's path, under which underflow is reported."""
        self.pinned: Operand | None = None
        """The working copy that compiled code, or a frozen model, reads."""
        self.for_decoding: DecodingWeight | None = None
        """What generation on a CPU multiplies by."""
        self.gathered: GatheredWeight | None = None
        """If set, the working copy comes from here, and `weight` has only a shape and a gradient: it reads as NaN."""
        self.wgrad_queue: WgradQueue | None = None
        """Set for routed experts whose wgrads wait for those of later micro-batches."""

    @property
    def kernels(self) -> TorchKernels:
        """The operations in this layer's formats."""
        return self.precision.plain_kernels if self.protected else self.precision.kernels

    def by_expert(self, matrix: Tensor) -> Tensor:
        """The weight or its gradient as [E, out, in]."""
        return matrix.view(self.experts, matrix.shape[0] // self.experts, matrix.shape[1])

    def cast_weight(self, backward: bool) -> Operand:
        """A new working copy of the weight. `Precision.working_copy` calls this, and keeps the result."""
        if self.gathered is not None:
            return self.gathered.working_copy(backward)
        return self.kernels.cast_weight(self.by_expert(self.weight.detach()), backward, self.routed)

    def forward(self, x: Tensor, norm: RMSNorm | None = None) -> Tensor:
        """norm(x) @ weight.T, from [..., in] to [..., out]."""
        if x.ndim != 2:
            return self.forward(x.reshape(-1, x.shape[-1]), norm).view(*x.shape[:-1], self.weight.shape[0])
        precision = self.precision
        return precision.layers.linear(x if x.dtype == precision.dtype else x.to(precision.dtype), self, norm)

    def dequantized(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values as the forward GEMM sees them; by default in whichever dtype needs no conversion."""
        rows = self.precision.working_copy(self, backward=False).rows
        assert rows is not None
        values = values_of(rows).flatten(0, 1)
        return values if dtype is None else values.to(dtype)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, experts={self.experts}"


def swiglu_mlp(
    x: Tensor, gate_up: Linear, down: Linear, norm: RMSNorm | None = None, tiles: Operand | None = None
) -> Tensor:
    """down(silu(gate) * up), where [gate, up] = gate_up(norm(x)), for x [T, d]; or with another `gate_up.activation`.

    `tiles` is x from `FusedLayers.quantize_once`, if other layers read x too.
    """
    precision = gate_up.precision
    return precision.layers.mlp(x if x.dtype == precision.dtype else x.to(precision.dtype), gate_up, down, norm, tiles)


def routed_experts(
    x: Tensor | Handover,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up: Linear,
    down: Linear,
    assignments: int | None = None,
    rows: QuantizedTensor | None = None,
) -> Tensor:
    """[T, d]: the sum over k of routing_weights[t, k] * expert[expert_ids[t, k]](x[t]). No token is dropped.

    An id of -1 marks a slot whose expert is on another rank. `assignments` bounds the number of other slots, and sizes
    the buffers. If x is a `Handover`, the tokens come from it and the sums go to it, and the result is empty.
    `rows` has the row tiles of x, if they have been made already.
    """
    precision = gate_up.precision
    if isinstance(x, Tensor) and x.dtype != precision.dtype:
        x = x.to(precision.dtype)
    if assignments is None:
        assignments = expert_ids.numel()
    tiles = None if rows is None else Operand(rows, None)
    return precision.layers.experts(x, expert_ids, routing_weights.float(), gate_up, down, assignments, tiles)
