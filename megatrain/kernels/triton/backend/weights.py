"""Launches the kernels of `triton/weights.py`, for the operations of `definitions/weights.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.config.wgrads import MERGED_FORMATS
from megatrain.kernels.definitions.weights import WgradOperands
from megatrain.kernels.operands import Operand, QuantizedTensor, tiles_in
from megatrain.kernels.triton.backend.linear import LinearLaunches
from megatrain.kernels.triton.launch import launch
from megatrain.kernels.triton.tiled_gemm import TiledGemm, wgrad_reads
from megatrain.spec.sizes import MOST_MERGED_WGRADS

_TILED = TiledGemm("merged")


@dataclass(frozen=True)
class WeightLaunches(LinearLaunches):
    """Working copies from gathered codes, and wgrad over several micro-batches, as Triton kernels."""

    def weight_from_codes(self, rows: QuantizedTensor, columns: QuantizedTensor | None, backward: bool) -> Operand:
        if not backward:
            return Operand(rows, None)
        if columns is None:
            columns = rows._replace(by_columns=True)
        experts, m, n = columns.data.shape
        codes = columns.data.view(torch.uint8)
        transposed = codes.new_empty(experts, n, m)  # dgrad's codes must be contiguous along its sum
        grid = (tiles_in(m) * tiles_in(n), experts)
        launch("transpose_codes", grid, {"CODES": codes}, {"TRANSPOSED": transposed}, M=m, N=n, num_warps=8)
        return Operand(rows, columns._replace(data=transposed.view(columns.data.dtype).mT))

    def merges_weight_gradients(self) -> bool:
        # The kernel applies scales in software. From Blackwell on, a wgrad that leaves them to the tensor cores wins.
        return self.recipe.weights in MERGED_FORMATS and not (self.quantized and self.capability >= 100)

    def merged_weight_gradient(self, out: Tensor, parts: Sequence[WgradOperands]) -> None:
        assert len(parts) <= MOST_MERGED_WGRADS
        parts = [part for part in parts if len(part.x.data)]  # TMA cannot describe an empty tensor
        if len(parts) < 2 or not self.merges_weight_gradients():
            super().merged_weight_gradient(out, parts)
            return
        experts, m, n = out.shape
        reads: dict[str, Any] = {}
        sizes = {"parts": len(parts), "M": m, "N": n}
        for number in range(MOST_MERGED_WGRADS):
            part = parts[min(number, len(parts) - 1)]
            reads |= {f"{name}{number}": tensor for name, tensor in wgrad_reads(self, *part).items()}
            sizes[f"tokens{number}"] = len(part.x.data)
        programs, tiling = _TILED.wgrad_tiling(self, m, n)
        launch("merged_weight_gradient", (programs, experts), reads, {"OUT": out}, **sizes, **tiling)
