"""The dense SwiGLU MLP: down(silu(gate(x)) * up(x)), or the same with the model's other activation."""

from torch import Tensor

from megatrain.model.builder import Builder
from megatrain.model.context import Context
from megatrain.model.kv_cache import Storage
from megatrain.model.layer import Layer, LayerOutput
from megatrain.precision import RMSNorm, swiglu_mlp
from megatrain.spec.activation import Activation
from megatrain.spec.layers.mlp import MLPSpec


class MLP(Layer):
    replayable = True

    def __init__(self, spec: MLPSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.gate_up_proj = build.linear("gate_up_proj")
        self.gate_up_proj.activation = Activation.of(spec.model)
        self.down_proj = build.linear("down_proj")

    def forward(self, x: Tensor, norm: RMSNorm, context: Context) -> LayerOutput:
        return LayerOutput(swiglu_mlp(x, self.gate_up_proj, self.down_proj, norm))

    def new_state(self, storage: Storage) -> None:
        return None
