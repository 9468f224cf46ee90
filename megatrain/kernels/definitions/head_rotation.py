"""One pass over attention's heads that normalises each, rotates its last channels, and sorts the heads into groups.

The rotary channels turn in adjacent pairs, and stay in their places. With G groups, x [T, H, D] becomes
[G, T, H / G, D], so that each group is a contiguous matrix for a GEMM of its own.
"""

import torch
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.rotation import Rotation


class HeadRotationDefinitions(LinearDefinitions):
    """Both passes compute in FP32, and round once."""

    def rotate_heads(
        self, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, groups: int
    ) -> tuple[Tensor, Tensor | None]:
        """With `eps`, each head first gets an RMSNorm without weight, whose 1 / RMS [T, H, 1] is the second result."""
        wide, rstd = x.to(torch.float32, copy=True), None
        if eps is not None:
            rstd = wide.square().mean(2, keepdim=True).add_(eps).rsqrt_()
            wide.mul_(rstd)
        _turn_in_place(wide, cos, sin)
        return wide.to(x.dtype).unflatten(1, (groups, -1)).transpose(0, 1).contiguous(), rstd

    def rotate_heads_backward(
        self, grad: Tensor, cos: Tensor, sin: Tensor, out: Tensor | None, rstd: Tensor | None
    ) -> Tensor:
        """The gradient of x. A rotation keeps dot products, so the norm needs only the two results of forward."""
        wide = grad.transpose(0, 1).flatten(1, 2).to(torch.float32, copy=True)
        if out is not None and rstd is not None:
            normed = out.transpose(0, 1).flatten(1, 2).float()
            wide.sub_(normed * (wide * normed).mean(2, keepdim=True)).mul_(rstd)
        _turn_in_place(wide, cos, -sin)
        return wide.to(grad.dtype)


def _turn_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    rotary = x[..., -2 * cos.shape[2] :]
    rotary.copy_(torch.stack(Rotation(cos, sin, interleaved=True)(rotary), -1).flatten(2))
