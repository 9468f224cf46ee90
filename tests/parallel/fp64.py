"""Runs any recipe with FP64 in place of FP32 and BF16, so that rounding can neither hide nor imitate a fault.

Casts to FP8 stay as they are. FP64's rounding is too small to move a value across one of their boundaries, so two
layouts then make the same FP8 operands.
"""

from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch

from megatrain.kernels import sparse_attention
from megatrain.kernels.definitions import linear as definitions
from tests.small import record_training

FP32, fused_adamw = torch.float32, torch._fused_adamw_


@contextmanager
def in_fp64():
    """Use it only under `run_ranks`: it changes the default dtype, and modules imported meanwhile keep FP64."""
    torch.set_default_dtype(torch.float64)
    with (
        _fp32_means(torch.float64),
        mock.patch.multiple(torch, bfloat16=torch.float64, _fused_adamw_=_adamw),
        _kept_in_fp32(sparse_attention, "best_keys"),
        _kept_in_fp32(definitions, "round_to_fp8"),
        _kept_in_fp32(definitions, "encode_rows"),
    ):
        yield


def record_in_fp64(config):
    with in_fp64():
        return record_training(config)


@contextmanager
def _fp32_means(dtype):
    with (
        mock.patch.multiple(torch, float32=dtype, float=dtype),
        mock.patch.object(torch.Tensor, "float", lambda x: x.to(dtype)),
    ):
        yield


def _kept_in_fp32(owner, name):
    """Gives FP32 to a function that works on the bits of FP32 values."""
    function = getattr(owner, name)

    @wraps(function)
    def in_fp32(*args):
        with _fp32_means(FP32):
            return function(*map(_narrow, args))

    return mock.patch.object(owner, name, in_fp32)


def _narrow(x):
    return x.to(FP32) if isinstance(x, torch.Tensor) and x.dtype == torch.float64 else x


def _adamw(values, grads, firsts, seconds, maxima, steps, grad_scale, found_inf, **options):
    """torch's fused kernel updates FP64 weights, but reads these scalars only as FP32."""
    scalars = {"grad_scale": _narrow(grad_scale), "found_inf": _narrow(found_inf)}
    fused_adamw(values, grads, firsts, seconds, maxima, list(map(_narrow, steps)), **scalars, **options)
