"""The operations of the linear layers and the MLPs, each defined once in plain torch.

`precision/fused.py` composes them into forward and backward passes. The other subjects build on this class, which holds
the recipe and knows how to quantise.

Decoding on a CPU runs these same definitions, and is bound by the number of torch calls rather than by arithmetic. So
the forward operations skip a conversion that would change nothing, and take `HostGroups`. No such shortcut changes a
result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.errors import UserError
from megatrain.kernels.activations import (
    clamp_edge,
    gate_backward,
    gate_factor,
    marked_for_saving,
    up_backward,
    up_factor,
)
from megatrain.kernels.emulation import encode_rows, round_to_fp4, round_to_fp8, to_codes, values_of
from megatrain.kernels.groups import Groups, HostGroups, rows_by_expert, sort_by_expert, sort_on_host, spans
from megatrain.kernels.matmul import compute_dtype, matmul_into, spare_rows
from megatrain.kernels.operands import Operand, QuantizedTensor, tiles_in, torch_dtype
from megatrain.kernels.support import torch_lacks
from megatrain.kernels.torch_private import is_traced
from megatrain.recipes import MXFP4, Format, Recipe
from megatrain.spec.activation import SWIGLU, Activation
from megatrain.spec.sizes import ELEMENTS_AT_ONCE, TILE

MOST_TOKENS_SORTED_ON_HOST = 512


@dataclass(frozen=True)
class LinearDefinitions:
    """The operations, in the formats of one recipe. A recipe with a format that they lack is refused."""

    recipe: Recipe
    power_of_two: bool = True
    """Whether FP32 scales are rounded up to a power of two."""
    dtype: torch.dtype = field(init=False)
    """Of unquantised activations."""
    quantized: bool = field(init=False)
    """Whether the GEMMs' operands have scales."""
    qat: bool = field(init=False)
    """Whether routed experts' weights go through MXFP4."""

    def __post_init__(self) -> None:
        if lacking := self.lacks():
            raise UserError(f"precision.recipe={self.recipe.name} cannot run: the kernels have no {lacking}")
        # These are read at every operation, also by traced code, so they are plain attributes.
        object.__setattr__(self, "dtype", torch_dtype(self.recipe.dtype.element))
        object.__setattr__(self, "quantized", self.recipe.quantized)
        object.__setattr__(self, "qat", self.recipe.qat)
        object.__setattr__(self, "power_of_two", self.power_of_two or self.recipe.microscaled)

    def lacks(self) -> str | None:
        """The part of the recipe that this back end does not implement, if any."""
        return torch_lacks(self.recipe)

    def describe(self, device: torch.device) -> str:
        """The back end's name, for the log."""
        return "torch back end, FP8 emulated" if self.quantized else "torch back end"

    def compilations(self) -> int:
        """How many kernels this process has had to compile or load. A timing during which it grew says nothing."""
        return 0

    # Quantising

    def cast(self, x: Tensor, format: Format, rows: bool = True, columns: bool = False) -> Operand:
        """Quantises x [M, K] into row tiles, column tiles or both. An unquantised format leaves x as it is."""
        if format.block is None:
            plain = QuantizedTensor(x, None, format)
            return Operand(plain if rows else None, plain if columns else None)
        return Operand(*_in_chunks(lambda part: self._round_both(part, format, rows, columns), x))

    def cast_weight(self, weight: Tensor, backward: bool, routed: bool = False) -> Operand:
        """The working copy of FP32 weights [E, N, K]: `rows` for the forward GEMM, and `columns` for dgrad.

        Under QAT, `routed` experts are rounded to MXFP4 first, and FP8 holds those values exactly. Without `backward`,
        `columns` may be None.
        """
        format = self.recipe.weights
        if not self.quantized:
            rows = QuantizedTensor(weight.to(self.dtype), None, format)
        else:
            parts = weight.split(_rows_at_once(weight, weight.shape[1] * weight.shape[2]))
            if routed and self.qat:
                rows = _concatenate([self._narrow(round_to_fp4(part)) for part in parts])
            else:
                rows = _concatenate([self._round(part, format) for part in parts])
        if not backward:  # decoding multiplies by one token at a time, and cannot afford to widen the weight for each
            rows = _with_data(rows, rows.data.to(compute_dtype(rows.data)))
        if format.is_square:
            return Operand(rows, rows)
        if not backward:
            return Operand(rows, None)
        return Operand(rows, _concatenate([self._round(part, format, by_columns=True) for part in parts]))

    def for_decoding(self, weight: QuantizedTensor) -> QuantizedTensor:
        """A working copy that will never change, with its `matrices` if `gemm` can multiply by them as they are."""
        if weight.scale is None and weight.data.dtype == self.dtype:
            return weight._replace(matrices=weight.data.mT.unbind())
        return weight

    def keep(self, x: QuantizedTensor) -> QuantizedTensor:
        """x in the form that is saved for backward or sent to another rank: as codes, if it is quantised."""
        return to_codes(x)

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        """The values of row tiles [M, K], in the dtype of unquantised activations."""
        return values_of(x).to(self.dtype)

    # RMSNorm

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> tuple[QuantizedTensor, Tensor]:
        """Row tiles of RMSNorm(x) for x [M, K], computed in FP32 and rounded to x's dtype; and 1 / RMS, [M, 1]."""
        is_fp32 = x.dtype == torch.float32
        wide = x if is_fp32 else x.float()
        sum_of_squares = torch.linalg.vector_norm(wide, 2, 1, True).square_()
        if x.is_cpu and not is_traced(x):  # the same two roundings, in one call that converts no Python number
            floor, width = _norm_constants(eps, x.shape[1], wide.dtype)
            rstd = floor.addcdiv(sum_of_squares, width).rsqrt_()
        else:
            rstd = sum_of_squares.div_(x.shape[1]).add_(eps).rsqrt_()
        y = x.mul(rstd).mul_(gain) if is_fp32 else wide.mul_(rstd).mul_(gain).to(x.dtype)
        format = self.recipe.activations
        return self._round(y, format) if self.quantized else QuantizedTensor(y, None, format), rstd

    def norm_columns(self, x: Tensor, gain: Tensor, rstd: Tensor) -> QuantizedTensor:
        """Column tiles of RMSNorm(x), recomputed for wgrad."""
        y = x.to(torch.float32, copy=True).mul_(rstd).mul_(gain).to(self.dtype)
        return self._round(y, self.recipe.activations, by_columns=True)

    def norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        gain: Tensor,
        rstd: Tensor,
        residual_grad: Tensor | None = None,
        more_grads: Sequence[Tensor] = (),
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the gain, from that of RMSNorm(x).

        `residual_grad` is what reaches x around the norm. It is added to x's rounded gradient, as autograd would do.
        `more_grads` has up to two further gradients of RMSNorm(x), which are added to `grad` in that way too.
        """
        for more in more_grads:
            grad = grad + more
        grad = grad.to(torch.float32, copy=True)
        normalised = x.to(torch.float32, copy=True).mul_(rstd)
        gain_grad_by_row = grad * normalised
        through_rms = (gain_grad_by_row @ gain.float()).div_(-x.shape[1])
        x_grad = grad.mul_(gain).addcmul_(normalised, through_rms[:, None]).mul_(rstd).to(x.dtype)
        return x_grad if residual_grad is None else x_grad.add_(residual_grad), gain_grad_by_row.sum(0)

    # The residual stream

    def add_residual(self, x: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """x + (first + second), each sum rounded; and a few numbers that add up to the sum of all its elements."""
        total = (first + second).add_(x)
        return total, total.sum()

    def add_and_norm(
        self, x: Tensor, update: Tensor, gain: Tensor, eps: float
    ) -> tuple[Tensor, QuantizedTensor, Tensor]:
        """x + update, rounded; and then both results of `norm` for that sum."""
        total = x + update
        return total, *self.norm(total, gain, eps)

    # SwiGLU, or another `Activation` in its place

    def swiglu(
        self,
        h: Tensor,
        routing_weights: Tensor | None,
        groups: Groups | HostGroups | None,
        backward: bool,
        activation: Activation = SWIGLU,
    ) -> tuple[QuantizedTensor, QuantizedTensor | None]:
        """Row tiles of activation(h) * routing weight, for h = [gate, up]; with `backward`, also h as it is saved."""
        format, keeps_codes = self.recipe.activations, backward and self.quantized

        def compute(h: Tensor, weight_of_row: Tensor | None) -> tuple[QuantizedTensor, QuantizedTensor | None]:
            wide = h if h.dtype == torch.float32 else h.float()
            gate, up = wide.chunk(2, 1)
            hidden = gate_factor(gate, activation).mul_(up_factor(up, activation))
            if weight_of_row is not None:
                hidden.mul_(weight_of_row)
            codes = encode_rows(marked_for_saving(wide, activation), format, self.power_of_two) if keeps_codes else None
            return self._round(hidden, format), codes

        hidden, kept = _in_chunks(compute, h, _weight_of_row(routing_weights, groups))
        if backward and not self.quantized:
            kept = QuantizedTensor(h, None, format)
        return hidden, kept

    def swiglu_backward(
        self,
        grad: Tensor,
        h: QuantizedTensor,
        routing_weights: Tensor | None,
        groups: Groups | None,
        activation: Activation = SWIGLU,
    ) -> tuple[Operand, QuantizedTensor, Tensor | None]:
        """The gradient of h; column tiles of the recomputed output, for wgrad; the routing weights' gradient [T, K]."""
        edge = clamp_edge(activation, h.format.quantized)

        def compute(data: Tensor, scale: Tensor | None, grad: Tensor, weight_of_row: Tensor | None) -> tuple[Any, ...]:
            gate, up = values_of(QuantizedTensor(data, scale, h.format, decoded=h.decoded)).float().chunk(2, dim=1)
            grad = grad.to(torch.float32, copy=True)
            of_gate, of_up = gate_factor(gate, activation), up_factor(up, activation)
            hidden = of_gate * of_up
            weight_grad = None
            if weight_of_row is not None:
                weight_grad = (grad * hidden).sum(1, keepdim=True)
                grad.mul_(weight_of_row)
                hidden.mul_(weight_of_row)
            up_grad = up_backward(of_gate.mul_(grad), up, activation, edge)
            h_grad = torch.cat([gate_backward(grad.mul_(of_up), gate, activation, edge), up_grad], dim=1)
            rows, columns = self._round_both(h_grad, self.recipe.gradients, True, self.quantized)
            return rows, columns, self._round(hidden, self.recipe.activations, by_columns=True), weight_grad

        weight_of_row = _weight_of_row(routing_weights, groups)
        rows, columns, hidden, grad_by_row = _in_chunks(compute, h.data, h.scale, grad, weight_of_row)
        routing_grad = None
        if routing_weights is not None and groups is not None:
            routing_grad = _take(grad_by_row, groups.row_of_slot.flatten()).view(routing_weights.shape)
        return Operand(rows, columns if self.quantized else rows), hidden, routing_grad

    # GEMMs

    def gemm(
        self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | HostGroups | None, transposed: bool = False
    ) -> Tensor:
        """Each row of x times its expert's W.T, which is the forward GEMM; or if `transposed` times W, which is dgrad.

        x is row tiles, and `weight` is [E, N, K]. Without `groups`, E is 1.
        """
        if weight.matrices and not transposed:
            if groups is None:
                return torch.mm(x.data, weight.matrices[0])
            if isinstance(groups, HostGroups):
                parts = zip(groups.experts, x.data.split_with_sizes(groups.counts), strict=True)
                return torch.cat([torch.mm(rows, weight.matrices[expert]) for expert, rows in parts])
        if weight.format.element == "e2m1":
            return self.packed_gemm(x, weight, groups)
        a = self._values(x)
        b = self._values(weight) if transposed else self._values(weight).mT
        out = a.new_empty((a.shape[0], b.shape[2]), dtype=self.dtype)
        if groups is None:
            matmul_into(out, a, b[0])
        elif isinstance(groups, HostGroups):
            for expert, rows in rows_by_expert(groups):
                matmul_into(out[rows], a[rows], b[expert])
        else:
            run = _grouped_gemm_op if is_traced(a) else _grouped_gemm
            run(out, a, b, groups.starts, groups.counts)
        return out

    def packed_gemm(self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | HostGroups | None) -> Tensor:
        """The forward GEMM for weights that are packed as MXFP4. Only one expert at a time is ever unpacked."""
        assert weight.scale is not None
        a = self._values(x)
        out = a.new_zeros((a.shape[0], weight.data.shape[1]), dtype=self.dtype)
        for expert, rows in [(0, slice(None))] if groups is None else rows_by_expert(groups):
            b = values_of(QuantizedTensor(weight.data[expert], weight.scale[expert], MXFP4))[:, : a.shape[1]]
            matmul_into(out[rows], a[rows], b.to(compute_dtype(a)).T)
        return out

    def weight_gradient(
        self, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        """wgrad: writes or adds grad.T @ x to FP32 `out` [E, N, K], over each expert's rows. Both are column tiles."""
        a, b = self._values(grad), self._values(x)
        if groups is None:
            matmul_into(out[0], a.T, b, accumulate)
        else:
            run = _grouped_wgrad_op if is_traced(a) else _grouped_wgrad
            run(out, a, b, groups.starts, groups.counts, accumulate)

    def sum_parts(self, out: Tensor, by_part: Tensor, accumulate: bool) -> None:
        """Ends a wgrad whose tokens were split: writes or adds to `out` [1, N, K] the sum of [parts, N, K] in order."""
        total = torch.zeros_like(out)
        for part in by_part:
            total += part
        out.copy_(total + out if accumulate else total)

    # From tokens to rows sorted by expert, and back

    def group(self, expert_ids: Tensor, experts: int, assignments: int, backward: bool) -> Groups | HostGroups:
        """Sorts the slots of `expert_ids` [T, K] by expert. At most `assignments` of them are not -1."""
        if not backward and not is_traced(expert_ids) and 0 < expert_ids.shape[0] <= MOST_TOKENS_SORTED_ON_HOST:
            groups = sort_on_host(expert_ids)
            if groups is not None:
                return groups
        # Padding keeps each of wgrad's column tiles within one expert.
        return sort_by_expert(expert_ids, experts, assignments, TILE if self.quantized and backward else 1)

    def permute(
        self, x: QuantizedTensor, groups: Groups | HostGroups, rows: bool = True, columns: bool = False
    ) -> Operand:
        """Copies each token of the row tiles x [T, K] to its rows. Column tiles are made from those rounded values."""
        values = self._values(x)
        if isinstance(groups, Groups):
            values = _take(values, groups.slot_of_row // groups.row_of_slot.shape[1])
        elif groups.slot_of_row is None:
            values = torch.cat([values] * groups.top_k)
        else:
            values = values.index_select(0, groups.slot_of_row.floor_divide(groups.top_k))
        return Operand(
            QuantizedTensor(values, None, x.format, decoded=True) if rows else None,
            self.cast(values, x.format, False, True).columns if columns else None,
        )

    def combine(self, y: Tensor, groups: Groups | HostGroups) -> Tensor:
        """[T, d]: the FP32 sum of each token's rows of y, in the order of its choices."""
        if isinstance(groups, Groups):
            return self.sum_rows(y, groups.row_of_slot)
        by_slot = y if groups.slot_of_row is None else torch.empty_like(y).index_copy_(0, groups.slot_of_row, y)
        is_fp32 = y.dtype == torch.float32
        total, *others = (by_slot if is_fp32 else by_slot.float()).view(-1, groups.top_k, y.shape[1]).unbind(1)
        for choice in others:
            total = total + choice
        return total if is_fp32 else total.to(y.dtype)

    def sum_rows(self, y: Tensor, row_of_slot: Tensor) -> Tensor:
        """[T, d]: for each token, the FP32 sum of the rows of y that `row_of_slot` [T, K] lists. -1 lists none."""
        total = y.new_zeros((row_of_slot.shape[0], y.shape[1]), dtype=torch.float32)
        for rows in row_of_slot.unbind(1):
            total += _take(y, rows).float()
        return total.to(y.dtype)

    def _values(self, x: QuantizedTensor) -> Tensor:
        """What emulation multiplies. Under power-of-two scales, BF16 holds an FP8 code's value exactly."""
        if x.scale is None or x.decoded:
            return x.data
        return values_of(x).to(self.dtype) if self.power_of_two else values_of(x)

    def _round(self, x: Tensor, format: Format, by_columns: bool = False) -> QuantizedTensor:
        if format.block is None:
            return QuantizedTensor(x if x.dtype == self.dtype else x.to(self.dtype), None, format)
        return self._narrow(round_to_fp8(x, format, by_columns, self.power_of_two))

    def _narrow(self, x: QuantizedTensor) -> QuantizedTensor:
        return _with_data(x, x.data.to(self.dtype)) if self.power_of_two else x  # only then exact in BF16

    def _round_both(
        self, x: Tensor, format: Format, rows: bool, columns: bool
    ) -> tuple[QuantizedTensor | None, QuantizedTensor | None]:
        x = x.float()
        return self._round(x, format) if rows else None, self._round(x, format, by_columns=True) if columns else None


@cache
def _norm_constants(eps: float, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.tensor(eps, dtype=dtype, device="cpu"), torch.tensor(width, dtype=dtype, device="cpu")


def _with_data(x: QuantizedTensor, data: Tensor) -> QuantizedTensor:
    return QuantizedTensor(data, x.scale, x.format, x.by_columns, x.decoded)


def _rows_at_once(x: Tensor, row_size: int) -> int:
    """On a CPU, as many as fit in its cache. Passes over a chunk are then cheap, and no large FP32 temporary exists."""
    return max(1, ELEMENTS_AT_ONCE // row_size if x.is_cpu and not is_traced(x) else x.shape[0])


def _in_chunks(function: Callable[..., Sequence[Any]], x: Tensor, *others: Tensor | None) -> Sequence[Any]:
    """`function(x, *others)`, computed on runs of rows that cut no column tile. Each of its results is joined again."""
    rows = x.shape[0]
    if rows <= TILE or rows <= (step := tiles_in(_rows_at_once(x, x.shape[1])) * TILE):
        return function(x, *others)
    results = [
        function(*(None if tensor is None else tensor[start : start + step] for tensor in (x, *others)))
        for start in range(0, rows, step)
    ]
    return [_concatenate(parts) for parts in zip(*results, strict=True)]


def _concatenate(parts: Sequence[Any]) -> Any:
    """Joins `QuantizedTensor`s, or tensors, along their first dimension. Nones give None."""
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    data = torch.cat([part.data for part in parts])
    scale = None if first.scale is None else torch.cat([part.scale for part in parts])
    return QuantizedTensor(data, scale, first.format, first.by_columns, first.decoded)


def _weight_of_row(routing_weights: Tensor | None, groups: Groups | HostGroups | None) -> Tensor | None:
    """[rows, 1]: the routing weight of each sorted row, and 0 for padding."""
    if routing_weights is None or groups is None:
        return None
    by_slot = routing_weights.reshape(-1, 1)
    if isinstance(groups, Groups):
        return _take(by_slot, groups.slot_of_row)
    return by_slot if groups.slot_of_row is None else by_slot.index_select(0, groups.slot_of_row)


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], with zeros for row -1."""
    if x.shape[0] == 0:
        return x.new_zeros((rows.shape[0], x.shape[1]))
    taken = x.index_select(0, rows.clamp_min(0))
    if x.is_cpu and not is_traced(x):
        return taken.index_fill_(0, (rows < 0).nonzero()[:, 0], 0)
    return taken.masked_fill_(rows[:, None] < 0, 0)


def _grouped_gemm(out: Tensor, a: Tensor, b: Tensor, starts: Tensor, counts: Tensor) -> None:
    done = 0
    for expert, rows in spans(starts, counts):
        if rows.start > done:
            out[done : rows.start] = 0
        if rows.stop > rows.start:
            # What is written to the spare rows is overwritten next, by the following experts or with zeros.
            more = slice(rows.start, rows.stop + spare_rows(a, rows.stop - rows.start))
            matmul_into(out[more], a[more], b[expert])
        done = rows.stop
    out[done:] = 0


def _grouped_wgrad(out: Tensor, a: Tensor, b: Tensor, starts: Tensor, counts: Tensor, accumulate: bool) -> None:
    for expert, rows in spans(starts, counts):
        if rows.stop > rows.start:
            grad, x = a[rows], b[rows]
            if spare := spare_rows(a, len(x)):
                grad, x = F.pad(grad, (0, 0, 0, spare)), F.pad(x, (0, 0, 0, spare))
            matmul_into(out[expert], grad.T, x, accumulate)
        elif not accumulate:
            out[expert] = 0


# These two read the groups' sizes on the host, so a tracer must see each as one opaque operation.
_grouped_gemm_op = torch.library.custom_op("megatrain::grouped_gemm", _grouped_gemm, mutates_args=["out"])
_grouped_wgrad_op = torch.library.custom_op("megatrain::grouped_wgrad", _grouped_wgrad, mutates_args=["out"])
