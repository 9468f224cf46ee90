"""The factors of an MLP's activation and their gradients, in plain torch. `spec/activation.py` has the formulas.

Backward reads gate and up as they were saved, which may be in FP8. That rounds every value from 9.5 to 10.5 to a limit
of 10, and so would forget which of them the clamp had cut off. So a value past the limit is saved as `CUT_OFF` times
the limit, which no rounding can bring near a value within it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.spec.activation import Activation

CUT_OFF = 1.25


def gate_factor(gate: Tensor, activation: Activation) -> Tensor:
    """A new tensor."""
    if activation.gate_cap is not None:
        return _soft_cap(gate, activation.gate_cap).mul_(gate.sigmoid())
    return F.silu(gate if activation.limit is None else gate.clamp_max(activation.limit))


def up_factor(up: Tensor, activation: Activation) -> Tensor:
    """It may be `up` itself."""
    if activation.up_cap is not None:
        return _soft_cap(up, activation.up_cap)
    return up if activation.limit is None else up.clamp(-activation.limit, activation.limit)


def gate_backward(grad: Tensor, gate: Tensor, activation: Activation, edge: float | None) -> Tensor:
    """The gate's gradient, from that of its factor. `edge` is from `clamp_edge`."""
    if (cap := activation.gate_cap) is not None:
        tanh, sigmoid = gate.div(cap).tanh_(), gate.sigmoid()
        return grad * sigmoid * (1 - tanh.square() + cap * tanh * (1 - sigmoid))
    if activation.limit is None or edge is None:
        return torch.ops.aten.silu_backward(grad, gate)
    return torch.ops.aten.silu_backward(grad, gate.clamp_max(activation.limit)).masked_fill_(gate > edge, 0)


def up_backward(grad: Tensor, up: Tensor, activation: Activation, edge: float | None) -> Tensor:
    """The same for up."""
    if activation.up_cap is not None:
        return torch.ops.aten.tanh_backward(grad, up.div(activation.up_cap).tanh_())
    return grad if edge is None else grad.masked_fill(up.abs() > edge, 0)


def marked_for_saving(h: Tensor, activation: Activation) -> Tensor:
    """h = [gate, up], as it is to be quantised for backward."""
    if (limit := activation.limit) is None:
        return h
    gate, up = h.chunk(2, 1)
    return torch.where(torch.cat([gate, up.abs()], 1) > limit, h.sign() * (CUT_OFF * limit), h)


def clamp_edge(activation: Activation, is_quantized: bool) -> float | None:
    """The size above which a saved value was cut off by the clamp, if there is one. E4M3 rounds by at most 1/16."""
    if activation.limit is None or not is_quantized:
        return activation.limit
    return activation.limit * (1 + CUT_OFF) / 2


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return x.div(cap).tanh_().mul_(cap)
