"""A new kind of layer in one file: a gated short convolution that takes the place of attention, much as in LFM2.

The file is also a command line that knows the layer. Use it wherever you would use `megatrain`:

    python examples/gated_convolution.py train tiny "model.layer_types=[gated_convolution,full_attention]"

docs/extending.md explains each part.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from megatrain.cli import main
from megatrain.config import ModelConfig
from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.convolution import short_convolution
from megatrain.model.kv_cache import RecentInputs, Storage
from megatrain.model.layer import Layer, LayerOutput
from megatrain.precision import RMSNorm
from megatrain.schema.fields import Size
from megatrain.schema.layer_keys import LayerKeys
from megatrain.spec.costs import ContextTraffic, Footprint, Workload
from megatrain.spec.layer import Collective, LayerSpec, register_layer
from megatrain.spec.parameters import FILTERS, Cut, Normal, ParameterSpec, linear_weight


class GatedConvolutionKeys(LayerKeys):
    extends = ModelConfig

    convolution_channels: Size = 256
    """Channels of the gated convolution."""
    convolution_taps: Size = 3
    """Tokens that it reads, the newest included."""


@register_layer
class GatedConvolutionSpec(LayerSpec):
    """Each channel is convolved by itself, so tensor parallelism gives each rank some channels of all tokens."""

    module = f"{__name__}:GatedConvolution"
    layer_type = "gated_convolution"
    config_keys = (GatedConvolutionKeys,)

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        keys = GatedConvolutionKeys.of(model)
        self.channels, self.taps = keys.convolution_channels, keys.convolution_taps

    def parameters(self) -> Sequence[ParameterSpec]:
        width, channels, side = self.model.hidden_size, self.channels, "model.convolution_channels"
        value_and_gate = {"value_proj": channels, "gate_proj": channels}
        return [
            ParameterSpec("filters", (channels, self.taps), Normal(self.taps**-0.5), FILTERS, Cut.COLUMN_PARALLEL),
            linear_weight("in_proj", width, value_and_gate, self.normal, Cut.COLUMN_PARALLEL, side),
            linear_weight("out_proj", channels, width, self.normal, Cut.ROW_PARALLEL, side),
        ]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        return [("in_proj", Collective.GATHER_INPUT), ("out_proj", Collective.SCATTER_OUTPUT)]

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        return {"model.convolution_channels": self.channels}

    def context_traffic(self, work: Workload) -> ContextTraffic:
        return work.context_look_back(self.taps - 1, self.channels // work.tp)

    def mixing_flops(self, seq_len: int) -> float:
        return 0  # the filters are weights, and are counted as such

    def footprint(self, work: Workload) -> Footprint:
        saved_per_channel = self.taps + 3  # each tap's input, the convolution before and after its SiLU, and the gate
        saved = work.activations(work.tokens, saved_per_channel * self.channels // work.tp)
        return self.norm_and_linear_footprint(work).then(saved)

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.channels


class GatedConvolution(Layer):
    replayable = True

    def __init__(self, spec: GatedConvolutionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.filters = build.tensor("filters")
        self.in_proj = build.linear("in_proj")
        self.out_proj = build.linear("out_proj")

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        value, gate = self.in_proj(x, norm).unflatten(0, context.shape).chunk(2, -1)  # [B, S, channels]
        if context.window is None:
            mixed = context.look_back(self.convolve, value, self.filters.shape[1] - 1)
        else:
            recent = context.window.states[self]
            mixed = self.convolve(recent.extend(value, context.window), None)[:, recent.lag :]
        return LayerOutput(self.out_proj((mixed * gate).flatten(0, 1)))

    def convolve(self, value: Tensor, documents: Tensor | None) -> Tensor:
        return short_convolution(value, self.filters, documents)

    def new_state(self, storage: Storage) -> RecentInputs:
        channels, taps = self.filters.shape
        return RecentInputs(storage, taps - 1, channels, self.precision.dtype)


if __name__ == "__main__":
    main()
