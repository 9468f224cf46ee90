"""Every operation's definition in plain torch, with one module and one class for each subject.

`TorchKernels` joins those classes into the `torch` back end, which runs anywhere and emulates FP8. It is also the
oracle that the other back ends are checked against: they subclass it and override its methods.
"""

from dataclasses import dataclass

from megatrain.kernels.definitions.embedding import EmbeddingDefinitions
from megatrain.kernels.definitions.exchange import ExchangeDefinitions
from megatrain.kernels.definitions.heads import HeadDefinitions
from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.definitions.logits import LogitDefinitions
from megatrain.kernels.definitions.loss import LossDefinitions
from megatrain.kernels.definitions.routing import RoutingDefinitions
from megatrain.kernels.definitions.weights import WeightDefinitions


@dataclass(frozen=True)
class TorchKernels(
    HeadDefinitions,
    LogitDefinitions,
    RoutingDefinitions,
    EmbeddingDefinitions,
    LossDefinitions,
    ExchangeDefinitions,
    WeightDefinitions,
    LinearDefinitions,
):
    """All the operations, in the formats of one recipe."""
