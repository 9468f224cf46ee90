"""Defines `Layer` and `LayerOutput`, which are all that a block expects of its layers, whichever kind they are."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config import Config
from megatrain.model.builder import Builder
from megatrain.model.experts import ExpertExchange
from megatrain.model.kv_cache import Storage
from megatrain.model.router import Routing
from megatrain.model.sequence_parallel import SequenceParallel
from megatrain.spec.layer import LayerSpec


class LayerOutput(NamedTuple):
    """What every layer returns."""

    update: Tensor | None
    """[T, d], to be added to the residual stream. It may be None only beside an `exchange`."""
    loss: Tensor | None = None
    """The layer's auxiliary loss: its mean over each sequence, summed over the sequences."""
    routing: Routing | None = None
    """Which experts the tokens chose."""
    exchange: ExpertExchange | None = None
    """Tokens on their way to the routed experts, whose result the block will add to the update."""


class Layer(nn.Module, ABC):
    """The torch module of one `LayerSpec`. A subclass takes its submodules from `build`.

    Attention and MLP layers are called as `layer(x, norm, context)`. They apply the block's `norm` to x themselves, as
    in `self.some_linear(x, norm)`, which fuses it with quantising the GEMM's input. A layer that runs before attention
    is called as `layer(x, context)`. All return a `LayerOutput`.
    """

    shares_norm = False
    """Set by an MLP that calls `norm_for_readers`. The block then computes the norm as it adds attention's update."""
    replayable = False
    """Set by a layer whose pass of generation may be recorded once and replayed, as a CUDA graph or as compiled code.

    Such a pass never reads a tensor's values on the host, and changes nothing but its state's tensors, in place. A
    subclass does not inherit the promise, and must make it again.
    """
    loops_over_sizes = False
    """Set if Python loops over the batch or the length in that pass. CUDA graphs allow that, but it is not compiled."""

    def __init__(self, spec: LayerSpec, build: Builder) -> None:
        super().__init__()
        self.spec, self.precision = spec, build.precision
        self.sequence_parallel = SequenceParallel()
        self.largest_logits: Tensor | None = None
        """Under QK-clip, [heads]: each head's largest logit since the last update, if it has `clipped_heads`."""

    @property
    def records_logits(self) -> bool:
        """Whether this pass must call `record_logits`. Those of a validation do not count."""
        return self.largest_logits is not None and torch.is_grad_enabled()

    def record_logits(self, largest: Tensor) -> None:
        """Notes each head's largest input to the softmax in this micro-batch, [heads]."""
        assert self.largest_logits is not None
        self.largest_logits.copy_(self.largest_logits.maximum(largest))

    def prepare_training(self, config: Config) -> None:
        """Called once before a run trains the layer, so that it can read keys outside the `model` section."""

    @abstractmethod
    def new_state(self, storage: Storage) -> Any:
        """What generation must remember of earlier tokens, or None if the layer treats each token by itself.

        In a pass of generation, `forward` finds it as `context.window.states[self]`.
        """
