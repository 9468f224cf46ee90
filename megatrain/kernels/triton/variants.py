"""The table of the ways to run a GEMM on the Triton back end. `kernels/gemm_variant.py` says what each provides."""

from dataclasses import dataclass

from torch import Tensor

from megatrain.kernels.cublaslt import CUBLASLT, CublasLtGemm
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import GemmShape, GemmVariant, Gpu
from megatrain.kernels.groups import Groups
from megatrain.kernels.operands import QuantizedTensor
from megatrain.kernels.triton.scaled_variants import DecodedGemm, ScaledGemm
from megatrain.kernels.triton.specialised_gemm import SpecialisedGemm
from megatrain.kernels.triton.tiled_gemm import TiledGemm


@dataclass(frozen=True)
class PlainGemm(GemmVariant):
    """A dense GEMM without scales is left to its definition, which on a GPU is one call of cuBLAS."""

    def takes(self, gpu: Gpu, shape: GemmShape) -> bool:
        return not shape.quantized and not shape.grouped

    def gemm(
        self, gpu: Gpu, x: QuantizedTensor, weight: QuantizedTensor, groups: Groups | None, transposed: bool
    ) -> Tensor:
        return TorchKernels.gemm(gpu, x, weight, groups, transposed)

    def weight_gradient(
        self, gpu: Gpu, out: Tensor, grad: QuantizedTensor, x: QuantizedTensor, groups: Groups | None, accumulate: bool
    ) -> None:
        TorchKernels.weight_gradient(gpu, out, grad, x, groups, accumulate)


VARIANTS: dict[str, GemmVariant] = {
    variant.name: variant
    for variant in (
        PlainGemm("cublas"),
        ScaledGemm("triton-scaled-specialized", untried=True, specialized=True),
        ScaledGemm("triton-scaled"),
        DecodedGemm("triton-decoded"),
        TiledGemm("triton"),
        TiledGemm("triton-narrow", wide=False),
        TiledGemm("triton-3-stages", most_stages=3),
        SpecialisedGemm("gluon", untried=True),
        CublasLtGemm(CUBLASLT),
    )
}
"""In order of preference: a shape's default is the first that takes it and is not untried."""
