"""The forward and backward passes around attention whose heads are projected out in groups.

`rotate_heads` is one pass that normalises each head, rotates its last channels in adjacent pairs, and leaves each group
of heads as a contiguous matrix. It is defined here in plain torch, and on the Triton back end goes to
`kernels/triton/head_rotation.py`. `grouped_linear` is a block-diagonal linear layer over those matrices: for each group
it runs the three GEMMs of `fused.py`, in the recipe's formats, with its rows of the weight.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, case_of, random_inputs
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import Gpu
from megatrain.kernels.operands import QuantizedTensor
from megatrain.kernels.rotation import Rotation
from megatrain.kernels.torch_private import function_output
from megatrain.precision.fused import SavedInput, _input_columns, _quantize, _quantize_input
from megatrain.precision.interfaces import LinearLayer


def _launches() -> Any:
    """The Triton back end's module. Only its use imports Triton, which may be missing."""
    from megatrain.kernels.triton import head_rotation

    return head_rotation


def rotate_heads(
    kernels: TorchKernels, x: Tensor, rotation: Rotation, eps: float | None = None, groups: int = 1
) -> Tensor:
    """From x [T, H, D] to [groups, T, H / groups, D]. Both passes compute in FP32, and round once."""
    if torch.is_grad_enabled():
        return _RotateHeads.apply(x, rotation.cos, rotation.sin, eps, groups, kernels)
    return _rotate_forward(kernels, x, rotation.cos, rotation.sin, eps, groups)[0]


class _RotateHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, groups: int, kernels: TorchKernels
    ) -> Tensor:
        out, rstd = _rotate_forward(kernels, x, cos, sin, eps, groups)
        out = function_output(out)
        ctx.save_for_backward(cos, sin, None if rstd is None else out, rstd)
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate_backward(ctx.kernels, grad, *ctx.saved_tensors), None, None, None, None, None


def _rotate_forward(
    kernels: TorchKernels, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, groups: int
) -> tuple[Tensor, Tensor | None]:
    """With `eps`, each head first gets an RMSNorm without weight, whose 1 / RMS [T, H, 1] is the second result."""
    if isinstance(kernels, Gpu):
        return _launches().launch_rotate_heads(x, cos, sin, eps, groups)
    wide, rstd = x.to(torch.float32, copy=True), None
    if eps is not None:
        rstd = wide.square().mean(2, keepdim=True).add_(eps).rsqrt_()
        wide.mul_(rstd)
    _turn_in_place(wide, cos, sin)
    return wide.to(x.dtype).unflatten(1, (groups, -1)).transpose(0, 1).contiguous(), rstd


def _rotate_backward(
    kernels: TorchKernels, grad: Tensor, cos: Tensor, sin: Tensor, out: Tensor | None, rstd: Tensor | None
) -> Tensor:
    """The gradient of x. A rotation keeps dot products, so the norm needs only the two results of forward."""
    if isinstance(kernels, Gpu):
        return _launches().launch_rotate_heads_backward(grad, cos, sin, out, rstd)
    wide = grad.transpose(0, 1).flatten(1, 2).to(torch.float32, copy=True)
    if out is not None and rstd is not None:
        normed = out.transpose(0, 1).flatten(1, 2).float()
        wide.sub_(normed * (wide * normed).mean(2, keepdim=True)).mul_(rstd)
    _turn_in_place(wide, cos, -sin)
    return wide.to(grad.dtype)


def _turn_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    rotary = x[..., -2 * cos.shape[2] :]
    rotary.copy_(torch.stack(Rotation(cos, sin, interleaved=True)(rotary), -1).flatten(2))


def head_rotation_cases(
    kernels: TorchKernels, device: torch.device, tokens: int, sizes: Sequence[int]
) -> Iterator[Case]:
    """Each pass as queries take it, with the norm; and as attention's output does, in groups."""
    (heads, dim, rope_dim), (random, _) = sizes, random_inputs(kernels, device)
    x, angle = random(tokens, heads, dim), random(tokens, 1, rope_dim // 2, dtype=torch.float32)
    cos, sin, moved = angle.cos(), angle.sin(), x.nbytes
    out, rstd = random(1, tokens, heads, dim), random(tokens, heads, 1, dtype=torch.float32)
    groups = heads if heads % 2 else 2
    by_group = random(groups, tokens, heads // groups, dim)
    yield case_of("rotate_heads (normed)", kernels, 2 * moved, _rotate_forward, x, cos, sin, 1e-6, 1)
    yield case_of("rotate_heads (grouped)", kernels, 2 * moved, _rotate_forward, x, cos, sin, None, groups)
    name = "rotate_heads_backward"
    yield case_of(f"{name} (normed)", kernels, 3 * moved, _rotate_backward, x[None], cos, sin, out, rstd)
    yield case_of(f"{name} (grouped)", kernels, 2 * moved, _rotate_backward, by_group, cos, sin, None, None)


def grouped_linear(x: Tensor, layer: LinearLayer) -> Tensor:
    """From x [G, T, K] to [T, G·N]. The layer's `experts` are its G groups, and its weight is [G·N, K]."""
    if torch.is_grad_enabled():
        return _GroupedLinear.apply(x, layer.weight, layer)
    return _forward(x, layer, backward=False, keeps_input=False)[0]


def _forward(x: Tensor, layer: LinearLayer, backward: bool, keeps_input: bool) -> tuple[Tensor, list[SavedInput]]:
    weight = layer.precision.working_copy(layer, backward and layer.gathered is None).rows
    outputs, kept = [], []
    for group, part in enumerate(x.unbind()):
        rows, saved = _quantize_input(layer, part, None, 0.0, None, keeps_input)
        outputs.append(layer.kernels.gemm(rows, _weight_of(weight, group), None))
        kept.append(saved)
    return torch.cat(outputs, 1), kept


def _weight_of(weights: QuantizedTensor | None, group: int) -> QuantizedTensor:
    assert weights is not None
    one = slice(group, group + 1)
    scale = None if weights.scale is None else weights.scale[one]
    return QuantizedTensor(
        weights.data[one], scale, weights.format, weights.by_columns, weights.decoded, weights.matrices[one]
    )


class _GroupedLinear(torch.autograd.Function):
    """`weight` is an argument only so that autograd knows of it. The GEMMs read the layer's working copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: LinearLayer) -> Tensor:
        y, kept = _forward(x, layer, True, weight.requires_grad)
        ctx.save_for_backward(*(tensor for saved in kept for tensor in saved))
        ctx.layer, ctx.weight = layer, weight
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, saved, kernels = ctx.layer, ctx.saved_tensors, ctx.layer.kernels
        needs_dgrad, needs_wgrad = ctx.needs_input_grad[0], ctx.needs_input_grad[1]
        by_group = y_grad.unflatten(1, (layer.experts, -1)).transpose(0, 1).contiguous()
        grads = [_quantize(layer, part, True, needs_dgrad, needs_wgrad) for part in by_group.unbind()]
        x_grad = weight_grad = None
        if needs_dgrad:
            weight = layer.precision.working_copy(layer, backward=True).columns
            parts = [kernels.gemm(grad.rows, _weight_of(weight, i), None, True) for i, grad in enumerate(grads)]
            x_grad = torch.stack(parts)
        if needs_wgrad:
            inputs = [_input_columns(layer, saved[2 * i : 2 * i + 2], None, None) for i in range(layer.experts)]
            operands = [(grad.columns, columns) for grad, columns in zip(grads, inputs, strict=True)]

            def wgrad(out: Tensor, accumulate: bool) -> None:
                for i, (grad_columns, columns) in enumerate(operands):
                    kernels.weight_gradient(layer.by_expert(out)[i : i + 1], grad_columns, columns, None, accumulate)

            weight_grad = layer.precision.deliver_gradient(ctx.weight, wgrad)
        return x_grad, weight_grad, None
