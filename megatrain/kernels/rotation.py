"""The arithmetic of rotary position embeddings (RoPE), which training, its backward pass and decoding all share.

Channels turn in pairs. `model/rope.py` gives the angles.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)  # torch 2.11 hashes whatever compiled code calls, before it has its fields
class Rotation:
    """The rotary embedding of a micro-batch's T tokens."""

    cos: Tensor
    sin: Tensor
    """Both are [T, 1, rope_dim / 2]."""
    interleaved: bool
    """Whether a pair is two adjacent channels. Otherwise it is one channel from each half."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates x [T, heads, rope_dim] in FP32. Returns the first channels of all pairs, and then the second ones.

        That reorders interleaved channels. Queries and keys are reordered alike, so their dot products do not change.
        """
        if x.dtype == torch.float32:  # decoding pays for each call, even for one that converts nothing
            return self._turn(*_pairs(x, self.interleaved))
        first, second = self._turn(*_pairs(x.float(), self.interleaved))
        return first.to(x.dtype), second.to(x.dtype)

    def write(self, out: Tensor, x: Tensor) -> None:
        """Rotates x into `out`, with the channels in the same order as a call gives them. The two may be one tensor."""
        first, second = _pairs(out, False)
        rotated = self._turn(*_pairs(x.float(), self.interleaved))
        first.copy_(rotated[0])
        second.copy_(rotated[1])

    def write_gradient(self, out: Tensor, grad: Tensor) -> None:
        """The backward pass of `write`: it turns `grad` the other way, and puts the channels back in their order."""
        first, second = _pairs(out, self.interleaved)
        first_grad, second_grad = _pairs(grad.float(), False)
        rotated = self._turn(second_grad, first_grad)  # swapping a pair's channels reverses its rotation
        second.copy_(rotated[0])
        first.copy_(rotated[1])

    def _turn(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return (a * self.cos).sub_(b * self.sin), (b * self.cos).add_(a * self.sin)


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the first channel of each pair, and of the second."""
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    return first, second
