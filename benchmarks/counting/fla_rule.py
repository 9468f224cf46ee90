"""Stands in for fla-core's kernels of the delta rule, which need a GPU, and notes what they would cost.

The bytes are those of the tensors that fla-core 0.6.2 hands to its twelve launches on Hopper, each counted once, for
heads of 128 channels. They run at the memory's full rate here, so the real kernels take at least as long.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.delta_rule import CHUNK

from .costs import Cost
from .recorder import Recorder

LAUNCHES = 6
"""In each pass."""
FORWARD_BYTES, BACKWARD_BYTES = (66, 8), (95, 38)
"""For each element of the keys, and for each of the values."""


def fla_rule(
    recorder: Recorder, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The output; and if there is a first state, the last. Like fla, it takes contiguous inputs, with q and k as v."""
    inputs = (x.contiguous() for x in (q.to(v.dtype), k.to(v.dtype), v, g, beta))
    return _Rule.apply(recorder, state, *inputs)


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        ctx.recorder = recorder
        q, _, _, g, _ = inputs
        ctx.save_for_backward(*inputs, torch.empty_like(g), q.new_empty(2, *q.shape[:3], CHUNK))  # as fla does
        ctx.set_materialize_grads(False)
        _note(recorder, "delta rule", FORWARD_BYTES, *inputs[1:3])
        return torch.empty_like(inputs[2]), None if state is None else torch.empty_like(state)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[:-2]
        grad.contiguous()  # a copy, if one is needed, is counted
        _note(ctx.recorder, "delta rule backward", BACKWARD_BYTES, *inputs[1:3])
        return None, None, *map(torch.empty_like, inputs)


def _note(recorder: Recorder, name: str, bytes_each: tuple[int, int], k: Tensor, v: Tensor) -> None:
    moved = (bytes_each[0] * k.numel() + bytes_each[1] * v.numel()) / LAUNCHES
    for _ in range(LAUNCHES):
        recorder.note(Cost(name, "attention", moved, moved / recorder.rates.memory / 1e12, triton=True))
