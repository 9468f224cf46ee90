"""The whole model as a row of units, and its parameters and FLOPs.

A unit is the smallest thing that a pipeline stage can hold. In order they are: the embedding, each block of the trunk,
the final norm with the head, and each MTP depth.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import megatrain.spec.connections
import megatrain.spec.layers  # noqa: F401  (these two register the kinds of connection and of layer)
from megatrain.schema.config import Config
from megatrain.schema.model import ModelConfig
from megatrain.spec.block import BlockSpec
from megatrain.spec.connection import ONE_STREAM, ConnectionSpec, Site, StateShape, connection_at
from megatrain.spec.layer import LayerCases, LayerSpec
from megatrain.spec.parameters import EMBEDDINGS, ComputeFormat, Cut, Normal, ParameterSpec, norm_weight

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, eq=False)
class Unit:
    """One unit of a model. The embedding and head are not among its parameters, since several units share them."""

    model: ModelConfig
    name: str
    parameters: tuple[ParameterSpec, ...] = ()
    """Its tensors, named within the whole model."""
    block: BlockSpec | None = None
    embeds: bool = False
    """Whether it looks tokens up in the embedding."""
    predicts: bool = False
    """Whether its output goes through the head."""
    connections: tuple[ConnectionSpec, ...] = ()
    """Its residual connections, in the order in which they run. The plain residual has none."""

    @property
    def state(self) -> StateShape:
        """The residual state that enters it."""
        return self.connections[0].state if self.connections else ONE_STREAM

    @property
    def input_width(self) -> int:
        """The values of each token that a pipeline stage which begins with it receives."""
        return self.state.vectors * self.model.hidden_size

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.block.layers if self.block else ()

    @cached_property
    def size(self) -> int:
        """Its trained values."""
        return sum(parameter.size for parameter in self.parameters if parameter.is_optimized)

    @cached_property
    def active_size(self) -> int:
        """The part of `size` that one token uses."""
        return sum(size for _, size in self._active_sizes())

    def mixing_flops(self, seq_len: int) -> float:
        """The part of `flops` that involves no weights."""
        return sum(layer.mixing_flops(seq_len) for layer in self.layers)

    def flops(self, seq_len: int) -> float:
        """Of one token's forward pass: 2 for each multiply-add of a GEMM, with attention counted causally."""
        return 2 * self._multiplied_size + self.mixing_flops(seq_len) + self.head_flops

    def decoding_flops(self, context: int) -> float:
        """Like `flops`, for one generated token that sees `context` tokens."""
        return 2 * self._multiplied_size + sum(layer.decoding_flops(context) for layer in self.layers) + self.head_flops

    @property
    def head_flops(self) -> int:
        """The part of `flops` that is the head's GEMM."""
        return 2 * self.model.hidden_size * self.model.vocab if self.predicts else 0

    def cache_bytes(self, tokens: int, bits: float) -> float:
        """What generation keeps for one request of this length, at so many bits for each value of the KV cache."""
        width = sum(layer.cache_width for layer in self.layers)
        return width * tokens * bits / 8 + 4 * sum(layer.state_size for layer in self.layers)

    @cached_property
    def _multiplied_size(self) -> int:
        """The values that a token is multiplied with. That leaves out vectors and lookup tables."""
        return sum(
            size
            for parameter, size in self._active_sizes()
            if parameter.cut is not Cut.LOOKUP_TABLE
            and (parameter.columns > 1 or parameter.compute is not ComputeFormat.FP32)
        )

    def _active_sizes(self) -> Iterator[tuple[ParameterSpec, int]]:
        owned = self.block.parameters_by_layer if self.block else [(None, each) for each in self.parameters]
        for layer, parameter in owned:
            if parameter.is_optimized:
                yield parameter, layer.active_size(parameter) if layer else parameter.size


class ModelSpec:
    """All that a model is made of. `model_spec` gives the one for a config."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        self.blocks = tuple(BlockSpec(model, index) for index in range(model.n_blocks))
        self.layers = tuple(layer for block in self.blocks for layer in block.layers)

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        model, trunk = self.model, self.model.num_hidden_layers
        blocks = [self._unit_of(block) for block in self.blocks]
        return Unit(model, "embedding", embeds=True), *blocks[:trunk], self._head_unit(), *blocks[trunk:]

    def kernel_cases(self, tp: int) -> tuple[LayerCases, ...]:
        """Those of the connections and layers that have kernels of their own, each once."""
        found = [connection.kernel_cases() for connection in self._head_unit().connections]
        return tuple(dict.fromkeys(filter(None, found + [layer.kernel_cases(tp) for layer in self.layers])))

    @property
    def mtp_width(self) -> int:
        """The values of each token that the first MTP depth reads of the trunk, or 0 without MTP."""
        return self.units[-1].input_width if self.model.num_nextn_predict_layers else 0

    def _head_unit(self) -> Unit:
        model = self.model
        connection = connection_at(model, model.num_hidden_layers - 1, Site.OUTPUT)
        connections = (connection,) if connection else ()
        parameters = [parameter.under(each.path) for each in connections for parameter in each.parameters()]
        parameters.append(norm_weight("norm", model.hidden_size))
        return Unit(model, "head", tuple(parameters), predicts=True, connections=connections)

    def _unit_of(self, block: BlockSpec) -> Unit:
        name = f"mtp {block.depth}" if block.depth else f"block {block.index}"
        parameters = tuple(parameter.under(f"layers.{block.index}") for parameter in block.parameters)
        connections = tuple(block.connections.values())
        return Unit(self.model, name, parameters, block, block.is_chained, block.depth > 0, connections)

    @cached_property
    def embedding(self) -> ParameterSpec:
        return self._vocabulary(EMBEDDING)

    @cached_property
    def head(self) -> ParameterSpec:
        """The embedding itself, if the two are tied."""
        return self.embedding if self.model.tie_word_embeddings else self._vocabulary(HEAD)

    def _vocabulary(self, name: str) -> ParameterSpec:
        shape, init = (self.model.vocab, self.model.hidden_size), Normal(self.model.initializer_range)
        return ParameterSpec(name, shape, init, EMBEDDINGS, Cut.COLUMN_PARALLEL, ComputeFormat.UNQUANTISED)

    @cached_property
    def parameters(self) -> dict[str, ParameterSpec]:
        """Every tensor of the model by name, in the order of its `state_dict`."""
        return self.parameters_of(self.units)

    def parameters_of(self, units: Sequence[Unit]) -> dict[str, ParameterSpec]:
        """The tensors that a holder of these units needs, with the embedding and the head if any of them uses those."""
        needed = [self.embedding] if any(unit.embeds for unit in units) else []
        for unit in sorted(units, key=lambda unit: unit.block is None):
            needed += unit.parameters
        if any(unit.predicts for unit in units):
            needed.append(self.head)
        return {parameter.name: parameter for parameter in needed}

    @cached_property
    def auxiliary_losses(self) -> dict[str, int]:
        """The name of each loss that layers add to the objective, and how many layers do."""
        return dict(Counter(layer.auxiliary_loss for layer in self.layers if layer.auxiliary_loss))

    def trained_modules(self, config: Config) -> tuple[str, ...] | None:
        """The paths of the only modules that this run trains, or None if it trains everything."""
        if config.train.freeze_trunk:
            return tuple(f"layers.{block.index}" for block in self.blocks if block.depth)
        alone = ((layer, layer.trained_alone(config)) for layer in self.layers)
        return tuple(f"layers.{layer.block}.{layer.path}.{path}" for layer, path in alone if path) or None


@lru_cache(32)
def model_spec(model: ModelConfig) -> ModelSpec:
    return ModelSpec(model)


def count_parameters(model: ModelConfig, active: bool = False, mtp: bool = False) -> int:
    """All trained values, or with `active` those that one token uses. As is usual, MTP counts only if asked for."""
    spec = model_spec(model)
    counted = spec.units if mtp else spec.units[: model.num_hidden_layers + 2]
    vocabulary = sum(parameter.size for parameter in {spec.embedding, spec.head})
    return vocabulary + sum(unit.active_size if active else unit.size for unit in counted)


def training_flops(model: ModelConfig, seq_len: int) -> float:
    """For one token, forward and backward, without recomputation."""
    return 3 * sum(unit.flops(seq_len) for unit in model_spec(model).units)
