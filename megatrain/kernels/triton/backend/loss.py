"""Launches the kernels of the head's cross-entropy, for the operations of `definitions/loss.py`."""

from torch import Tensor
from triton import next_power_of_2

from megatrain.kernels.definitions.loss import Gather
from megatrain.kernels.triton.backend.linear import LinearLaunches
from megatrain.kernels.triton.launch import launch

LONGEST_ROW_IN_REGISTERS = 32_768  # FP32 values, which are half of a multiprocessor's registers


class LossLaunches(LinearLaunches):
    """The cross-entropy in one pass over the logits where a row fits in registers, and otherwise in two."""

    def cross_entropy(
        self,
        scores: Tensor,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        z_weight: Tensor,
        gather: Gather | None = None,
        out: Tensor | None = None,
    ) -> Tensor | None:
        m, n = logits.shape
        if gather is not None or n > LONGEST_ROW_IN_REGISTERS:
            return super().cross_entropy(scores, logits, targets, weights, z_weight, gather, out)
        grad = None
        if weights is not None:
            grad = logits.new_empty((m, n), dtype=self.dtype) if out is None else out
        reads = {"LOGITS": logits, "TARGETS": targets, "WEIGHTS": weights, "Z_WEIGHT": z_weight}
        width = next_power_of_2(n)
        warps = min(16, max(1, width // 512))
        launch("cross_entropy", (m,), reads, {"SCORES": scores, "GRAD": grad}, N=n, WIDTH=width, num_warps=warps)
        return grad

    def softmax_stats(self, logits: Tensor, targets: Tensor) -> Tensor:
        m, n = logits.shape
        stats = logits.new_empty(m, 3)
        reads = {"LOGITS": logits, "TARGETS": targets}
        launch("softmax_stats", (m,), reads, {"STATS": stats}, N=n, WIDTH=4096, num_warps=8)
        return stats

    def softmax_gradient(
        self,
        logits: Tensor,
        stats: Tensor,
        targets: Tensor,
        lse: Tensor,
        weights: Tensor,
        z_weight: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:
        m, n = logits.shape
        width = 4096
        grad = logits.new_empty((m, n), dtype=self.dtype) if out is None else out
        grid = (m, (n + width - 1) // width)
        reads = {"LOGITS": logits, "TARGETS": targets, "LSE": lse, "WEIGHTS": weights, "Z_WEIGHT": z_weight}
        launch("softmax_gradient", grid, reads, {"GRAD": grad}, N=n, WIDTH=width, num_warps=8)
        return grad
