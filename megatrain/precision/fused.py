"""The forward and backward passes of a linear layer and of a SwiGLU MLP, dense or routed.

A linear layer with input x [T, K] and weight W [N, K] costs three GEMMs. The block sizes are those of the `fp8` recipe:

    GEMM      Computes                    Sums over   Left operand               Right operand
    forward   y  [T, N] = x    @ W.T      K           x in row tiles, 1 × 128    W in blocks, 128 × 128
    dgrad     dx [T, K] = dy   @ W        N           dy in row tiles            W in the same blocks
    wgrad     dW [N, K] = dy.T @ x        T           dy in column tiles         x in column tiles, 128 × 1

Tensor cores multiply bare codes, so a scale can only be applied to a finished partial sum. The values that share a
scale must therefore lie along the dimension that is summed over. Forward and dgrad sum along a token's row, and wgrad
sums down the columns, over tokens. So x and dy are each quantised twice, while a weight's square blocks serve both of
its GEMMs. y and dx come out in BF16, and dW in FP32. An unquantised recipe takes the same path, without scales.

An MLP is two such layers with SwiGLU between them. Routed experts are the same MLP on rows that are sorted by expert:
`permute` copies each token to its experts' rows, each GEMM is grouped, SwiGLU also applies the routing weight, and
`combine` sums each token's rows. Any other `Activation` takes SwiGLU's place in the same kernels.

Backward keeps as little as gives x's column tiles: those tiles themselves; or, after a fused RMSNorm, the norm's input,
which its own gradient needs anyway; or, for experts, each token's row tiles, once. An MLP also keeps [gate, up],
quantised, and recomputes SwiGLU. No weight is saved: sharding may have freed it, so backward asks the layer again.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.weights import WgradOperands
from megatrain.kernels.groups import Groups, HostGroups
from megatrain.kernels.operands import Operand, QuantizedTensor
from megatrain.kernels.torch_private import function_output
from megatrain.precision.interfaces import LinearLayer, NormLayer
from megatrain.precision.transfer import Handover

SavedInput = tuple[Any, Any]
"""What backward keeps of a layer's input: (x, 1 / RMS) after a fused norm, and otherwise (codes, scales)."""


class FusedLayers:
    """Runs whole layers on our kernels. Another back end overrides any of these, and is set as `Precision.layers`."""

    takes_experts = False
    """Set by a back end that runs the experts itself, and so needs tokens from other ranks as plain tensors."""

    def norm(self, kernels: TorchKernels, x: Tensor, norm: NormLayer) -> Tensor:
        """See `rms_norm`."""
        return rms_norm(kernels, x, norm)

    def linear(self, x: Tensor, layer: LinearLayer, norm: NormLayer | None) -> Tensor:
        """norm(x) @ weight.T, for x [T, K]."""
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        if torch.is_grad_enabled():
            return _apply_with_norm(_LinearFunction, norm, x, gain, layer.weight, layer, eps)
        rows, _ = _quantize_input(layer, x, gain, eps, None, False)
        return _forward_gemm(layer, rows, None, False)

    def quantize_once(self, x: Tensor, layer: LinearLayer) -> Operand | None:
        """The `tiles` of x [T, d] for a dense MLP that starts with `layer`, and for experts; None if they need none."""
        kernels = layer.kernels
        if not kernels.quantized:
            return None
        return kernels.cast(x.detach(), kernels.recipe.activations, True, torch.is_grad_enabled())

    def mlp(
        self, x: Tensor, gate_up: LinearLayer, down: LinearLayer, norm: NormLayer | None, tiles: Operand | None = None
    ) -> Tensor:
        """The SwiGLU MLP of norm(x), for x [T, d]. Without a norm, `tiles` may have x from `quantize_once`."""
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        if torch.is_grad_enabled():
            return _apply_with_norm(
                _Mlp, norm, x, gain, None, gate_up.weight, down.weight, gate_up, down, eps, None, tiles
            )
        return _mlp_forward(x, gain, None, gate_up, down, eps, None, tiles, False)[0]

    def experts(
        self,
        x: Tensor | Handover,
        expert_ids: Tensor,
        routing_weights: Tensor,
        gate_up: LinearLayer,
        down: LinearLayer,
        assignments: int,
        tiles: Operand | None = None,
    ) -> Tensor:
        """See `routed_experts`."""
        backward = torch.is_grad_enabled()
        groups = gate_up.kernels.group(expert_ids, gate_up.experts, assignments, backward)
        if backward:
            return _Mlp.apply(
                x, None, routing_weights, gate_up.weight, down.weight, gate_up, down, 0.0, groups, tiles, False
            )
        return _mlp_forward(x, None, routing_weights, gate_up, down, 0.0, groups, tiles, False)[0]


def rms_norm(kernels: TorchKernels, x: Tensor, norm: NormLayer) -> Tensor:
    """RMSNorm of x [T, d] by itself, on unquantised `kernels`."""
    if torch.is_grad_enabled():
        return _apply_with_norm(_Norm, norm, x, norm.weight, norm.eps, kernels)
    return kernels.norm(x, norm.weight, norm.eps)[0].data


def quantize_gradient_once(dense: Tensor, routed: Tensor) -> None:
    """Says that these outputs of a dense MLP and of routed experts are summed, and so will get the same gradient.

    Backward reaches the experts first, and they leave the gradient's tiles for the dense MLP. Nothing changes unless
    both outputs come straight from `_Mlp`, in the same formats.
    """
    first: Any = routed.grad_fn
    second: Any = dense.grad_fn
    are_mlps = hasattr(first, "next_reader") and hasattr(second, "next_reader")
    if are_mlps and first.down.kernels is second.down.kernels and first.down.kernels.quantized:
        first.next_reader = second


def _apply_with_norm(function: Any, norm: NormLayer | None, x: Tensor, *arguments: Any) -> Tensor:
    """Applies a Function that begins with `norm`. If x is the norm's residual stream, the Function passes it on too."""
    if norm is None or norm.stream is not x:
        return function.apply(x, *arguments, False)
    y, norm.stream = function.apply(x, *arguments, True)
    return y


# The three GEMMs


def _forward_gemm(layer: LinearLayer, x: QuantizedTensor, groups: Groups | HostGroups | None, backward: bool) -> Tensor:
    # One cast of a master serves both GEMMs. Gathered codes need no cast, and ZeRO 3 drops them before backward.
    weight = layer.precision.working_copy(layer, backward and layer.gathered is None).rows
    assert weight is not None
    return layer.kernels.gemm(x, weight, groups)


def _dgrad(layer: LinearLayer, grad: Operand, groups: Groups | None) -> Tensor:
    weight = layer.precision.working_copy(layer, backward=True).columns
    assert weight is not None and grad.rows is not None
    return layer.kernels.gemm(grad.rows, weight, groups, transposed=True)


def _wgrad(
    layer: LinearLayer, weight: Tensor, grad: Operand, x: QuantizedTensor, groups: Groups | None
) -> Tensor | None:
    """Gives what autograd gets. The GEMM may add straight into `weight.grad`, or be queued to run later."""
    grad_columns = grad.columns  # a queued GEMM must not keep the row tiles alive
    assert grad_columns is not None

    def wgrad(out: Tensor, accumulate: bool) -> None:
        if groups is None or torch.compiler.is_compiling() or layer.wgrad_queue is None:
            layer.kernels.weight_gradient(layer.by_expert(out), grad_columns, x, groups, accumulate)
        else:
            part = WgradOperands(grad_columns, x, groups)
            layer.wgrad_queue.add(layer.kernels, layer.by_expert(out), part, accumulate)

    return layer.precision.deliver_gradient(weight, wgrad, routed=groups is not None)


# Their operands


def _quantize(
    layer: LinearLayer, x: Tensor | Handover, is_gradient: bool, rows: bool, columns: bool, tiles: Operand | None = None
) -> Operand:
    """An input or a gradient in the tilings asked for, unless `tiles` has them. From another rank come row tiles."""
    if isinstance(x, Handover):
        return Operand(x.take(), None)
    recipe, watched = layer.kernels.recipe, layer.precision.watches(layer, backward=is_gradient)
    format = recipe.gradients if is_gradient else recipe.activations
    operand = layer.kernels.cast(x, format, rows or watched, columns) if tiles is None else tiles
    if watched:
        assert operand.rows is not None
        layer.precision.count_underflow(layer, x, operand.rows)
    return operand


def _quantize_input(
    layer: LinearLayer,
    x: Tensor | Handover,
    gain: Tensor | None,
    eps: float,
    groups: Groups | HostGroups | None,
    backward: bool,
    tiles: Operand | None = None,
) -> tuple[QuantizedTensor, SavedInput]:
    """Row tiles of norm(x) for the forward GEMM, and the least from which `_input_columns` can give column tiles."""
    kernels = layer.kernels
    if gain is not None:  # the norm's own gradient needs x, so nothing else is kept
        assert isinstance(x, Tensor)
        normed, rstd = kernels.norm(x, gain, eps)
        if layer.precision.watches(layer, backward=False):
            layer.precision.count_underflow(layer, layer.precision.plain_kernels.norm(x, gain, eps)[0].data, normed)
        return normed, (x, rstd)
    rows, kept = _quantize(layer, x, is_gradient=False, rows=True, columns=backward and groups is None, tiles=tiles)
    if groups is not None:  # each token is quantised and kept once, however many experts it visits
        assert rows is not None
        kept = rows
        rows = kernels.permute(kept, groups).rows
    assert rows is not None
    if not backward:
        return rows, (None, None)
    assert kept is not None
    kept = kernels.keep(kept)
    return rows, (kept.data, kept.scale)


def _input_columns(
    layer: LinearLayer, saved: SavedInput, gain: Tensor | None, groups: Groups | None
) -> QuantizedTensor:
    """Column tiles of the layer's input, for wgrad."""
    kernels = layer.kernels
    if gain is not None:
        x, rstd = saved
        return kernels.norm_columns(x, gain, rstd)
    codes, scale = saved
    if groups is None:
        return QuantizedTensor(codes, scale, kernels.recipe.activations, by_columns=True)
    columns = kernels.permute(QuantizedTensor(codes, scale, kernels.recipe.activations), groups, False, True).columns
    assert columns is not None
    return columns


def _input_gradients(
    layer: LinearLayer,
    grad: Operand,
    saved: SavedInput,
    gain: Tensor | None,
    groups: Groups | None,
    residual_grad: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """dgrad, then back through `_quantize_input`: the gradients of x and of the norm's gain."""
    x_grad = _dgrad(layer, grad, groups)
    if gain is not None:
        x, rstd = saved
        return layer.kernels.norm_backward(x_grad, x, gain, rstd, residual_grad)
    if groups is not None:
        x_grad = layer.kernels.combine(x_grad, groups)
    return x_grad, None


# The passes


def _mlp_forward(
    x: Tensor | Handover,
    gain: Tensor | None,
    routing_weights: Tensor | None,
    gate_up: LinearLayer,
    down: LinearLayer,
    eps: float,
    groups: Groups | HostGroups | None,
    tiles: Operand | None,
    backward: bool,
) -> tuple[Tensor, SavedInput, QuantizedTensor | None]:
    """The MLP's output, and what backward keeps of x and of h = [gate, up]."""
    precision, kernels = down.precision, down.kernels
    rows, saved = _quantize_input(gate_up, x, gain, eps, groups, backward, tiles)
    h = _forward_gemm(gate_up, rows, groups, backward)
    rows, kept = kernels.swiglu(h, routing_weights, groups, backward, gate_up.activation)
    if precision.watches(down, backward=False):
        exact = precision.plain_kernels.swiglu(h, routing_weights, groups, False, gate_up.activation)[0]
        precision.count_underflow(down, exact.data, rows, _live_rows(groups))
    del h
    y = _forward_gemm(down, rows, groups, backward)
    if groups is not None:
        y = kernels.combine(y, groups)
    if isinstance(x, Handover):
        x.put(y)
        y = y.new_empty(0)
    return y, saved, kept


def _shared_gradient_tiles(ctx: Any, y_grad: Tensor) -> Operand | None:
    """The tiles of an `_Mlp`'s gradient, if it shares them with another. See `quantize_gradient_once`."""
    if ctx.next_reader is not None:
        kernels, down_trains = ctx.down.kernels, ctx.next_reader.needs_input_grad[4]
        tiles = kernels.cast(y_grad, kernels.recipe.gradients, True, down_trains)
        ctx.next_reader.left_tiles = y_grad, tiles
        return tiles
    if ctx.left_tiles is None:
        return None
    (source, tiles), ctx.left_tiles = ctx.left_tiles, None
    return tiles if source is y_grad else None  # a hook may have replaced one of the two gradients


def _live_rows(groups: Groups | HostGroups | None) -> Tensor | None:
    """Which sorted rows are not padding, if there is any."""
    return groups.slot_of_row >= 0 if isinstance(groups, Groups) else None


def _outputs(y: Tensor, x: Tensor | Handover, passes_on_x: bool) -> Any:
    """What a Function returns: y, and with it the residual stream x if `_apply_with_norm` asks for that."""
    return (y, x) if passes_on_x else function_output(y)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, kernels: TorchKernels, passes_on_x: bool) -> Any:
        y, rstd = kernels.norm(x, gain, eps)
        ctx.save_for_backward(x, gain, rstd)
        ctx.kernels = kernels
        return _outputs(y.data, x, passes_on_x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.norm_backward(grad, *ctx.saved_tensors, residual_grad), None, None, None


class _LinearFunction(torch.autograd.Function):
    """`weight` is an argument only so that autograd knows of it. The GEMMs read the layer's working copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor | None, weight: Tensor, layer: LinearLayer, eps: float, passes_on_x: bool
    ) -> Any:
        rows, saved = _quantize_input(layer, x, gain, eps, None, weight.requires_grad)
        ctx.save_for_backward(gain, *saved)
        ctx.layer, ctx.weight = layer, weight
        return _outputs(_forward_gemm(layer, rows, None, True), x, passes_on_x)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor, residual_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        gain, *saved = ctx.saved_tensors
        needs_dgrad = ctx.needs_input_grad[0] or ctx.needs_input_grad[1]
        needs_wgrad = ctx.needs_input_grad[2]
        grad = _quantize(layer, y_grad, is_gradient=True, rows=needs_dgrad, columns=needs_wgrad)
        x_grad = gain_grad = weight_grad = None
        if needs_dgrad:
            x_grad, gain_grad = _input_gradients(layer, grad, saved, gain, None, residual_grad)
        if needs_wgrad:
            weight_grad = _wgrad(layer, ctx.weight, grad, _input_columns(layer, saved, gain, None), None)
        return x_grad, gain_grad, weight_grad, None, None, None


class _Mlp(torch.autograd.Function):
    """A dense MLP, which may have a norm's `gain`; or routed experts, which have `routing_weights` and `groups`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | Handover,
        gain: Tensor | None,
        routing_weights: Tensor | None,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        gate_up: LinearLayer,
        down: LinearLayer,
        eps: float,
        groups: Groups | None,
        tiles: Operand | None,
        passes_on_x: bool,
    ) -> Any:
        y, saved, h = _mlp_forward(x, gain, routing_weights, gate_up, down, eps, groups, tiles, True)
        assert h is not None
        ctx.save_for_backward(gain, routing_weights, h.data, h.scale, *saved, *(groups or ()))
        ctx.gate_up, ctx.gate_up_weight = gate_up, gate_up_weight
        ctx.down, ctx.down_weight = down, down_weight
        ctx.handover = x if isinstance(x, Handover) else None
        ctx.next_reader = ctx.left_tiles = None
        return _outputs(y, x, passes_on_x)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor, residual_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        gate_up, down, handover = ctx.gate_up, ctx.down, ctx.handover
        precision, kernels, activation = down.precision, down.kernels, gate_up.activation
        gain, routing_weights, h_data, h_scale, x_data, x_scale, *layout = ctx.saved_tensors
        h, saved = QuantizedTensor(h_data, h_scale, kernels.recipe.activations), (x_data, x_scale)
        groups = Groups(*layout) if layout else None
        needs_dgrad = ctx.needs_input_grad[0] or ctx.needs_input_grad[1] or handover is not None
        gate_up_trains, down_trains = ctx.needs_input_grad[3], ctx.needs_input_grad[4]
        x_grad = gain_grad = gate_up_grad = down_grad = None

        source = y_grad if handover is None else handover
        columns_now = down_trains and groups is None  # those of sorted rows come from `permute`
        tiles = _shared_gradient_tiles(ctx, y_grad)
        grad = _quantize(down, source, is_gradient=True, rows=True, columns=columns_now, tiles=tiles)
        del tiles
        if groups is not None:
            grad = kernels.permute(grad.rows, groups, True, down_trains)
        hidden_grad = _dgrad(down, grad, groups)
        h_grad, hidden, routing_grad = kernels.swiglu_backward(hidden_grad, h, routing_weights, groups, activation)
        if precision.watches(gate_up, backward=True):
            exact = precision.plain_kernels.swiglu_backward(hidden_grad, h, routing_weights, groups, activation)[0]
            precision.count_underflow(gate_up, exact.rows.data, h_grad.rows, _live_rows(groups))
        if down_trains:
            down_grad = _wgrad(down, ctx.down_weight, grad, hidden, groups)
        del grad, hidden_grad, hidden

        if gate_up_trains:
            columns = _input_columns(gate_up, saved, gain, groups)
            gate_up_grad = _wgrad(gate_up, ctx.gate_up_weight, h_grad, columns, groups)
            del columns
        if needs_dgrad:
            x_grad, gain_grad = _input_gradients(gate_up, h_grad, saved, gain, groups, residual_grad)
        if handover is not None:
            handover.put(x_grad)
            x_grad = None
        return x_grad, gain_grad, routing_grad, gate_up_grad, down_grad, None, None, None, None, None, None
