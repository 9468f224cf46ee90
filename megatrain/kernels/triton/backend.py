"""Each operation as launches: what to allocate, and on what grid. The definitions say what the operations mean."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import FP8, TILE, Groups, Operand, QuantizedTensor, tiles_in
from megatrain.kernels.triton.launch import binaries, launch
from megatrain.kernels.triton.tiles import POWER_OF_TWO, THROUGH_FP16

_POWER_OF_TWO, _THROUGH_FP16 = POWER_OF_TWO.value, THROUGH_FP16.value


@dataclass(frozen=True)
class TritonKernels(TorchKernels):
    """The defaults suit an H100. No choice of them changes a result."""

    multiprocessors: int = 132
    shared_memory: int = 232_448
    capability: int = 90
    wide: bool = True

    def describe(self, device: torch.device) -> str:
        if device.type == "cuda":
            return "Triton back end"
        return "Triton back end under the interpreter" + (", FP8 emulated" if self.fp8 else "")

    def compilations(self) -> int:
        return len(binaries)

    def alignment(self, backward: bool) -> int:
        return TILE

    def cast(
        self, x: QuantizedTensor, rows: bool = True, columns: bool = False, groups: Groups | None = None
    ) -> Operand:
        if not self.fp8 and x.scale is None and groups is None:
            return super().cast(x, rows, columns)
        if groups is None:
            return self._cast(x, rows, columns)
        (tokens, n), m = x.data.shape, groups.slot_of_row.shape[0]
        out, writes = self._allocate(x.data, m, n, rows, columns)
        reads = {"X": x.data, "X_SCALES": _scales(x)}
        sizes = {"M": m, "T": tokens, "N": n, "TOP_K": groups.row_of_slot.shape[1], "num_warps": 8}
        if columns and self.fp8:
            launch("gather", _blocks(m, n), reads | _sorted(groups), writes, **sizes, ROUNDING=self._rounding)
        elif m > 0:
            reads |= {"ROW_OF_SLOT": groups.row_of_slot, "STARTS": groups.starts, "COUNTS": groups.counts}
            launch("scatter", _blocks(tokens + TILE * groups.counts.shape[0], n), reads, writes, **sizes)
        return out

    def cast_weight(self, weight: Tensor, backward: bool, fp4: bool = False) -> Operand:
        if not self.fp8:
            return super().cast_weight(weight, backward)
        experts, m, n = weight.shape
        codes = weight.new_empty(weight.shape, dtype=FP8)
        scale = weight.new_empty((experts, tiles_in(m), tiles_in(n)), dtype=torch.float32)
        transposed = codes.new_empty(experts, n, m) if backward else None
        writes = {"CODES": codes, "TRANSPOSED": transposed, "SCALES": scale}
        grid, sizes = (*_blocks(m, n), experts), {"M": m, "N": n, "FP4": fp4}
        launch("cast_weight", grid, {"W": weight}, writes, **sizes, ROUNDING=self._rounding, num_warps=8)
        return Operand(
            QuantizedTensor(codes, scale), None if transposed is None else QuantizedTensor(transposed.mT, scale)
        )

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> tuple[QuantizedTensor, Tensor]:
        (m, n), tiles = x.shape, _power_of_two_above(tiles_in(x.shape[1]))
        out, writes = self._allocate(x, m, n, True, False)
        rstd = x.new_empty(m, dtype=torch.float32)
        sizes = {"M": m, "N": n, "TILES": tiles, "num_warps": min(16, max(1, tiles // 8))}
        reads = {"X": x, "GAIN": gain}
        launch("norm", (m,), reads, {**writes, "RSTD": rstd}, eps, **sizes, ROUNDING=self._rounding)
        assert out.rows is not None
        return out.rows, rstd

    def norm_columns(self, x: Tensor, gain: Tensor, rstd: Tensor) -> QuantizedTensor:
        columns = self._cast(QuantizedTensor(x), False, True, gain, rstd).columns
        assert columns is not None
        return columns

    def norm_backward(self, grad: Tensor, x: Tensor, gain: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
        (m, n), height, width = x.shape, 16, _power_of_two_above(x.shape[1])
        x_grad, gain_grad = x.new_empty(m, n), rstd.new_empty((m + height - 1) // height, n)
        reads, writes = {"GRAD": grad, "X": x, "GAIN": gain, "RSTD": rstd}, {"X_GRAD": x_grad, "GAIN_GRAD": gain_grad}
        sizes = {"M": m, "N": n, "WIDTH": width, "HEIGHT": height, "num_warps": min(16, max(1, width // 256))}
        launch("norm_backward", (gain_grad.shape[0],), reads, writes, **sizes)
        return x_grad, gain_grad.sum(0)

    def swiglu(
        self, h: Tensor, weights: Tensor | None, groups: Groups | None, backward: bool
    ) -> tuple[QuantizedTensor, QuantizedTensor | None]:
        m, n, height = h.shape[0], h.shape[1] // 2, 32
        out, writes = self._allocate(h, m, n, True, False)
        kept = None
        if backward and self.fp8 and n % TILE == 0:
            kept = self._allocate(h, m, 2 * n, True, False)[0].rows
            assert kept is not None
            writes |= {"KEPT": kept.data, "KEPT_SCALES": _scales(kept)}
        elif backward:  # a tile would straddle gate and up
            kept = self.cast(QuantizedTensor(h)).rows
        reads, grid = {"H": h, "WEIGHTS": weights, **_sorted(groups)}, _blocks(m, n, height)
        launch("swiglu", grid, reads, writes, M=m, N=n, HEIGHT=height, ROUNDING=self._rounding, num_warps=8)
        assert out.rows is not None
        return out.rows, kept

    def swiglu_backward(
        self, grad: Tensor, h: QuantizedTensor, weights: Tensor | None, groups: Groups | None
    ) -> tuple[Operand, QuantizedTensor, Tensor | None]:
        m, n = grad.shape
        if n % TILE and h.scale is not None:  # a tile would straddle gate and up, so quantise in separate passes
            h = replace(self, fp8=False, dtype=torch.float32).cast(h).rows or h
        fused = replace(self, fp8=False, dtype=torch.float32) if self.fp8 and n % TILE else self
        h_grad, writes = fused._allocate(grad, m, 2 * n, True, True)
        output, more = fused._allocate(grad, m, n, False, True)
        writes |= {"HIDDEN": more["COLUMNS" if fused.fp8 else "ROWS"], "HIDDEN_SCALES": more.get("COLUMN_SCALES")}
        slots = 0 if weights is None else weights.numel()
        parts = None if weights is None else weights.new_zeros(tiles_in(n), slots)
        reads = {"GRAD": grad, "H": h.data, "H_SCALES": _scales(h), "WEIGHTS": weights, **_sorted(groups)}
        height, split = (TILE, 3) if fused.fp8 else (32, 1)
        sizes = {"M": m, "slot_count": slots, "N": n, "HEIGHT": height, "PARTS": split, "num_warps": 8}
        grid, writes["WEIGHTS_GRAD"] = (_blocks(m, n, height)[0] * split,), parts
        launch("swiglu_backward", grid, reads, writes, **sizes, ROUNDING=self._rounding)
        if self.fp8 and not fused.fp8:
            h_grad, output = (
                self.cast(QuantizedTensor(writes["ROWS"]), True, True),
                self.cast(QuantizedTensor(more["ROWS"]), False, True),
            )
        assert output.columns is not None
        return h_grad, output.columns, None if weights is None or parts is None else parts.sum(0).view(weights.shape)

    def product(
        self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool = False
    ) -> Tensor:
        if weight.data.dtype == torch.int8 or (not self.fp8 and groups is None):
            return super().product(x, weight, groups, transposed)  # `packed_product`, or cuBLAS
        (m, k), n = x.data.shape, weight.data.shape[2 if transposed else 1]
        out = x.data.new_empty((m, n), dtype=self.dtype)
        b = weight.data.mT if transposed and self.fp8 else weight.data
        reads = {"A": x.data, "A_SCALES": _scales(x), "B": b, "B_SCALES": weight.scale, **_tiled(groups)}
        # Two tiles at once only if that still leaves work for every multiprocessor.
        tiling = self._tiling(tiles_in(m) * (n // (2 * TILE)) >= self.multiprocessors, n, k)
        grid = (min(self.multiprocessors, tiles_in(m) * tiles_in(n)),)
        launch("product", grid, reads, {"OUT": out}, M=m, E=b.shape[0], N=n, K=k, TRANSPOSED=transposed, **tiling)
        return out

    def packed_product(self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None) -> Tensor:
        assert weight.scale is not None
        (m, k), (experts, n, _), width = x.data.shape, weight.data.shape, 64
        out, grid = x.data.new_empty((m, n), dtype=self.dtype), (tiles_in(m), (n + width - 1) // width)
        reads = {"A": x.data, "A_SCALES": _scales(x), "B": weight.data, "B_SCALES": weight.scale.view(torch.uint8)}
        sizes = {"M": m, "E": experts, "N": n, "K": k, "WIDTH": width, "num_warps": 8, "num_stages": 2}
        launch("packed_product", grid, reads | _tiled(groups), {"OUT": out}, **sizes)
        return out

    def weight_gradient(
        self, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        (experts, m, n), tokens = out.shape, x.data.shape[0]
        if not self.fp8 and groups is None:
            return super().weight_gradient(out, grad, x, None, accumulate)
        if tokens == 0:  # TMA cannot describe an empty tensor
            if not accumulate:
                out.zero_()
            return None
        a, b = (t.data.T if self.fp8 else t.data for t in (grad, x))
        reads = {"A": a, "A_SCALES": grad.scale, "B": b, "B_SCALES": x.scale}
        reads["STARTS"] = None if groups is None else groups.starts
        tiling = self._tiling(m > TILE, m, n)
        grid = (((tiles_in(m) + 1) // 2 if tiling["WIDE"] else tiles_in(m)) * tiles_in(n), experts)
        launch("weight_gradient", grid, reads, {"OUT": out}, tokens=tokens, M=m, N=n, ACCUMULATE=accumulate, **tiling)

    def combine(self, y: Tensor, groups: Groups) -> Tensor:
        (tokens, top_k), n, width = groups.row_of_slot.shape, y.shape[1], 1024
        out = y.new_empty(tokens, n)
        reads, grid = {"Y": y, "ROW_OF_SLOT": groups.row_of_slot}, (tokens, (n + width - 1) // width)
        launch("combine", grid, reads, {"OUT": out}, N=n, TOP_K=top_k, WIDTH=width)
        return out

    def softmax_stats(self, logits: Tensor, targets: Tensor) -> Tensor:
        m, n = logits.shape
        stats = logits.new_empty(m, 3)
        reads = {"LOGITS": logits, "TARGETS": targets}
        launch("softmax_stats", (m,), reads, {"STATS": stats}, N=n, WIDTH=4096, num_warps=8)
        return stats

    def softmax_gradient(self, logits: Tensor, stats: Tensor, targets: Tensor, lse: Tensor, weights: Tensor) -> Tensor:
        (m, n), width = logits.shape, 4096
        grad = logits.new_empty((m, n), dtype=self.dtype)
        reads, grid = {"LOGITS": logits, "TARGETS": targets, "LSE": lse, "WEIGHTS": weights}, (m, -(-n // width))
        launch("softmax_gradient", grid, reads, {"GRAD": grad}, N=n, WIDTH=width, num_warps=8)
        return grad

    @property
    def _rounding(self) -> int:
        return _POWER_OF_TWO * self.power_of_two + _THROUGH_FP16 * (self.capability < 90)

    def _cast(
        self, x: QuantizedTensor, rows: bool, columns: bool, gain: Tensor | None = None, rstd: Tensor | None = None
    ) -> Operand:
        m, n = x.data.shape
        out, writes = self._allocate(x.data, m, n, rows, columns)
        reads = {"X": x.data, "X_SCALES": _scales(x), "GAIN": gain, "RSTD": rstd}
        launch("cast", _blocks(m, n), reads, writes, M=m, N=n, ROUNDING=self._rounding, num_warps=8)
        return out

    def _allocate(self, like: Tensor, m: int, n: int, rows: bool, columns: bool) -> tuple[Operand, dict[str, Any]]:
        """An empty operand [m, n], and its storage under the kernels' names."""
        if not self.fp8:
            values = like.new_empty((m, n), dtype=self.dtype)
            return Operand(QuantizedTensor(values) if rows else None, QuantizedTensor(values) if columns else None), {
                "ROWS": values
            }
        by_rows, by_columns, storage = None, None, {}
        if rows:
            codes, scale = like.new_empty((m, n), dtype=FP8), like.new_empty((tiles_in(n), m), dtype=torch.float32)
            by_rows, storage = QuantizedTensor(codes, scale.T), {"ROWS": codes, "ROW_SCALES": scale}
        if columns:
            codes = like.new_empty((n, tiles_in(m) * TILE), dtype=FP8)
            scale = like.new_empty((tiles_in(m), n), dtype=torch.float32)
            by_columns, storage = QuantizedTensor(codes.T, scale), {**storage, "COLUMNS": codes, "COLUMN_SCALES": scale}
        return Operand(by_rows, by_columns), storage

    def _tiling(self, wide: bool, *widths: int) -> dict[str, int]:
        """Steps of 128 bytes along the sum, as many in flight as shared memory holds beside one tile of output."""
        # TMA needs rows that start on 16 bytes. FP32 serves only as a check, and its weights may lie anywhere.
        tma = self.capability >= 90 and self.dtype != torch.float32 and all(width % 16 == 0 for width in widths)
        wide = wide and self.wide and tma and self.capability == 90
        blocks = (self.shared_memory - TILE * TILE * self.dtype.itemsize - 3072) // (TILE * 128)
        stages = max(2, min(5, blocks // (3 if wide else 2)))
        step = 128 // (1 if self.fp8 else self.dtype.itemsize)
        return {"STEP": step, "WIDE": wide, "STAGES": stages, "TMA": tma, "num_warps": 8}


def _scales(rows: QuantizedTensor) -> Tensor | None:
    return None if rows.scale is None else rows.scale.T


def _sorted(groups: Groups | None) -> dict[str, Tensor]:
    return {} if groups is None else {"SLOTS": groups.slot_of_row, "END": groups.starts[-1:]}


def _tiled(groups: Groups | None) -> dict[str, Tensor]:
    return {} if groups is None else {"EXPERT_OF_TILE": groups.expert_of_tile, "END": groups.starts[-1:]}


def _blocks(m: int, n: int, height: int = TILE) -> tuple[int]:
    return ((m + height - 1) // height * tiles_in(n),)


def _power_of_two_above(n: int) -> int:
    power = 1
    while power < n:
        power *= 2
    return power
