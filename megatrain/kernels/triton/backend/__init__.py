"""The Triton back end, with one module and one class for each subject of `kernels/definitions/`.

The definitions say what the operations mean, and these classes what to allocate and which kernel to launch. A launch
names its tensors as the kernel's parameters do, in capitals, and leaves out those of a part that it does not want.
"""

from dataclasses import dataclass

from megatrain.kernels.triton.backend.embedding import EmbeddingLaunches
from megatrain.kernels.triton.backend.exchange import ExchangeLaunches
from megatrain.kernels.triton.backend.heads import HeadLaunches
from megatrain.kernels.triton.backend.linear import LinearLaunches
from megatrain.kernels.triton.backend.logits import LogitLaunches
from megatrain.kernels.triton.backend.loss import LossLaunches
from megatrain.kernels.triton.backend.routing import RoutingLaunches
from megatrain.kernels.triton.backend.weights import WeightLaunches


@dataclass(frozen=True)
class TritonKernels(
    HeadLaunches,
    LogitLaunches,
    RoutingLaunches,
    EmbeddingLaunches,
    LossLaunches,
    ExchangeLaunches,
    WeightLaunches,
    LinearLaunches,
):
    """All the operations as Triton kernels."""
