"""Launches the warp-specialised GEMMs of `specialised.py`."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.gemm_variant import GemmShape, GemmVariant, Gpu, expert_tables
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import QuantizedTensor, tiles_in
from megatrain.kernels.triton.launch import launch
from megatrain.kernels.triton.tiled_gemm import has_wide_tiles, in_parts, parts_of_tokens
from megatrain.recipes import FP8_BLOCKS


@dataclass(frozen=True)
class SpecialisedGemm(GemmVariant):
    """Blockwise FP8 on Hopper, with one resident program on each free multiprocessor."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        return shape.quantized and gpu.recipe.weights == FP8_BLOCKS and has_wide_tiles(gpu, shape.n, shape.k)

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        assert x.scale is not None
        m, k = x.data.shape
        b = weight.data.mT if transposed else weight.data
        n = b.shape[1]
        out = x.data.new_empty((m, n), dtype=gpu.dtype)
        scales = F.pad(x.scale.T, (0, -m % 4)) if m % 4 else x.scale.T  # a copy by TMA starts on 16 bytes
        reads = {"A": x.data, "A_SCALES": scales, "B": b, "B_SCALES": weight.scale, **expert_tables(groups)}
        grid = (min(gpu.free_multiprocessors, tiles_in(m) * _pairs_of_tiles(n)),)
        sizes = {"M": m, "scale_pitch": scales.shape[1], "N": n, "K": k, "TRANSPOSED": transposed}
        launch("specialised_gemm", grid, reads, {"OUT": out}, **sizes, num_warps=4)
        return out

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        _, m, n = out.shape
        tokens, tiles = x.data.shape[0], _pairs_of_tiles(m) * tiles_in(n)
        reads = {"A": grad.data.T, "A_SCALES": grad.scale, "B": x.data.T, "B_SCALES": x.scale}
        reads["STARTS"] = None if groups is None else groups.starts

        def run(out: Tensor, accumulate: bool) -> None:
            # Tiles that fit in one wave have a program each, or reserving would always make two waves of them.
            total = out.shape[0] * tiles
            grid = (total if total <= gpu.multiprocessors else gpu.free_multiprocessors,)
            sizes = {"groups": out.shape[0], "tokens": tokens, "M": m, "N": n, "ACCUMULATE": accumulate}
            launch("specialised_weight_gradient", grid, reads, {"OUT": out}, **sizes, num_warps=4)

        in_parts(run, out, accumulate, parts_of_tokens(gpu, tiles, tokens) if groups is None else 1)


def _pairs_of_tiles(size: int) -> int:
    return (tiles_in(size) + 1) // 2
