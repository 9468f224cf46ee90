"""Holds the wgrad operands of a layer of experts back, so that several micro-batches share one GEMM.

`config/wgrads.py` says why, and how many. A queue goes by the count of its own layer's wgrads and by nothing else, so
the sums are the same however a schedule interleaves its passes. It runs at the step's last micro-batch at the latest,
inside that wgrad, so the gradient is complete where it would be without a queue.
"""

from torch import Tensor

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.weights import WgradOperands


class WgradQueue:
    """Runs the wgrads of `size` micro-batches together.

    Queues with different `turn`s run in different micro-batches. When the blocks take turns, every backward is about as
    long as the next, which a pipeline needs, and only half as many operands are held at a time.
    """

    def __init__(self, size: int, turn: int) -> None:
        self.size, self.turn = size, turn
        self.parts: list[WgradOperands] = []
        self.left = 0
        """The wgrads that are still to come in this step."""

    def start_step(self, micro_batches: int) -> None:
        """Expects one wgrad from each micro-batch."""
        self.parts, self.left = [], micro_batches

    def add(self, kernels: TorchKernels, out: Tensor, part: WgradOperands, accumulate: bool) -> None:
        """Stands for `kernels.weight_gradient`. `out` must be the same gradient throughout a step."""
        if self.parts and not accumulate:
            raise RuntimeError("a gradient was reduced or dropped while some of its wgrads were still held back")
        self.left -= 1
        is_due = self.left <= 0 or (self.left + self.turn) % self.size == 0
        if is_due and not self.parts:
            kernels.weight_gradient(out, *part, accumulate)
            return
        if not accumulate:
            out.zero_()
        self.parts.append(part)
        if is_due:
            parts, self.parts = self.parts, []
            kernels.merged_weight_gradient(out, parts)
