"""NOT Transformer Engine: a model of the behaviour that our adapter relies on, as read in its source, for a CPU.

It takes only the arguments that the adapter passes, and test_transformer_engine_source.py holds those against the
real package. Where the real one may be silently wrong, this one raises or leaves NaN.
"""

import sys
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from torch import nn

from megatrain import quantize

RECIPES = []
COUNTS = {"weights quantised": 0, "weight gradients": 0}


@dataclass
class Float8BlockScaling:
    use_f32_scales: bool = False

    # The blocks of row tiles, of column tiles, and of weights in forward and in dgrad.
    blocks = (1, 128), (128, 1), (128, 128), (128, 128)


@dataclass
class MXFP8BlockScaling:
    blocks = (1, 32), (32, 1), (1, 32), (32, 1)


def is_mxfp8_available(return_reason=False):
    return (True, "") if return_reason else True


def is_fp8_block_scaling_available(return_reason=False):
    return (True, "") if return_reason else True


@contextmanager
def autocast(enabled=True, calibrating=False, recipe=None):
    RECIPES.append(recipe)
    try:
        yield
    finally:
        RECIPES.pop()


def _round(x, block):
    return quantize(x.detach().float(), format="e4m3", block=block).dequantize()


def _round_weights(weights, blocks):
    """For forward and for dgrad, each from the master."""
    COUNTS["weights quantised"] += 1
    return torch.stack([torch.stack([_round(weight, block) for weight in weights]) for block in blocks])


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module, splits, first, *weights):
        rows, _, *blocks = ctx.blocks = RECIPES[-1].blocks
        if first is None or module.requantises:
            rounded = _round_weights(weights, blocks)
        else:
            rounded = module.cache = _round_weights(weights, blocks) if first or module.cache is None else module.cache
        ctx.save_for_backward(x, None if module.requantises else rounded, *weights)
        ctx.module, ctx.splits, ctx.first, ctx.weights = module, splits, first, weights
        with torch.autocast(x.device.type, enabled=False):
            pairs = zip(_round(x, rows).split(splits), rounded[0], strict=True)
            return torch.cat([a @ w.T for a, w in pairs]).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, rounded, *weights = ctx.saved_tensors
        splits, first = ctx.splits, ctx.first
        rows, columns, *blocks = ctx.blocks
        rounded = _round_weights(weights, blocks) if rounded is None else rounded
        if ctx.weights[0].requires_grad:
            outs = [weight.main_grad for weight in ctx.weights]  # bound now, written later
            operands = _round(grad, columns).split(splits), _round(x, columns).split(splits)

            def weight_gradient():
                COUNTS["weight gradients"] += 1
                for out, g, a in zip(outs, *operands, strict=True):
                    assert out.dtype == torch.float32
                    if len(g):
                        out.copy_(g.T @ a if first else out + g.T @ a)

            ctx.module.queue.append(weight_gradient)
        x_grad = torch.cat([g @ w for g, w in zip(_round(grad, rows).split(splits), rounded[1], strict=True)])
        return x_grad.to(x.dtype), *[None] * (3 + len(weights))


class _Module(nn.Module):
    is_fsdp2 = requantises = False

    def _start(self, names, shape, fused, bias, dtype, device, delayed):
        assert fused and delayed and not bias and dtype == torch.float32, "the stand-in has no other mode"
        assert not any(size % 128 for size in shape)
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.full(shape, torch.nan, device=device)))
        self.cache, self.queue = None, deque()

    def _run(self, x, splits, first):
        assert torch.is_autocast_enabled(x.device.type), "Data types for parameters must match when outside of autocast"
        assert RECIPES in ([Float8BlockScaling()], [MXFP8BlockScaling()])
        assert len(x) and not any(rows % 128 for rows in splits)
        return _Gemm.apply(x, self, splits, first, *self.parameters())

    def backward_dw(self):
        self.queue.popleft()()


class Linear(_Module):
    def __init__(
        self, in_features, out_features, *, fuse_wgrad_accumulation, init_method, bias, params_dtype, device,
        delay_wgrad_compute,
    ):  # fmt: skip
        super().__init__()
        settings = fuse_wgrad_accumulation, bias, params_dtype, device, delay_wgrad_compute
        self._start(["weight"], (out_features, in_features), *settings)
        self.requantises = self.is_fsdp2

    def forward(self, inp, is_first_microbatch=None):
        return self._run(inp, [len(inp)], is_first_microbatch)


class GroupedLinear(_Module):
    def __init__(
        self, num_gemms, in_features, out_features, *, fuse_wgrad_accumulation, init_method, bias, params_dtype, device,
        delay_wgrad_compute,
    ):  # fmt: skip
        super().__init__()
        settings = fuse_wgrad_accumulation, bias, params_dtype, device, delay_wgrad_compute
        self._start([f"weight{i}" for i in range(num_gemms)], (out_features, in_features), *settings)

    def forward(self, inp, m_splits, is_first_microbatch=None):
        return self._run(inp, m_splits, is_first_microbatch)


MODULES = {
    "transformer_engine": [],
    "transformer_engine.pytorch": [Linear, GroupedLinear, autocast, is_fp8_block_scaling_available, is_mxfp8_available],
    "transformer_engine.common.recipe": [Float8BlockScaling, MXFP8BlockScaling],
}


def install(set_item=dict.__setitem__):
    for name, members in MODULES.items():
        module = ModuleType(name)
        vars(module).update({member.__name__: member for member in members}, __spec__=ModuleSpec(name, None))
        set_item(sys.modules, name, module)
