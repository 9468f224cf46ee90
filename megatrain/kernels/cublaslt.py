"""Dense FP8 GEMMs on cuBLASLt, through torch's `scaled_mm`. It has DeepSeek's blocks on Hopper, from CUDA 12.9 on.

It wants both operands contiguous along the sum, and the scales of tiles with the sum as their slower dimension. The
Triton back end stores them just so. Only a weight's few scales have to be copied.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.gemm_variant import GemmShape, GemmVariant, Gpu
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import FP8, QuantizedTensor
from megatrain.recipes import FP8_BLOCKS
from megatrain.spec.sizes import TILE

CUBLASLT = "cublaslt"
ROW_MULTIPLE = 16


@dataclass(frozen=True)
class CublasLtGemm(GemmVariant):
    """Forward, dgrad and wgrad of a dense weight that consists of whole blocks."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        has_blocks = gpu.capability == 90 and shape.quantized and gpu.recipe.weights == FP8_BLOCKS
        return has_blocks and not shape.grouped and shape.n % TILE == 0 and shape.k % TILE == 0

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        assert x.scale is not None and weight.scale is not None
        a, a_scales, rows = x.data, x.scale, x.data.shape[0]
        b, b_scales = (weight.data[0].T, weight.scale[0].T) if transposed else (weight.data[0], weight.scale[0])
        if rows == 0:
            return a.new_empty((0, b.shape[0]), dtype=gpu.dtype)
        if padding := -rows % ROW_MULTIPLE:
            a = F.pad(a.view(torch.uint8), (0, 0, 0, padding)).view(FP8)
            a_scales = F.pad(a_scales, (0, 0, 0, padding))
        if padding := -b_scales.shape[1] % 4:  # a block's scales are read four at a time along the sum
            b_scales = F.pad(b_scales, (0, padding))
        out = _scaled_mm(a, a_scales, b, b_scales.contiguous().T, F.ScalingType.BlockWise128x128, gpu.dtype)
        return out if len(out) == rows else out[:rows]

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        """Column tiles are padded to whole tiles already. `scaled_mm` cannot add in place, which costs a pass."""
        assert grad.scale is not None and x.scale is not None
        by_tiles = F.ScalingType.BlockWise1x128
        result = _scaled_mm(grad.data.T, grad.scale.T, x.data.T, x.scale.contiguous().T, by_tiles, torch.float32)
        if accumulate:
            out[0].add_(result)
        else:
            out[0].copy_(result)


def _scaled_mm(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, b_blocks: "F.ScalingType", dtype: torch.dtype
) -> Tensor:
    """a @ b.T, for the codes of a [M, K] in 1 × 128 tiles and of b [N, K]. `b_scales` is as torch wants it."""
    a_scales, a_blocks = a_scales.T.contiguous().T, F.ScalingType.BlockWise1x128
    return F.scaled_mm(a.contiguous(), b.contiguous().T, a_scales, a_blocks, b_scales, b_blocks, output_dtype=dtype)
