"""For each operation of `definitions/linear.py`, what to allocate and which kernel to launch.

The other subjects build on this class. `tiles.py` says how codes and scales are stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.activations import clamp_edge, marked_for_saving
from megatrain.kernels.gemm_variant import EVERY_SHAPE, GemmShape, GemmVariant, Gpu, expert_tables, row_scales
from megatrain.kernels.groups import Groups, HostGroups
from megatrain.kernels.operands import FP8, Operand, QuantizedTensor, block_of, scales_in, tiles_in, torch_dtype
from megatrain.kernels.support import triton_lacks
from megatrain.kernels.triton.activations import constants, needs_more_registers
from megatrain.kernels.triton.launch import binaries, launch
from megatrain.kernels.triton.tiled_gemm import sum_parts
from megatrain.kernels.triton.tiles import POWER_OF_TWO, THROUGH_FP16
from megatrain.kernels.triton.variants import VARIANTS
from megatrain.recipes import FP8_TILES, FP32, Format
from megatrain.spec.activation import SWIGLU, Activation
from megatrain.spec.sizes import TILE

_POWER_OF_TWO, _THROUGH_FP16 = POWER_OF_TWO.value, THROUGH_FP16.value


@dataclass(frozen=True)
class LinearLaunches(Gpu):
    """The operations as Triton kernels."""

    variants: dict[str, str] = field(default_factory=dict, hash=False)
    """The name of the variant that runs each GEMM, by `GemmShape.name` or `EVERY_SHAPE`. Others run their default."""

    def lacks(self) -> str | None:
        return triton_lacks(self.recipe)

    def describe(self, device: torch.device) -> str:
        if device.type == "cuda":
            is_emulated = self.recipe.microscaled and not self.hands_over_scales
            return "Triton back end" + (", MXFP8 emulated in BF16" if is_emulated else "")
        return "Triton back end under the interpreter" + (", FP8 emulated" if self.quantized else "")

    def compilations(self) -> int:
        return len(binaries)

    def cast(self, x: Tensor, format: Format, rows: bool = True, columns: bool = False) -> Operand:
        if format.block is None:
            return super().cast(x, format, rows, columns)
        return self._cast({"X": x.contiguous()}, format, rows, columns)

    def cast_weight(self, weight: Tensor, backward: bool, routed: bool = False) -> Operand:
        if not self.quantized:
            return super().cast_weight(weight, backward)
        (experts, m, n), format = weight.shape, self.recipe.weights
        codes = weight.new_empty(weight.shape, dtype=FP8)
        scale = _weight_scales(weight, format, by_columns=False)
        transposed = codes.new_empty(experts, n, m) if backward else None
        own_scale = _weight_scales(weight, format, by_columns=True) if backward and not format.is_square else None
        writes = {"CODES": codes, "TRANSPOSED": transposed, "SCALES": scale, "COLUMN_SCALES": own_scale}
        grid = (*_grid(m, n), experts)
        sizes = {"M": m, "N": n, "FP4": routed and self.qat}
        launch("cast_weight", grid, {"W": weight}, writes, **sizes, ROUNDING=self._rounding, num_warps=8)
        column_scale = scale if own_scale is None else own_scale
        columns = None if transposed is None else QuantizedTensor(transposed.mT, column_scale, format, True)
        return Operand(QuantizedTensor(codes, scale, format), columns)

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        return self._decode(x, self.recipe.dtype).data

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> tuple[QuantizedTensor, Tensor]:
        return self._norm(x, gain, eps, None, None)

    def add_and_norm(
        self, x: Tensor, update: Tensor, gain: Tensor, eps: float
    ) -> tuple[Tensor, QuantizedTensor, Tensor]:
        total = x.new_empty(x.shape)
        return total, *self._norm(x, gain, eps, update, total)

    def _norm(
        self, x: Tensor, gain: Tensor, eps: float, update: Tensor | None, total: Tensor | None
    ) -> tuple[QuantizedTensor, Tensor]:
        m, n = x.shape
        tiles = _next_power_of_two(tiles_in(n))
        out, writes = self._allocate(x, m, n, self.recipe.activations, True, False)
        rstd = x.new_empty(m, 1, dtype=torch.float32)
        sizes = {"M": m, "N": n, "TILES": tiles, "num_warps": min(16, max(1, tiles // 8))}
        reads, writes = {"X": x, "UPDATE": update, "GAIN": gain}, {**writes, "RSTD": rstd, "TOTAL": total}
        launch("norm", (m,), reads, writes, eps=eps, **sizes, ROUNDING=self._rounding)
        assert out.rows is not None
        return out.rows, rstd

    def norm_columns(self, x: Tensor, gain: Tensor, rstd: Tensor) -> QuantizedTensor:
        columns = self._cast({"X": x, "GAIN": gain, "RSTD": rstd}, self.recipe.activations, False, True).columns
        assert columns is not None
        return columns

    def norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        gain: Tensor,
        rstd: Tensor,
        residual_grad: Tensor | None = None,
        more_grads: Sequence[Tensor] = (),
    ) -> tuple[Tensor, Tensor]:
        m, n = x.shape
        height, width = 16, _next_power_of_two(n)
        programs = (m + height - 1) // height
        x_grad, gain_grad_by_program = x.new_empty(m, n), rstd.new_empty(programs, n)
        reads = {"GRAD": grad, "X": x, "GAIN": gain, "RSTD": rstd, "RESIDUAL_GRAD": residual_grad}
        reads |= dict(zip(("SECOND_GRAD", "THIRD_GRAD")[: len(more_grads)], more_grads, strict=True))
        writes = {"X_GRAD": x_grad, "GAIN_GRAD": gain_grad_by_program}
        sizes = {"M": m, "N": n, "WIDTH": width, "HEIGHT": height, "num_warps": min(16, max(1, width // 256))}
        # The next row of each matrix waits in shared memory, if they all fit.
        matrices = 2 + len(more_grads) + (residual_grad is not None)
        prefetch = matrices * width * x.itemsize + 1024 <= self.shared_memory
        launch("norm_backward", (programs,), reads, writes, **sizes, PREFETCH=prefetch)
        return x_grad, gain_grad_by_program.sum(0)

    def add_residual(self, x: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        m, n = x.shape
        width = 4096
        programs = (m * n + width - 1) // width
        total, sums = x.new_empty(m, n), x.new_empty(programs, dtype=torch.float32)
        reads, writes = {"X": x, "FIRST": first, "SECOND": second}, {"OUT": total, "SUMS": sums}
        launch("add_residual", (programs,), reads, writes, M=m, N=n, WIDTH=width, num_warps=8)
        return total, sums

    def swiglu(
        self,
        h: Tensor,
        routing_weights: Tensor | None,
        groups: Groups | HostGroups | None,
        backward: bool,
        activation: Activation = SWIGLU,
    ) -> tuple[QuantizedTensor, QuantizedTensor | None]:
        m, n = h.shape[0], h.shape[1] // 2
        height, format = 32, self.recipe.activations
        out, writes = self._allocate(h, m, n, format, True, False)
        kept = None
        if backward and self.quantized and n % TILE == 0:
            kept = self._allocate(h, m, 2 * n, format, True, False)[0].rows
            assert kept is not None
            writes |= {"KEPT": kept.data, "KEPT_SCALES": row_scales(kept)}
        elif backward:  # h is kept as it is, or a tile would straddle gate and up
            kept = self.cast(marked_for_saving(h, activation) if self.quantized else h, format).rows
        reads = {"H": h, "ROUTING_WEIGHTS": routing_weights, **_slots(groups)}
        sizes = {"M": m, "N": n, "HEIGHT": height, **constants(activation)}
        launch("swiglu", _grid(m, n, height), reads, writes, **sizes, ROUNDING=self._rounding, num_warps=8)
        assert out.rows is not None
        return out.rows, kept

    def swiglu_backward(
        self,
        grad: Tensor,
        h: QuantizedTensor,
        routing_weights: Tensor | None,
        groups: Groups | None,
        activation: Activation = SWIGLU,
    ) -> tuple[Operand, QuantizedTensor, Tensor | None]:
        m, n = grad.shape
        bounds = constants(activation, clamp_edge(activation, h.format.quantized))
        # Unless 128 divides n, a tile straddles gate and up. The kernel then works in FP32, between separate casts.
        if n % TILE and h.scale is not None:
            h = self._decode(h, FP32)
        casts_separately = self.quantized and n % TILE != 0
        kernel_quantizes = self.quantized and not casts_separately
        gradients, activations = self.recipe.gradients, self.recipe.activations
        h_grad, writes = self._allocate(grad, m, 2 * n, FP32 if casts_separately else gradients, True, True)
        hidden, storage = self._allocate(grad, m, n, FP32 if casts_separately else activations, False, True)
        writes["HIDDEN"] = storage["COLUMNS" if kernel_quantizes else "ROWS"]
        writes["HIDDEN_SCALES"] = storage.get("COLUMN_SCALES")

        slots = 0 if routing_weights is None else routing_weights.numel()
        routing_grad_by_tile = None if routing_weights is None else routing_weights.new_empty(tiles_in(n), slots)
        writes["ROUTING_GRAD"] = routing_grad_by_tile
        reads = {"GRAD": grad, "H": h.data, "H_SCALES": row_scales(h), "ROUTING_WEIGHTS": routing_weights}
        height, parts = (TILE, 3) if kernel_quantizes else (32, 1)
        sizes = {"M": m, "slot_count": slots, "N": n, "HEIGHT": height, "PARTS": parts, "num_warps": 8}
        # With 128 registers, two programs share a multiprocessor, and one loads while the other computes. The other
        # forms of the kernel would spill.
        usual = gradients == FP8_TILES and self.power_of_two and self.capability == 90
        if usual and kernel_quantizes and routing_weights is not None and not needs_more_registers(activation):
            sizes["maxnreg"] = 128
        if kernel_quantizes and self.recipe.microscaled and needs_more_registers(activation):
            sizes["HEIGHT"] = TILE // 2  # these column tiles are only 32 rows tall
        grid = (_grid(m, n, height)[0] * (height // sizes["HEIGHT"]) * parts,)
        launch("swiglu_backward", grid, reads | _slots(groups), writes, **sizes, **bounds, ROUNDING=self._rounding)

        if casts_separately:
            h_grad = self.cast(writes["ROWS"], gradients, True, True)
            hidden = self.cast(storage["ROWS"], activations, False, True)
        assert hidden.columns is not None
        if routing_weights is None or routing_grad_by_tile is None:
            return h_grad, hidden.columns, None
        assert groups is not None
        routing_grad, width = routing_weights.new_empty(routing_weights.shape), 512
        reads = {"BY_TILE": routing_grad_by_tile, "ROW_OF_SLOT": groups.row_of_slot}
        sizes = {"slot_count": slots, "TILES": tiles_in(n), "WIDTH": width}
        launch("sum_by_slot", ((slots + width - 1) // width,), reads, {"OUT": routing_grad}, **sizes)
        return h_grad, hidden.columns, routing_grad

    def gemm(
        self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | HostGroups | None, transposed: bool = False
    ) -> Tensor:
        if weight.format.element == "e2m1":
            return self.packed_gemm(x, weight, groups)
        assert not isinstance(groups, HostGroups)
        _, n, k = weight.data.shape
        shape = GemmShape("dgrad" if transposed else "forward", groups is not None, self.quantized, n, k)
        return self.variant(shape).gemm(self, x, weight, groups, transposed)

    def packed_gemm(self, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | HostGroups | None) -> Tensor:
        assert weight.scale is not None and not isinstance(groups, HostGroups)
        if self.recipe.microscaled:  # the kernel applies one scale for each 128 terms
            x = self._decode(x, self.recipe.dtype)
        m, k = x.data.shape
        experts, n, _ = weight.data.shape
        width = 64
        out = x.data.new_empty((m, n), dtype=self.dtype)
        grid = (tiles_in(m), (n + width - 1) // width)
        reads = {"A": x.data, "A_SCALES": row_scales(x), "B": weight.data, "B_SCALES": weight.scale.view(torch.uint8)}
        sizes = {"M": m, "E": experts, "N": n, "K": k, "WIDTH": width, "num_warps": 8, "num_stages": 2}
        launch("packed_gemm", grid, reads | expert_tables(groups), {"OUT": out}, **sizes)
        return out

    def weight_gradient(
        self, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        if x.data.shape[0] > 0:  # TMA cannot describe an empty tensor
            shape = GemmShape("wgrad", groups is not None, self.quantized, out.shape[1], out.shape[2])
            self.variant(shape).weight_gradient(self, out, grad, x, groups, accumulate)
        elif not accumulate:
            out.zero_()

    def sum_parts(self, out: Tensor, by_part: Tensor, accumulate: bool) -> None:
        sum_parts(out, by_part, accumulate)

    def candidates(self, shape: GemmShape) -> list[GemmVariant]:
        """The variants that can run this GEMM here, in order of preference."""
        return [variant for variant in VARIANTS.values() if variant.takes(self, shape)]

    def variant(self, shape: GemmShape) -> GemmVariant:
        """The variant that runs this GEMM: the chosen one if it can, and otherwise the default."""
        if self.variants:
            name = self.variants.get(shape.name) or self.variants.get(EVERY_SHAPE)
            if name is not None and VARIANTS[name].takes(self, shape):
                return VARIANTS[name]
        for variant in VARIANTS.values():
            if not variant.untried and variant.takes(self, shape):
                return variant
        raise NotImplementedError(f"no variant runs {shape.name}")

    def group(self, expert_ids: Tensor, experts: int, assignments: int, backward: bool) -> Groups:
        return self.padded_groups(expert_ids, experts, assignments)  # a GEMM's tile of rows has one expert

    def permute(
        self, x: QuantizedTensor, groups: Groups | HostGroups, rows: bool = True, columns: bool = False
    ) -> Operand:
        assert isinstance(groups, Groups)
        tokens, n = x.data.shape
        m = groups.slot_of_row.shape[0]
        out, writes = self._allocate(x.data, m, n, x.format, rows, columns)
        reads = {"X": x.data, "X_SCALES": row_scales(x)}
        sizes = {"M": m, "N": n, "TOP_K": groups.row_of_slot.shape[1], "num_warps": 8}
        if columns and self.quantized:
            launch("gather", _grid(m, n), reads | _slots(groups), writes, **sizes, ROUNDING=self._rounding)
        elif m > 0:
            reads |= {"ROW_OF_SLOT": groups.row_of_slot, "STARTS": groups.starts, "COUNTS": groups.counts}
            launch("scatter", _grid(tokens + TILE * groups.counts.shape[0], n), reads, writes, T=tokens, **sizes)
        return out

    def sum_rows(self, y: Tensor, row_of_slot: Tensor) -> Tensor:
        tokens, top_k = row_of_slot.shape
        n, width = y.shape[1], 1024
        out = y.new_empty(tokens, n)
        grid = (tokens, (n + width - 1) // width)
        reads = {"Y": y, "ROW_OF_SLOT": row_of_slot}
        launch("combine", grid, reads, {"OUT": out}, N=n, TOP_K=top_k, WIDTH=width)
        return out

    @property
    def _rounding(self) -> int:
        """The flags of a kernel's ROUNDING."""
        return (_POWER_OF_TWO if self.power_of_two else 0) | (_THROUGH_FP16 if self.capability < 90 else 0)

    def _cast(self, reads: dict[str, Any], format: Format, rows: bool, columns: bool) -> Operand:
        m, n = reads["X"].shape
        out, writes = self._allocate(reads["X"], m, n, format, rows, columns)
        launch("cast", _grid(m, n), reads, writes, M=m, N=n, ROUNDING=self._rounding, num_warps=8)
        return out

    def _decode(self, x: QuantizedTensor, plain: Format) -> QuantizedTensor:
        values = self._cast({"X": x.data, "X_SCALES": row_scales(x)}, plain, True, False).rows
        assert values is not None
        return values

    def _allocate(
        self, like: Tensor, m: int, n: int, format: Format, rows: bool, columns: bool
    ) -> tuple[Operand, dict[str, Any]]:
        """An empty operand [m, n] on the device of `like`, and its storage under the kernels' names."""
        if format.block is None:  # one tensor serves as rows and as columns
            values = like.new_empty((m, n), dtype=torch.float32 if format.element == "fp32" else self.dtype)
            plain = QuantizedTensor(values, None, format)
            return Operand(plain if rows else None, plain if columns else None), {"ROWS": values}
        assert format.scale is not None
        scale_dtype, padded = torch_dtype(format.scale), tiles_in(m) * TILE
        row_tiles = column_tiles = None
        storage = {}
        if rows:
            codes = storage["ROWS"] = like.new_empty((m, n), dtype=FP8)
            scale = storage["ROW_SCALES"] = like.new_empty((scales_in(n, format), m), dtype=scale_dtype)
            row_tiles = QuantizedTensor(codes, scale.T, format)
        if columns:
            codes = storage["COLUMNS"] = like.new_empty((n, padded), dtype=FP8)
            scale = storage["COLUMN_SCALES"] = like.new_empty((scales_in(padded, format), n), dtype=scale_dtype)
            column_tiles = QuantizedTensor(codes.T, scale, format, True)
        return Operand(row_tiles, column_tiles), storage


def _weight_scales(weight: Tensor, format: Format, by_columns: bool) -> Tensor:
    """Empty scales for the blocks of weights [E, N, K]."""
    assert format.scale is not None
    (experts, n, k), (rows, columns) = weight.shape, block_of(format, by_columns)
    return weight.new_empty((experts, -(-n // rows), -(-k // columns)), dtype=torch_dtype(format.scale))


def _slots(groups: Groups | HostGroups | None) -> dict[str, Tensor]:
    """What a kernel reads to find each row's slot, and the first spare row."""
    assert not isinstance(groups, HostGroups)
    return {} if groups is None else {"SLOTS": groups.slot_of_row, "END": groups.starts[-1:]}


def _grid(m: int, n: int, height: int = TILE) -> tuple[int]:
    """One program for each block of `height` × 128 in a matrix [m, n]."""
    return ((m + height - 1) // height * tiles_in(n),)


def _next_power_of_two(n: int) -> int:
    power = 1
    while power < n:
        power *= 2
    return power
