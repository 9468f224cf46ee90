"""The two gates of linear attention: how fast its memory decays, and how much of its normed output passes.

On the Triton back end each is one kernel in each pass, from `triton/gates.py`, and saves only its inputs. `cases`
compares those with the definitions here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu


class OutputNorm(Protocol):
    """An RMSNorm of the last dimension, which works in FP32 and gives its input's dtype."""

    weight: Any
    eps: float

    def __call__(self, x: Tensor) -> Tensor: ...


def _launches() -> Any:
    """The Triton back end's module. Only its use imports Triton, which may be missing."""
    from megatrain.kernels.triton import gates

    return gates


def log_decay(
    kernels: TorchKernels,
    x: Tensor,
    bias: Tensor,
    rates: Tensor,
    lower_bound: float | None,
    starts: Tensor | None,
    at_starts: float,
) -> Tensor:
    """−rate·softplus(x + bias), or lower_bound·σ(rate·(x + bias)), in FP32; but `at_starts` where `starts` is set.

    x is [B, S, H, D], the bias [H·D], the rates [H], and `starts` [B, S].
    """
    if isinstance(kernels, Gpu):
        return _launches().LogDecay.apply(x, bias, rates, lower_bound, starts, at_starts)
    time_step, rates = x + bias.view(x.shape[2:]), rates[:, None]
    decay = -rates * F.softplus(time_step) if lower_bound is None else lower_bound * (rates * time_step).sigmoid()
    return decay if starts is None else decay.masked_fill(starts[..., None, None], at_starts)


def gated_norm(kernels: TorchKernels, x: Tensor, gate: Tensor, norm: OutputNorm) -> Tensor:
    """norm(x)·σ(gate) in the gate's shape, for x [B, S, H, D] and a gate [B·S, H·D]. It is rounded only once."""
    if isinstance(kernels, Gpu):
        return _launches().GatedNorm.apply(x, gate, norm.weight, norm.eps)
    return (norm(x.float()).view(gate.shape) * gate.float().sigmoid()).to(x.dtype)


@dataclass
class _PlainNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight, self.eps).to(x.dtype)


def cases(kernels: TorchKernels, device: torch.device, tokens: int, heads: int, head_dim: int) -> Iterator[Case]:
    """Both passes of each gate, and of both forms of the decay."""
    random, _ = random_inputs(kernels, device)
    wide = partial(random, dtype=torch.float32)
    x, starts = random(1, tokens, heads, head_dim), random(1, tokens) > 1

    def case(
        name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, tolerance: float
    ) -> Case:
        @torch.enable_grad()
        def both_passes(each: TorchKernels) -> tuple[Tensor, ...]:
            leaves = [y.detach().requires_grad_() for y in inputs]
            out = function(each, *leaves)
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        moved = 3 * sum(y.nbytes for y in inputs) + 2 * grad.nbytes
        return Case(f"{name}, both passes", kernels, both_passes, tolerance, 0, moved)

    # A rate's gradient is one long sum. Terms of either sign could cancel, and leave only their rounding to compare.
    inputs, grad = (x, wide(heads * head_dim) - 2, wide(heads).sigmoid() + 0.5), wide(*x.shape).abs()
    for name, bound, wiped in (("log_decay", None, None), ("bounded log_decay in documents", -5.0, starts)):
        decay = partial(log_decay, lower_bound=bound, starts=wiped, at_starts=-7.0)
        yield case(name, decay, inputs, grad, tolerance_of(kernels))

    def gated(each: TorchKernels, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return gated_norm(each, x, gate, _PlainNorm(weight, 1e-2))

    gate, grad = (random(tokens, heads * head_dim) for _ in range(2))
    yield case("gated_norm", gated, (x, gate, wide(head_dim)), grad, tolerance_of(kernels))
