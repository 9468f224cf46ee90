"""Which layers a block has, and the norms, residual connections and MTP projections that the block puts around them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from megatrain.schema.model import ModelConfig
from megatrain.spec.connection import ONE_STREAM, Site, connection_at
from megatrain.spec.layer import LAYER_KINDS, LayerSpec, Slot
from megatrain.spec.parameters import Exported, LogicalMatrix, Normal, ParameterSpec, linear_weight, norm_weight


class BlockSpec:
    """Block `index` of a model. The MTP depths follow the trunk's blocks, as in DeepSeek's checkpoints."""

    def __init__(self, model: ModelConfig, index: int) -> None:
        self.model, self.index = model, index
        self.depth = model.depth_of(index)
        """The MTP depth, or 0 in the trunk."""
        self.is_chained = self.depth > 0 and model.mtp_style == "chain"
        """Whether it reads the embedding of a later token, as DeepSeek's MTP modules do."""
        present = [kind for kind in LAYER_KINDS if kind.is_in(model, index)]
        kinds = {slot: [kind for kind in present if kind.slot is slot] for slot in Slot}
        self.before_attention = tuple(kind(model, index) for kind in kinds[Slot.BEFORE_ATTENTION])
        self.attention = kinds[Slot.ATTENTION][-1](model, index)
        self.mlp = kinds[Slot.MLP][-1](model, index)
        sites = list(Site) if self.depth else [Site.ATTENTION, Site.MLP]
        self.connections = {site: found for site in sites if (found := connection_at(model, index, site))}
        """By site. The plain residual has none."""
        self.state = self.connections[Site.ATTENTION].state if self.connections else ONE_STREAM
        """The residual state that enters the block."""

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """In the order in which they run."""
        return *self.before_attention, self.attention, self.mlp

    @cached_property
    def parameters(self) -> tuple[ParameterSpec, ...]:
        """All tensors of the block, named within it, in the order of its `state_dict`."""
        return tuple(parameter for _, parameter in self.parameters_by_layer)

    @cached_property
    def parameters_by_layer(self) -> tuple[tuple[LayerSpec | None, ParameterSpec], ...]:
        """`parameters`, each with its layer, or with None if it is the block's own."""
        return tuple(self._walk())

    def _walk(self) -> Iterator[tuple[LayerSpec | None, ParameterSpec]]:
        width = self.model.hidden_size
        norms = {Slot.ATTENTION: "input_layernorm", Slot.MLP: "post_attention_layernorm"}
        for layer in self.layers:
            if layer.slot in norms:
                yield None, norm_weight(norms[layer.slot], width)
            for parameter in layer.parameters():
                yield layer, parameter.under(layer.path)
        for connection in self.connections.values():
            for parameter in connection.parameters():
                yield None, parameter.under(connection.path)
        if self.is_chained:
            yield None, norm_weight("enorm", width)
            yield None, norm_weight("hnorm", width)
            normal = Normal(self.model.initializer_range)
            if self.connections:  # the halves of eh_proj, since one embedding joins several streams
                yield from ((None, linear_weight(name, width, width, normal)) for name in ("e_proj", "h_proj"))
            else:
                yield None, replace(linear_weight("eh_proj", 2 * width, width, normal), exported=Exported.UNQUANTISED)
        if self.depth:
            yield None, replace(norm_weight("norm", width), stacks=(LogicalMatrix("shared_head.norm.weight", width),))
