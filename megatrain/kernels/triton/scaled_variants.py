"""Launches the kernels of `scaled_gemm.py`, as two variants of the GEMMs.

`ScaledGemm` hands the scales to Blackwell's tensor cores. `DecodedGemm` emulates MXFP8 on any GPU: BF16 holds its
values exactly, so it decodes both operands and runs the `bf16` recipe's GEMM.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.gemm_variant import GemmShape, GemmVariant, Gpu, expert_tables
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import QuantizedTensor, block_of, tiles_in
from megatrain.kernels.triton.launch import launch
from megatrain.kernels.triton.scaled_gemm import STEPS_ORDERED_AT_ONCE, STORED_COLUMNS
from megatrain.kernels.triton.tiled_gemm import in_parts, parts_of_tokens
from megatrain.spec.sizes import TILE

_STEPS_ORDERED_AT_ONCE, _STORED_COLUMNS = STEPS_ORDERED_AT_ONCE.value, STORED_COLUMNS.value


class _Stored(NamedTuple):
    """An operand as the kernels take it: codes [E, rows, length] that are summed along the length, and their scales."""

    codes: Tensor
    scales: Tensor
    """In the order of their storage, which the three strides describe."""
    expert_stride: int
    row_stride: int
    sum_stride: int
    shared_rows: int
    """How many rows have one scale."""


def _stored(x: QuantizedTensor) -> _Stored:
    """Only a weight's scales for the forward GEMM lie side by side along the sum. All others do so along the rows."""
    assert x.scale is not None
    is_weight, shared_rows = x.data.ndim == 3, block_of(x.format)[0]
    codes = x.data.mT if x.by_columns else x.data
    scales = x.scale if is_weight or x.by_columns else x.scale.T
    height, width = scales.shape[-2:]
    if is_weight and not x.by_columns:
        return _Stored(codes, scales, height * width, width, 1, shared_rows)
    return _Stored(codes if is_weight else codes[None], scales, height * width, 1, width, shared_rows)


@dataclass(frozen=True)
class ScaledGemm(GemmVariant):
    """The GEMMs of `mxfp8`, and of `fp8` with scales that are powers of two, on block-scaled tensor cores."""

    specialized: bool = False
    """Whether loads, products and stores each have warps of their own."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        if self.specialized and not _has_tensor_memory(gpu):
            return False
        suits_tma = shape.n % 16 == 0 and shape.k % 16 == 0
        return shape.quantized and gpu.hands_over_scales and suits_tma

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        a, b = _stored(x), _stored(weight._replace(by_columns=transposed))
        m, (_, n, k) = x.data.shape[0], b.codes.shape
        out = x.data.new_empty((m, n), dtype=gpu.dtype)
        # Wide tiles only if that still leaves work for every multiprocessor.
        tiling = self._tiling(gpu, tiles_in(m) * (n // (2 * TILE)) >= gpu.multiprocessors)
        grid = (min(gpu.free_multiprocessors, tiles_in(m) * tiles_in(n)),)
        launch("scaled_gemm", grid, _operands(a, b) | expert_tables(groups), {"OUT": out}, M=m, N=n, K=k, **tiling)
        return out

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        (_, m, n), tokens = out.shape, x.data.shape[0]
        reads = _operands(_stored(grad), _stored(x)) | ({} if groups is None else {"STARTS": groups.starts})
        tiling = self._tiling(gpu, n > TILE)
        programs = tiles_in(m) * ((n + tiling["WIDTH"] - 1) // tiling["WIDTH"])

        def run(out: Tensor, accumulate: bool) -> None:
            sizes = {"tokens": tokens, "M": m, "N": n, "ACCUMULATE": accumulate}
            launch("scaled_weight_gradient", (programs, out.shape[0]), reads, {"OUT": out}, **sizes, **tiling)

        in_parts(run, out, accumulate, parts_of_tokens(gpu, programs, tokens) if groups is None else 1)

    def _tiling(self, gpu: Gpu, wide: bool) -> dict[str, int]:
        """A tile's width, and as many steps in flight as shared memory holds beside one strip of the result."""
        width = 2 * TILE if wide and _has_tensor_memory(gpu) else TILE
        step_bytes = (TILE + width) * (TILE + 4)
        spare_bytes = gpu.shared_memory - TILE * _STORED_COLUMNS * gpu.dtype.itemsize - 2048
        stages = spare_bytes // step_bytes + (0 if _has_tensor_memory(gpu) else 1)  # one stage is then in registers
        return {"WIDTH": width, "SPECIALIZED": self.specialized, "num_stages": stages, "num_warps": 8}


def _has_tensor_memory(gpu: Gpu) -> bool:
    """Data-centre Blackwell keeps a tile's sum in a memory of its own. On sm_120 it must fit in registers."""
    return gpu.capability // 10 == 10


def _operands(a: _Stored, b: _Stored) -> dict[str, Tensor]:
    """What a scaled GEMM reads: the codes, and the scales, which one launch puts in the tensor cores' order."""
    length = a.codes.shape[2]
    steps = tiles_in(length)
    a_tiles, b_tiles = (x.codes.shape[0] * tiles_in(x.codes.shape[1]) for x in (a, b))
    a_ordered, b_ordered = (
        a.scales.new_empty((1, tiles, steps, 2, 64), dtype=torch.int32) for tiles in (a_tiles, b_tiles)
    )
    runs = (steps + _STEPS_ORDERED_AT_ONCE - 1) // _STEPS_ORDERED_AT_ONCE
    launch(
        "order_scales",
        ((a_tiles + b_tiles) * runs if a_tiles else 0,),
        {"A_SCALES": a.scales, "B_SCALES": b.scales},
        {"A_ORDERED": a_ordered, "B_ORDERED": b_ordered},
        a_programs=a_tiles * runs,
        a_rows=a.codes.shape[1],
        a_sum_stride=a.sum_stride,
        b_rows=b.codes.shape[1],
        b_expert_stride=b.expert_stride,
        b_row_stride=b.row_stride,
        b_sum_stride=b.sum_stride,
        length=length,
        B_SHARED_ROWS=b.shared_rows,
    )
    a_bytes, b_bytes = a_ordered.view(torch.uint8), b_ordered.view(torch.uint8)
    return {"A": a.codes, "A_SCALES": a_bytes, "B": b.codes, "B_SCALES": b_bytes}


@dataclass(frozen=True)
class DecodedGemm(GemmVariant):
    """MXFP8 without its tensor cores. Each GEMM makes BF16 copies of its operands, which last only as long as it."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        return shape.quantized and gpu.recipe.microscaled

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        assert gpu.plain is not None
        return gpu.plain.gemm(_decoded(gpu, x), _decoded(gpu, weight), groups, transposed)

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        assert gpu.plain is not None
        gpu.plain.weight_gradient(out, _decoded(gpu, grad), _decoded(gpu, x), groups, accumulate)


def _decoded(gpu: Gpu, x: QuantizedTensor) -> QuantizedTensor:
    """x's values, stored row by row whichever way its codes are."""
    stored, out = _stored(x), x.data.new_empty(x.data.shape, dtype=gpu.dtype)
    experts, rows, length = stored.codes.shape
    reads, grid = {"CODES": stored.codes, "SCALES": stored.scales}, (tiles_in(rows) * tiles_in(length), experts)
    sizes = {"rows": rows, "length": length, "TRANSPOSE": x.by_columns, "num_warps": 8}
    strides = {"expert_stride": stored.expert_stride, "row_stride": stored.row_stride, "sum_stride": stored.sum_stride}
    launch("decode_operand", grid, reads, {"OUT": out}, **sizes, **strides)
    return QuantizedTensor(out, None, gpu.recipe.dtype)
