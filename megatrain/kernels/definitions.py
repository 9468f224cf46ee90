"""Each operation, defined in plain torch. This is the `torch` back end, and the oracle for the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.emulation import encode_rows, round_to_fp4, round_to_fp8, to_codes, values_of
from megatrain.kernels.matmul import compute_dtype, matmul_into
from megatrain.kernels.operands import COLUMNS, FP8, ROWS, TILE, WEIGHTS, Groups, Operand, QuantizedTensor, tiles_in
from megatrain.kernels.torch_private import is_traced
from megatrain.spec.sizes import ELEMENTS_AT_ONCE


@dataclass(frozen=True)
class TorchKernels:
    """Activations have `dtype`. With `fp8`, every operand of a product is also rounded to scaled E4M3."""

    dtype: torch.dtype
    fp8: bool = False
    power_of_two: bool = True

    def describe(self, device: torch.device) -> str:
        return "torch back end, FP8 emulated" if self.fp8 else "torch back end"

    def compilations(self) -> int:
        """How many kernels this process has had to compile or load. A timing during which it grew says nothing."""
        return 0

    def alignment(self, backward: bool) -> int:
        """What each expert's rows are padded to, so that no column tile spans two experts."""
        return TILE if self.fp8 and backward else 1

    def cast(
        self, x: QuantizedTensor, rows: bool = True, columns: bool = False, groups: Groups | None = None
    ) -> Operand:
        """Quantises x [M, K]; or, with `groups`, sorts its row tiles by expert."""
        values = self._values(x)
        if groups is None and self.fp8:
            return Operand(*_in_chunks(lambda at: self._round_both(values[at], rows, columns), values))
        if groups is not None:
            values = _take(values, groups.slot_of_row // groups.row_of_slot.shape[1])
        by_columns = (
            self.cast(QuantizedTensor(values), False, True).columns if columns and self.fp8 else QuantizedTensor(values)
        )
        return Operand(QuantizedTensor(values) if rows else None, by_columns if columns else None)

    def cast_weight(self, weight: Tensor, backward: bool, fp4: bool = False) -> Operand:
        """The working copy of FP32 weights [E, N, K]: `rows` for the forward product, `columns` for the backward.

        With `fp4` the weights are rounded to MXFP4 first, and FP8 holds those values exactly.
        """
        if self.fp8:
            parts = weight.split(_rows_at_once(weight, weight.shape[1] * weight.shape[2]))
            tiles = _concatenate([self._narrow(round_to_fp4(w)) if fp4 else self._round(w, WEIGHTS) for w in parts])
        else:
            tiles = QuantizedTensor(weight.to(self.dtype))
        if not backward:  # decoding multiplies by one token at a time, and cannot afford to widen the weight for each
            tiles = QuantizedTensor(tiles.data.to(compute_dtype(tiles.data)), tiles.scale)
        return Operand(tiles, tiles)

    def keep(self, x: QuantizedTensor) -> QuantizedTensor:
        """x in the form that is saved for backward or sent to another rank."""
        return to_codes(x)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> tuple[QuantizedTensor, Tensor]:
        """Row tiles of RMSNorm(x), and each row's 1 / RMS."""
        wide = x.to(torch.float32, copy=True)
        rstd = torch.linalg.vector_norm(wide, dim=1).square_().div_(x.shape[1]).add_(eps).rsqrt_()
        return self._round(wide.mul_(rstd[:, None]).mul_(gain).to(self.dtype), ROWS), rstd

    def norm_columns(self, x: Tensor, gain: Tensor, rstd: Tensor) -> QuantizedTensor:
        """Column tiles of RMSNorm(x), recomputed for the weight gradient."""
        return self._round(x.to(torch.float32, copy=True).mul_(rstd[:, None]).mul_(gain).to(self.dtype), COLUMNS)

    def norm_backward(self, grad: Tensor, x: Tensor, gain: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
        """Gradients of x and of the gain."""
        grad, unit = grad.to(torch.float32, copy=True), x.to(torch.float32, copy=True).mul_(rstd[:, None])
        both = grad * unit
        along = (both @ gain.float()).div_(-x.shape[1])
        return grad.mul_(gain).addcmul_(unit, along[:, None]).mul_(rstd[:, None]).to(x.dtype), both.sum(0)

    def swiglu(
        self, h: Tensor, weights: Tensor | None, groups: Groups | None, backward: bool
    ) -> tuple[QuantizedTensor, QuantizedTensor | None]:
        """Row tiles of silu(gate) * up * routing weight, for h = [gate, up]; and h as it is saved for backward."""
        weight_of_row = _weight_of_row(weights, groups)

        def part(at: slice) -> tuple[QuantizedTensor, QuantizedTensor | None]:
            wide = h[at].float()
            gate, up = wide.chunk(2, dim=1)
            hidden = F.silu(gate).mul_(up)
            if weight_of_row is not None:
                hidden.mul_(weight_of_row[at])
            return self._round(hidden, ROWS), encode_rows(wide, self.power_of_two) if backward and self.fp8 else None

        hidden, kept = _in_chunks(part, h)
        return hidden, QuantizedTensor(h) if backward and not self.fp8 else kept

    def swiglu_backward(
        self, grad: Tensor, h: QuantizedTensor, weights: Tensor | None, groups: Groups | None
    ) -> tuple[Operand, QuantizedTensor, Tensor | None]:
        """The gradient of h; column tiles of the recomputed output; the gradient of the routing weights [T, K]."""
        weight_of_row = _weight_of_row(weights, groups)

        def part(at: slice) -> tuple[QuantizedTensor | None, ...]:
            gate, up = (
                values_of(QuantizedTensor(h.data[at], None if h.scale is None else h.scale[at])).float().chunk(2, dim=1)
            )
            g, silu = grad[at].to(torch.float32, copy=True), F.silu(gate)
            hidden, by_row = silu * up, None
            if weight_of_row is not None:
                by_row = QuantizedTensor((g * hidden).sum(1, keepdim=True))
                g.mul_(weight_of_row[at])
                hidden.mul_(weight_of_row[at])
            up_grad = silu.mul_(g)
            both = torch.cat([torch.ops.aten.silu_backward(g.mul_(up), gate), up_grad], dim=1)
            return *self._round_both(both, True, self.fp8), self._round(hidden, COLUMNS), by_row

        rows, columns, hidden, by_row = _in_chunks(part, h.data)
        weights_grad = None
        if weights is not None and groups is not None:
            weights_grad = _take(by_row.data, groups.row_of_slot.flatten()).view(weights.shape)
        return Operand(rows, columns if self.fp8 else rows), hidden, weights_grad

    def product(
        self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool = False
    ) -> Tensor:
        """Each row of x times its expert's W.T; or times W itself if `transposed`, which gives the input gradient."""
        if weight.data.dtype == torch.int8:
            return self.packed_product(x, weight, groups)
        a, b = self._values(x), self._values(weight)
        b = b if transposed else b.mT
        out = a.new_empty((a.shape[0], b.shape[2]), dtype=self.dtype)
        if groups is None:
            return matmul_into(out, a, b[0])
        (_grouped_product_op if is_traced(a) else _grouped_product)(out, a, b, groups.starts, groups.counts)
        return out

    def packed_product(self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None) -> Tensor:
        """`product` for weights packed as MXFP4. Only one expert at a time is ever unpacked."""
        assert weight.scale is not None
        a = self._values(x)
        out = a.new_zeros((a.shape[0], weight.data.shape[1]), dtype=self.dtype)
        for expert, rows in [(0, slice(0, len(a)))] if groups is None else _spans(groups.starts, groups.counts):
            if rows.stop > rows.start:
                b = values_of(QuantizedTensor(weight.data[expert], weight.scale[expert]))[:, : a.shape[1]]
                matmul_into(out[rows], a[rows], b.to(compute_dtype(a)).T)
        return out

    def weight_gradient(
        self, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        """Writes or adds grad.T @ x to FP32 `out` [E, N, K], over each expert's rows. Both are column tiles."""
        a, b = self._values(grad), self._values(x)
        if groups is None:
            matmul_into(out[0], a.T, b, accumulate)
        else:
            run = _grouped_gradient_op if is_traced(a) else _grouped_gradient
            run(out, a, b, groups.starts, groups.counts, accumulate)

    def combine(self, y: Tensor, groups: Groups) -> Tensor:
        """[T, d]: the FP32 sum of each token's rows, in the order of its choices."""
        total = y.new_zeros((groups.row_of_slot.shape[0], y.shape[1]), dtype=torch.float32)
        for rows in groups.row_of_slot.unbind(1):
            total += _take(y, rows).float()
        return total.to(y.dtype)

    def softmax_stats(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[n, 3]: the target's logit, the best other logit, and the sum of exp(logit - the larger of these two).

        A target that is not among the columns is -1, and its logit is -inf. FP32 `logits` is scratch space from here
        on, to be passed to `softmax_gradient`.
        """
        index, absent = targets.clamp_min(0)[:, None], targets[:, None] < 0
        found = logits.gather(1, index)
        rival = logits.scatter_(1, index, torch.where(absent, found, -torch.inf)).amax(1, keepdim=True)
        total = logits.scatter_(1, index, found).sub_(torch.maximum(found, rival)).exp_().sum(1, keepdim=True)
        return torch.cat([torch.where(absent, -torch.inf, found), rival, total], dim=1)

    def softmax_gradient(self, logits: Tensor, stats: Tensor, targets: Tensor, lse: Tensor, weights: Tensor) -> Tensor:
        """weights * (softmax - one-hot), given the log-sum-exp over the whole vocabulary."""
        logits.mul_((weights * (stats[:, :2].amax(1) - lse).exp())[:, None])
        logits.scatter_add_(1, targets.clamp_min(0)[:, None], torch.where(targets < 0, 0.0, -weights)[:, None])
        grad = logits.to(self.dtype)
        return grad if compute_dtype(grad) == self.dtype else logits.copy_(grad)

    def _values(self, x: QuantizedTensor) -> Tensor:
        return values_of(x).to(self.dtype) if self.power_of_two and x.data.dtype == FP8 else values_of(x)

    def _round(self, x: Tensor, block: tuple[int, int]) -> QuantizedTensor:
        return (
            self._narrow(round_to_fp8(x, block, self.power_of_two)) if self.fp8 else QuantizedTensor(x.to(self.dtype))
        )

    def _narrow(self, x: QuantizedTensor) -> QuantizedTensor:
        return QuantizedTensor(x.data.to(self.dtype), x.scale) if self.power_of_two else x  # only then exact in BF16

    def _round_both(
        self, x: Tensor, rows: bool, columns: bool
    ) -> tuple[QuantizedTensor | None, QuantizedTensor | None]:
        x = x.float()
        return self._round(x, ROWS) if rows else None, self._round(x, COLUMNS) if columns else None


def _rows_at_once(x: Tensor, row_size: int) -> int:
    """Enough for a CPU's cache. Passes over a chunk are then cheap, and no large FP32 temporary ever exists."""
    return max(1, ELEMENTS_AT_ONCE // row_size if x.is_cpu and not is_traced(x) else x.shape[0])


def _concatenate(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    if len(parts) == 1:
        return parts[0]
    scales = [part.scale for part in parts if part.scale is not None]
    return QuantizedTensor(torch.cat([part.data for part in parts]), torch.cat(scales) if scales else None)


def _in_chunks(function: Callable[[slice], Sequence[QuantizedTensor | None]], x: Tensor) -> Sequence[Any]:
    """Applies `function` to runs of x's rows that cut no column tile, and joins each of its results."""
    step = tiles_in(_rows_at_once(x, x.shape[1])) * TILE
    if x.shape[0] <= step:
        return function(slice(None))
    results: list[Any] = [function(slice(start, start + step)) for start in range(0, x.shape[0], step)]
    return [None if parts[0] is None else _concatenate(parts) for parts in zip(*results, strict=True)]


def _weight_of_row(weights: Tensor | None, groups: Groups | None) -> Tensor | None:
    return None if weights is None or groups is None else _take(weights.reshape(-1, 1), groups.slot_of_row)


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], with zeros for row -1."""
    if x.shape[0] == 0:
        return x.new_zeros((rows.shape[0], x.shape[1]))
    taken = x.index_select(0, rows.clamp_min(0))
    if x.is_cpu and not is_traced(x):
        return taken.index_fill_(0, (rows < 0).nonzero()[:, 0], 0)
    return taken.masked_fill_(rows[:, None] < 0, 0)


def _spans(starts: Tensor, counts: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=False)):
        yield expert, slice(start, start + count)


def _grouped_product(out: Tensor, a: Tensor, b: Tensor, starts: Tensor, counts: Tensor) -> None:
    done = 0
    for expert, rows in _spans(starts, counts):
        if rows.start > done:
            out[done : rows.start] = 0
        if rows.stop > rows.start:
            matmul_into(out[rows], a[rows], b[expert])
        done = rows.stop
    out[done:] = 0


def _grouped_gradient(out: Tensor, a: Tensor, b: Tensor, starts: Tensor, counts: Tensor, accumulate: bool) -> None:
    for expert, rows in _spans(starts, counts):
        if rows.stop > rows.start:
            matmul_into(out[expert], a[rows].T, b[rows], accumulate)
        elif not accumulate:
            out[expert] = 0


# These two read the group sizes on the host, so a tracer must see each as one opaque operation.
_grouped_product_op = torch.library.custom_op("megatrain::grouped_product", _grouped_product, mutates_args=["out"])
_grouped_gradient_op = torch.library.custom_op("megatrain::grouped_gradient", _grouped_gradient, mutates_args=["out"])
