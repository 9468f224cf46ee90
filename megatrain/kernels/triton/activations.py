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

_CUT_OFF = tl.constexpr(activations.CUT_OFF)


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
def of_gate(gate, LIMIT: tl.constexpr, EDGE: tl.constexpr, CAP: tl.constexpr):
    x = gate if LIMIT is None else tl.where(gate > LIMIT, LIMIT, gate)
    sigmoid = _sigmoid(x)
    if CAP is None:
        factor = x * sigmoid
        slope = sigmoid + factor * (1 - sigmoid)
    else:
        tanh = _tanh(x * (1 / CAP))
        factor = CAP * tanh * sigmoid
        slope = (1 - tanh * tanh) * sigmoid + factor * (1 - sigmoid)
    if EDGE is not None:
        slope = tl.where(gate > EDGE, 0.0, slope)
    return factor, slope


@triton.jit
def of_up(up, LIMIT: tl.constexpr, EDGE: tl.constexpr, CAP: tl.constexpr):
    factor, slope = up, 1.0
    if CAP is not None:
        tanh = _tanh(up * (1 / CAP))
        factor, slope = CAP * tanh, 1 - tanh * tanh
    if LIMIT is not None:
        factor = _past_limit(up, LIMIT, LIMIT)
    if EDGE is not None:
        slope = tl.where(tl.abs(up) > EDGE, 0.0, 1.0)
    return factor, slope


@triton.jit
def marked_for_saving(gate, up, LIMIT: tl.constexpr):
    if LIMIT is not None:
        gate, up = tl.where(gate > LIMIT, _CUT_OFF * LIMIT, gate), _past_limit(up, LIMIT, _CUT_OFF * LIMIT)
    return gate, up


@triton.jit
def _past_limit(x, LIMIT: tl.constexpr, SIZE: tl.constexpr):
    """x, with ±SIZE wherever it is past ±LIMIT."""
    return tl.where(x > LIMIT, SIZE, tl.where(x < -LIMIT, -SIZE, x))
