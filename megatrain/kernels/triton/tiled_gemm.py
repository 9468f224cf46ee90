"""Launches the GEMMs of `gemm.py`: it picks the tiles, and splits a weight gradient that would fill few SMs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.kernels.gemm_variant import GemmShape, GemmVariant, Gpu, expert_tables, row_scales
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import QuantizedTensor, tiles_in
from megatrain.kernels.triton.launch import launch
from megatrain.spec.sizes import TILE

FEWEST_TOKENS_IN_PART = 1024
"""With fewer, storing and adding a part's FP32 result would take longer than its GEMM."""


@dataclass(frozen=True)
class TiledGemm(GemmVariant):
    """One configuration of the kernels in `gemm.py`."""

    wide: bool = True
    """Whether a program may compute two tiles at once."""
    most_stages: int = 5
    """A limit on the steps whose operands are in flight. Shared memory sets another."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        if not self.wide and not has_wide_tiles(gpu, shape.n, shape.k):
            return False  # it would repeat the default
        return not gpu.recipe.microscaled if shape.quantized else shape.grouped

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        m, k = x.data.shape
        n = weight.data.shape[2 if transposed else 1]
        out = x.data.new_empty((m, n), dtype=gpu.dtype)
        b = weight.data.mT if transposed and gpu.quantized else weight.data
        reads = {"A": x.data, "A_SCALES": row_scales(x), "B": b, "B_SCALES": weight.scale, **expert_tables(groups)}
        # Two tiles at once only if that still leaves work for every multiprocessor.
        tiling = self._tiling(gpu, tiles_in(m) * (n // (2 * TILE)) >= gpu.multiprocessors, n, k)
        grid = (min(gpu.free_multiprocessors, tiles_in(m) * tiles_in(n)),)
        launch("gemm", grid, reads, {"OUT": out}, M=m, E=b.shape[0], N=n, K=k, TRANSPOSED=transposed, **tiling)
        return out

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        _, m, n = out.shape
        tokens, reads = x.data.shape[0], wgrad_reads(gpu, grad, x, groups)
        programs, tiling = self.wgrad_tiling(gpu, m, n)

        def run(out: Tensor, accumulate: bool) -> None:
            sizes = {"tokens": tokens, "M": m, "N": n, "ACCUMULATE": accumulate}
            launch("weight_gradient", (programs, out.shape[0]), reads, {"OUT": out}, **sizes, **tiling)

        in_parts(run, out, accumulate, parts_of_tokens(gpu, programs, tokens) if groups is None else 1)

    def wgrad_tiling(self, gpu: Gpu, m: int, n: int) -> tuple[int, dict[str, int]]:
        """The programs for the gradient of one weight [m, n], and their constants."""
        tiling = self._tiling(gpu, m > TILE, m, n)
        return ((tiles_in(m) + 1) // 2 if tiling["WIDE"] else tiles_in(m)) * tiles_in(n), tiling

    def _tiling(self, gpu: Gpu, wide: bool, *widths: int) -> dict[str, int]:
        """A GEMM's constants: steps of 128 bytes along the sum, with as many in flight as shared memory holds."""
        wide = wide and self.wide and has_wide_tiles(gpu, *widths)
        output_bytes = TILE * TILE * gpu.dtype.itemsize
        operand_blocks = (gpu.shared_memory - output_bytes - 3072) // (TILE * 128)
        stages = max(2, min(self.most_stages, operand_blocks // (3 if wide else 2)))
        step = 128 if gpu.quantized else 128 // gpu.dtype.itemsize
        return {"STEP": step, "WIDE": wide, "STAGES": stages, "TMA": _has_tma(gpu, *widths), "num_warps": 8}


def wgrad_reads(gpu: Gpu, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None) -> dict[str, Tensor | None]:
    """wgrad's operands as they are stored, under the kernel's names."""
    a, b = (grad.data.T, x.data.T) if gpu.quantized else (grad.data, x.data)
    starts = None if groups is None else groups.starts
    return {"A": a, "A_SCALES": grad.scale, "B": b, "B_SCALES": x.scale, "STARTS": starts}


def parts_of_tokens(gpu: Gpu, programs: int, tokens: int) -> int:
    """Into how many parts a dense wgrad of so many programs splits its tokens, so that one wave fills the GPU.

    It sets the order of the sum, so it does not depend on how many multiprocessors are reserved.
    """
    return max(1, min(gpu.multiprocessors // programs, tokens // FEWEST_TOKENS_IN_PART))


def in_parts(wgrad: Callable[[Tensor, bool], None], out: Tensor, accumulate: bool, parts: int) -> None:
    """Has `wgrad(out, accumulate)` write one matrix for each part of the tokens, and sums them in order into `out`."""
    if parts == 1:
        wgrad(out, accumulate)
        return
    by_part = out.new_empty((parts, *out.shape[1:]))
    wgrad(by_part, False)
    sum_parts(out, by_part, accumulate)


def sum_parts(out: Tensor, by_part: Tensor, accumulate: bool) -> None:
    """Launches `TorchKernels.sum_parts`."""
    size, width = out.numel(), 1024
    sizes = {"parts": by_part.shape[0], "size": size, "ACCUMULATE": accumulate, "WIDTH": width}
    launch("sum_parts", ((size + width - 1) // width,), {"BY_PART": by_part}, {"OUT": out}, **sizes)


def _has_tma(gpu: Gpu, *widths: int) -> bool:
    """TMA needs rows that start on 16 bytes. FP32 serves only as a check, and its weights may lie anywhere."""
    return gpu.capability >= 90 and gpu.dtype != torch.float32 and all(width % 16 == 0 for width in widths)


def has_wide_tiles(gpu: Gpu, *widths: int) -> bool:
    """Whether two tiles fit in a program's registers and arrive by TMA, which is so on Hopper."""
    return gpu.capability == 90 and _has_tma(gpu, *widths)
