"""Every operation on random inputs of a given shape, ready to be run, timed and compared with its definition.

The kernels' tests, the self-check, `megatrain doctor` and the benchmarks all run from these cases, so an operation
that has a case here is covered by each of them. There is one module for each subject of `definitions/`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from megatrain.kernels.cases.case import Case
from megatrain.kernels.cases.embedding import embedding_cases
from megatrain.kernels.cases.exchange import exchange_cases
from megatrain.kernels.cases.heads import DEEPSEEK_HEADS, HeadShape, head_cases
from megatrain.kernels.cases.linear import linear_cases
from megatrain.kernels.cases.logits import logit_cases
from megatrain.kernels.cases.loss import loss_cases
from megatrain.kernels.cases.routing import SMALL_RULE, routing_cases
from megatrain.kernels.cases.weights import weight_cases
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.routing import RoutingRule
from megatrain.spec.activation import SWIGLU, Activation

__all__ = ["Case", "MlpOptions", "cases"]


class MlpOptions(NamedTuple):
    """How a model's MLPs and experts differ from DeepSeek-V3's."""

    activation: Activation = SWIGLU
    latent: int | None = None
    """The width of the routed experts' tokens, if it is not the model's."""


USUAL_MLPS = MlpOptions()


def cases(
    kernels: TorchKernels,
    device: torch.device,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    ragged: bool = True,
    heads: HeadShape = DEEPSEEK_HEADS,
    router: RoutingRule = SMALL_RULE,
    exchange: bool = True,
    vocabulary: int | None = None,
    mlps: MlpOptions = USUAL_MLPS,
) -> Iterator[Case]:
    """The cases of every subject, for a block with these experts. No global random state is used.

    `ragged` routing is skewed, leaves the first expert empty and some slots unused; otherwise it is uniform.
    Only expert parallelism needs the kernels of the `exchange`.
    """
    yield from linear_cases(
        kernels, device, tokens, hidden, width, experts, top_k, ragged, mlps.activation, mlps.latent
    )
    yield from head_cases(kernels, device, tokens, heads)
    yield from logit_cases(kernels, device, tokens)
    yield from routing_cases(kernels, device, tokens, hidden, router, ragged)
    yield from embedding_cases(kernels, device, tokens, hidden)
    yield from loss_cases(kernels, device, tokens, vocabulary or hidden)
    if exchange:
        yield from exchange_cases(kernels, device, tokens, mlps.latent or hidden, experts, top_k)
    yield from weight_cases(kernels, device, tokens, mlps.latent or hidden, width, experts)
