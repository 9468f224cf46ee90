"""Makes the random inputs on which the kernels for the GEMMs, casts, norms and SwiGLU are checked and timed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.cases.case import Case, random_inputs, tolerance_of
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.groups import Groups, sort_by_expert
from megatrain.kernels.operands import QuantizedTensor
from megatrain.quant import pack_mxfp4
from megatrain.recipes import FP8_BLOCKS, MXFP4
from megatrain.spec.activation import SWIGLU, Activation
from megatrain.spec.sizes import TILE


def linear_cases(
    kernels: TorchKernels,
    device: torch.device,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    ragged: bool,
    activation: Activation = SWIGLU,
    latent: int | None = None,
) -> Iterator[Case]:
    """The cases of an MLP hidden → 2 * width → hidden, dense and routed. Routed tokens may have a `latent` width.

    `ragged` routing is skewed, leaves the first expert empty and some slots unused; otherwise it is uniform.
    """
    random, generator = random_inputs(kernels, device)
    draw = torch.rand(tokens, top_k, device=device, generator=generator)
    if ragged:
        skewed = (draw.sqrt() * experts).long().clamp(1, None).clamp_max(experts - 1)
        expert_ids = torch.where(draw < 0.05, -1, skewed)
    else:
        expert_ids = (draw * experts).long().clamp_max(experts - 1)
    groups = sort_by_expert(expert_ids, experts, expert_ids.numel(), TILE)

    yield from _norm_cases(kernels, random, tokens, hidden)
    yield from _mlp_cases(kernels, random, None, tokens, hidden, width, 1, activation)
    yield from _mlp_cases(kernels, random, groups, tokens, latent or hidden, width, experts, activation)
    if kernels.quantized:  # an unquantised dense wgrad goes to cuBLAS, whole
        yield _sum_parts_case(kernels, random, hidden, width)


def _sum_parts_case(kernels: TorchKernels, random: Callable[..., Tensor], hidden: int, width: int) -> Case:
    """A small weight's gradient from three parts of the tokens, written and then added."""
    by_part = random(3, min(width, TILE), hidden, dtype=torch.float32)

    def written_and_added(k: TorchKernels) -> tuple[Tensor, Tensor]:
        written, added = torch.empty_like(by_part[:1]), by_part[:1].clone()
        k.sum_parts(written, by_part, False)
        k.sum_parts(added, by_part, True)
        return written, added

    return Case("sum_parts", kernels, written_and_added, 0.0, 0, 11 * by_part[0].nbytes)


def _norm_cases(kernels: TorchKernels, random: Callable[..., Tensor], tokens: int, hidden: int) -> Iterator[Case]:
    x, grad, gain = random(tokens, hidden), random(tokens, hidden), random(hidden, dtype=torch.float32)
    rstd = random(tokens, dtype=torch.float32).abs()[:, None]
    close, rounded = tolerance_of(kernels), tolerance_of(kernels, quantizes=True)
    moved = x.nbytes + x.numel() * kernels.recipe.activations.bits // 8
    yield Case("norm", kernels, lambda k: k.norm(x, gain, 1e-6), rounded, 0, moved)
    yield Case("norm_columns", kernels, lambda k: k.norm_columns(x, gain, rstd), rounded, 0, moved)
    yield Case("norm_backward", kernels, lambda k: k.norm_backward(grad, x, gain, rstd), close, 0, 3 * x.nbytes)

    other = random(tokens, hidden)

    def with_residual(k: TorchKernels) -> tuple[Tensor, Tensor]:
        return k.norm_backward(grad, x, gain, rstd, other)

    more_grads = random(tokens, hidden), random(tokens, hidden)

    def with_three_readers(k: TorchKernels) -> tuple[Tensor, Tensor]:
        return k.norm_backward(grad, x, gain, rstd, other, more_grads)

    def add_residual(k: TorchKernels) -> Tensor:
        return k.add_residual(x, grad, other)[0]

    yield Case("norm_backward, with the residual's", kernels, with_residual, close, 0, 4 * x.nbytes)
    yield Case("norm_backward, for three readers", kernels, with_three_readers, close, 0, 6 * x.nbytes)
    yield Case("add_residual", kernels, add_residual, 0.0, 0, 4 * x.nbytes)

    plain = replace(kernels, recipe=kernels.recipe.unquantized)  # a router reads this norm, so it is never quantised
    yield Case("add_and_norm", plain, lambda k: k.add_and_norm(x, other, gain, 1e-6), close, 0, 4 * x.nbytes)


def _mlp_cases(
    kernels: TorchKernels,
    random: Callable[..., Tensor],
    groups: Groups | None,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
    activation: Activation,
) -> Iterator[Case]:
    """In the order of a forward and a backward pass. Each case's inputs are the back end's own earlier results."""
    recipe, quantized = kernels.recipe, kernels.quantized
    close, rounded = tolerance_of(kernels), tolerance_of(kernels, quantizes=True)
    slots = tokens if groups is None else groups.row_of_slot.numel()
    # The bytes of one column: unquantised, and as a GEMM's operand.
    wide, narrow = slots * kernels.dtype.itemsize, slots * recipe.activations.bits // 8

    def case(name: str, call: Callable[[TorchKernels], Any], tolerance: float, moved: int = 0) -> Case:
        flops = 0 if moved else 2 * slots * hidden * 2 * width
        return Case(name if groups is None else f"{name} (experts)", kernels, call, tolerance, flops, moved, groups)

    source = random(tokens, hidden)
    master = random(experts, 2 * width, hidden, dtype=torch.float32) / math.sqrt(hidden)
    x: Any = kernels.cast(source, recipe.activations, True, groups is None)
    token_rows = x.rows
    if groups is not None:
        x = kernels.permute(token_rows, groups, True, True)
        moved = hidden * narrow * (3 if quantized else 2)
        yield case("permute", lambda k: k.permute(token_rows, groups, True, True), 0.0, moved)
        if quantized:
            yield case("permute, rows only", lambda k: k.permute(token_rows, groups), 0.0, hidden * (narrow + tokens))
    elif quantized:
        yield case("cast", lambda k: k.cast(source, recipe.activations, True, True), 0.0, hidden * (wide + 2 * narrow))
        yield case("cast, rows only", lambda k: k.cast(source, recipe.activations), 0.0, hidden * (wide + narrow))
        codes = kernels.keep(token_rows)
        yield case("dequantize", lambda k: k.dequantize(codes), 0.0, hidden * (wide + narrow))
    if quantized:
        yield case("cast_weight", lambda k: k.cast_weight(master, True), 0.0, 6 * master.numel())
    if recipe.weights == FP8_BLOCKS and kernels.power_of_two and groups is not None:  # a run may go on to QAT
        qat = replace(recipe, expert_weights=MXFP4)

        def through_fp4(k: TorchKernels) -> Any:
            return replace(k, recipe=qat).cast_weight(master, True, routed=True)

        yield case("cast_weight through FP4", through_fp4, 0.0, 6 * master.numel())

    weight: Any = kernels.cast_weight(master, True)
    yield case("gemm", lambda k: k.gemm(x.rows, weight.rows, groups), close)
    if groups is not None:
        packed = QuantizedTensor(*pack_mxfp4(master), MXFP4)
        yield case("packed_gemm", lambda k: k.packed_gemm(x.rows, packed, groups), close)

    h = kernels.gemm(x.rows, weight.rows, groups)
    if bound := activation.gate_bound:  # so that values lie on both sides of it
        h = h * (bound / 2)
    routing_weights = None if groups is None else random(*groups.row_of_slot.shape, dtype=torch.float32)
    moved = width * (2 * wide + narrow * (3 if quantized else 1))
    yield case("swiglu", lambda k: k.swiglu(h, routing_weights, groups, True, activation), rounded, moved)

    kept: Any = kernels.swiglu(h, routing_weights, groups, True, activation)[1]
    grad = random(len(h), width)
    moved = width * (wide + narrow * (7 if quantized else 5))
    inputs = grad, kept, routing_weights, groups, activation
    yield case("swiglu_backward", lambda k: k.swiglu_backward(*inputs), rounded, moved)

    h_grad: Any = kernels.swiglu_backward(*inputs)[0]
    yield case("gemm, transposed", lambda k: k.gemm(h_grad.rows, weight.columns, groups, True), close)

    def weight_gradient(k: TorchKernels, out: Tensor, accumulate: bool) -> Tensor:
        k.weight_gradient(out, h_grad.columns, x.columns, groups, accumulate)
        return out

    yield case("weight_gradient", lambda k: weight_gradient(k, torch.empty_like(master), False), close)
    so_far = master * math.sqrt(hidden * slots / experts)  # as large as what is added, so that losing either shows
    added = case("weight_gradient, accumulated", lambda k: weight_gradient(k, so_far.clone(), True), close)
    yield replace(added, timed_call=lambda k: weight_gradient(k, so_far, True))

    if groups is not None:
        y = random(len(h), hidden)
        yield case("combine", lambda k: k.combine(y, groups), close, hidden * (wide + wide * tokens // max(1, slots)))
