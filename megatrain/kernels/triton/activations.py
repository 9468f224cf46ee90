"""The factors of an MLP's activation, for the kernels in `tiles.py`. `kernels/activations.py` defines them.

Each function gives a factor and its slope, and the compiler drops whichever is not used. A bound that is None costs
nothing. Clamps are written as comparisons, since a GPU's minimum and maximum would drop a NaN.
"""

# Triton reads annotations as part of its own language, so only constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from megatrain.kernels import activations
from megatrain.spec.activation import Activation

_CUT_OFF = tl.constexpr(activations.CUT_OFF)
_CLAMPED, _SOFT_CAPPED = tl.constexpr(1), tl.constexpr(2)


def constants(activation: Activation, edge: float | None = None) -> dict[str, float]:
    """What a kernel hands on to the functions here: the activation's FORM and its bounds. The rest are None there."""
    form = _CLAMPED if activation.limit else _SOFT_CAPPED
    bounds = {"GATE_BOUND": activation.gate_bound, "UP_BOUND": activation.limit or activation.up_cap, "EDGE": edge}
    given = {name: float(bound) for name, bound in bounds.items() if bound is not None}
    return given and {"FORM": form.value, **given}


def needs_more_registers(activation: Activation) -> bool:
    """Whether its backward pass would spill in the tiles that suit SwiGLU."""
    return activation.gate_cap is not None


@triton.jit
def _sigmoid(x):
    """Half the instructions of tl.sigmoid, and within a few FP32 ulps of it."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _tanh(x):
    """Near 0, where the difference would cancel, it is the Taylor series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 1 / 16, series, 2 * _sigmoid(2 * x) - 1)


@triton.jit
def of_gate(gate, FORM: tl.constexpr, BOUND: tl.constexpr, EDGE: tl.constexpr):
    x = tl.where(gate > BOUND, BOUND, gate) if FORM == _CLAMPED else gate
    sigmoid = _sigmoid(x)
    if FORM == _SOFT_CAPPED:
        tanh = _tanh(x * (1 / BOUND))
        factor = BOUND * tanh * sigmoid
        slope = (1 - tanh * tanh) * sigmoid + factor * (1 - sigmoid)
    else:
        factor = x * sigmoid
        slope = sigmoid + factor * (1 - sigmoid)
    if EDGE is not None:
        slope = tl.where(gate > EDGE, 0.0, slope)
    return factor, slope


@triton.jit
def of_up(up, FORM: tl.constexpr, BOUND: tl.constexpr, EDGE: tl.constexpr):
    factor, slope = up, 1.0
    if FORM == _CLAMPED:
        factor = _past_limit(up, BOUND, BOUND)
    elif BOUND is not None:
        tanh = _tanh(up * (1 / BOUND))
        factor, slope = BOUND * tanh, 1 - tanh * tanh
    if EDGE is not None:
        slope = tl.where(tl.abs(up) > EDGE, 0.0, 1.0)
    return factor, slope


@triton.jit
def marked_for_saving(gate, up, FORM: tl.constexpr, BOUND: tl.constexpr):
    if FORM == _CLAMPED:
        gate, up = tl.where(gate > BOUND, _CUT_OFF * BOUND, gate), _past_limit(up, BOUND, _CUT_OFF * BOUND)
    return gate, up


@triton.jit
def _past_limit(x, LIMIT: tl.constexpr, SIZE: tl.constexpr):
    """x, with ±SIZE wherever it is past ±LIMIT."""
    return tl.where(x > LIMIT, SIZE, tl.where(x < -LIMIT, -SIZE, x))
