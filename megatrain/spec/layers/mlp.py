"""The spec of the dense SwiGLU MLP, which the first `first_k_dense_replace` blocks have in place of experts.

Tensor parallelism cuts it as Megatron does: gate and up are column-parallel, and down is row-parallel.
"""

from collections.abc import Sequence

from megatrain.schema.model import ModelConfig
from megatrain.spec.activation import ActivationKeys
from megatrain.spec.costs import NO_CONTEXT_TRAFFIC, ContextTraffic, Footprint, Workload
from megatrain.spec.layer import Collective, LayerSpec, Slot
from megatrain.spec.parameters import Cut, ParameterSpec, linear_weight


class MLPSpec(LayerSpec):
    module = "megatrain.model.layers.mlp:MLP"
    slot = Slot.MLP
    path = "mlp"
    config_keys = (ActivationKeys,)

    @classmethod
    def is_in(cls, model: ModelConfig, block: int) -> bool:
        return not model.is_moe(block)

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        ActivationKeys.of(model).check()

    def parameters(self) -> Sequence[ParameterSpec]:
        width, inner, side = self.model.hidden_size, self.model.intermediate_size, "model.intermediate_size"
        gate_up = {"gate_proj": inner, "up_proj": inner}
        return [
            linear_weight("gate_up_proj", width, gate_up, self.normal, Cut.COLUMN_PARALLEL, side),
            linear_weight("down_proj", inner, width, self.normal, Cut.ROW_PARALLEL, side),
        ]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        """Around the whole layer, since its two GEMMs run as one fused operation."""
        return [("", Collective.GATHER_INPUT), ("", Collective.SCATTER_OUTPUT)]

    def context_traffic(self, work: Workload) -> ContextTraffic:
        return NO_CONTEXT_TRAFFIC

    def mixing_flops(self, seq_len: int) -> float:
        return 0

    def footprint(self, work: Workload) -> Footprint:
        width = self.model.hidden_size
        mlp = work.swiglu_mlp(work.tokens, width, self.model.intermediate_size // work.tp)
        gathered_input = work.tokens * width * work.value_bytes
        gathered_gradient = gathered_input if work.tp > 1 else 0
        return Footprint(mlp.saved + gathered_input, mlp.peak + (gathered_input + gathered_gradient), mlp.delayed)
