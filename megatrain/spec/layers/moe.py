"""The spec of DeepSeekMoE: a router, many small routed experts of which a token visits a few, and shared experts.

Expert parallelism cuts the routed experts. Tensor parallelism cuts nothing here: each rank routes its own tokens.
"""

from collections.abc import Sequence

from megatrain.schema.fields import nearest_divisor
from megatrain.schema.model import ModelConfig
from megatrain.spec.layer import Collective, LayerSpec, Slot
from megatrain.spec.parameters import MATRICES, NOT_OPTIMIZED, Constant, Cut, ParameterSpec, linear_weight

ROUTER_BIAS = "gate.e_score_correction_bias"


class MoESpec(LayerSpec):
    module = "megatrain.model.layers.moe:MoE"
    slot = Slot.MLP
    path = "mlp"

    @classmethod
    def is_in(cls, model: ModelConfig, block: int) -> bool:
        return model.is_moe(block)

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        experts, groups, chosen = model.n_routed_experts, model.n_group, model.num_experts_per_tok
        if experts % groups:
            raise ValueError(
                f"n_group={groups} does not divide n_routed_experts={experts}; "
                f"try model.n_group={nearest_divisor(experts, groups)}"
            )
        if model.topk_group > groups:
            raise ValueError(
                f"topk_group={model.topk_group} is more than n_group={groups}; try model.topk_group={groups}"
            )
        if chosen > (within_reach := experts // groups * model.topk_group):
            raise ValueError(
                f"num_experts_per_tok={chosen}, but a token reaches only {within_reach} of n_routed_experts={experts} "
                f"(topk_group={model.topk_group} of n_group={groups}); try model.num_experts_per_tok={within_reach}"
            )

    def parameters(self) -> Sequence[ParameterSpec]:
        model, normal, cut = self.model, self.normal, Cut.EXPERT_PARALLEL
        width, inner, experts = model.hidden_size, model.moe_intermediate_size, model.n_routed_experts
        gate_up = {"experts.{expert}.gate_proj": inner, "experts.{expert}.up_proj": inner}
        down = {"experts.{expert}.down_proj": width}
        parameters = [
            ParameterSpec("gate.weight", (experts, width), normal, MATRICES),
            ParameterSpec(ROUTER_BIAS, (experts,), Constant(0), NOT_OPTIMIZED),
            linear_weight("experts.gate_up_proj", width, gate_up, normal, cut, experts=experts),
            linear_weight("experts.down_proj", inner, down, normal, cut, experts=experts),
        ]
        if shared := model.n_shared_experts * inner:  # several shared experts are one wider MLP
            shared_gate_up = {"shared_experts.gate_proj": shared, "shared_experts.up_proj": shared}
            parameters.append(linear_weight("shared_experts.gate_up_proj", width, shared_gate_up, normal))
            parameters.append(linear_weight("shared_experts.down_proj", shared, width, normal))
        return parameters

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        return []

    def mixing_flops(self, seq_len: int) -> float:
        return 0

    def active_size(self, parameter: ParameterSpec) -> int:
        if parameter.experts:
            return parameter.size // parameter.experts * self.model.num_experts_per_tok
        return parameter.size
