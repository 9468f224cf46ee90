"""The spec of DeepSeekMoE: a router, many small routed experts of which a token visits a few, and shared experts.

Expert parallelism cuts the routed experts. Tensor parallelism cuts nothing here: each rank routes its own tokens.
"""

from collections.abc import Sequence

from megatrain.recipes import Format
from megatrain.schema.fields import nearest_divisor
from megatrain.schema.model import ModelConfig
from megatrain.spec.costs import FP32_BYTES, ExpertTraffic, Footprint, Workload, share_sent
from megatrain.spec.layer import Collective, LayerSpec, Slot
from megatrain.spec.parameters import MATRICES, NOT_OPTIMIZED, Constant, Cut, Exported, ParameterSpec, linear_weight
from megatrain.spec.routing import ranks_visited
from megatrain.spec.sizes import TILE, field_bytes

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
            ParameterSpec("gate.weight", (experts, width), normal, MATRICES, exported=Exported.FP32),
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

    def footprint(self, work: Workload) -> Footprint:
        """That of evenly loaded experts."""
        model, tokens, value = self.model, work.own_tokens, work.value_bytes
        width, inner, chosen = model.hidden_size, model.moe_intermediate_size, model.num_experts_per_tok
        experts = model.n_routed_experts // work.ep
        received = tokens * ranks_visited(model, work.ep)  # a token comes to a rank once, for all its experts there
        relayed = tokens * ranks_visited(model, work.ep // work.node_size) if work.two_hops else 0
        assignments = tokens * chosen
        rows = _padded_rows(assignments, experts, work)
        routed = work.swiglu_mlp(rows, width, inner, experts)
        shared = work.swiglu_mlp(tokens, width, model.n_shared_experts * inner)

        norm_input_and_output = 2 * tokens * width * value
        router_scores = tokens * model.n_routed_experts * FP32_BYTES
        indices_and_routing_weights = 20 * assignments + 8 * rows + received * 12 * chosen
        if work.ep > 1:  # each hop has a 64-bit row for each choice
            indices_and_routing_weights += 8 * chosen * (tokens + relayed)
        shared_input = tokens * width * work.saved_bytes if work.quantized and model.n_shared_experts else 0
        routed_input = tokens * width * work.saved_bytes if work.quantized else 0
        if work.ep > 1:  # the inbox is kept as it came
            routed_input = received * self._token_row_bytes(work)
        saved = norm_input_and_output + router_scores + indices_and_routing_weights
        saved = saved + (shared_input + shared.saved) + routed_input

        arriving_gradient = received * width * work.operand_bytes if work.quantized or work.ep > 1 else 0
        if work.quantized and work.ep == 1 and model.n_shared_experts:  # both tilings wait for the shared experts
            arriving_gradient *= 2
        # The experts' rows are held until the end. Each hop back adds its inbox and its sums, and a relay sends those.
        hops_back = max(received + relayed, 2 * relayed + tokens) if work.two_hops else received + tokens
        returning_gradient = (received + hops_back) * width * value if work.ep > 1 else 0
        peak = saved + max(routed.peak + arriving_gradient, returning_gradient, shared.peak - shared.saved)
        delayed = routed.delayed + (shared.delayed if model.n_shared_experts else 0)
        return Footprint(saved + routed.saved, peak, delayed)

    def expert_exchange(self, work: Workload) -> ExpertTraffic:
        """Tokens and output gradients go out in the recipe's format, and sums come back unquantised."""
        model, tokens = self.model, work.tokens / work.tp
        width, chosen = model.hidden_size, model.num_experts_per_tok
        over_network, in_node = (tokens * rows for rows in self._rows_sent(work))
        rows = over_network + in_node
        shared_flops = 6 * width * model.moe_intermediate_size * model.n_shared_experts
        return ExpertTraffic(
            tokens=rows * self._token_row_bytes(work),
            outputs=rows * width * work.value_bytes,
            output_gradients=rows * _row_bytes(work.recipe.gradients, width),
            routing_gradients=rows * FP32_BYTES * chosen,
            overlapped_flops=shared_flops * tokens,
            network_share=over_network / rows if rows else 0,
        )

    def _rows_sent(self, work: Workload) -> tuple[float, float]:
        """For each token, the rows that one transfer sends over the network, and those that it sends inside a node."""
        visits = ranks_visited(self.model, work.ep)
        if work.two_hops:
            nodes = work.ep // work.node_size
            return ranks_visited(self.model, nodes) * share_sent(nodes), visits * share_sent(work.node_size)
        ranks_in_node = min(work.ep, work.node_size)
        return visits * (work.ep - ranks_in_node) / work.ep, visits * (ranks_in_node - 1) / work.ep

    def _token_row_bytes(self, work: Workload) -> int:
        """A token in a message, with its routing weights and its experts' ids, which take 4 bytes each."""
        choices = field_bytes(4 * self.model.num_experts_per_tok)
        return _row_bytes(work.recipe.activations, self.model.hidden_size) + 2 * choices


def _row_bytes(format: Format, width: int) -> int:
    """A row of so many values in a message: one field for them, and one for their scales if they have any."""
    elements = width * format.bits // 8
    return field_bytes(elements) + field_bytes(format.nbytes(1, width) - elements)


def _padded_rows(assignments: int, experts: int, work: Workload) -> float:
    """The rows of a grouped GEMM, in which each expert's are padded to whole tiles."""
    busy_experts = min(experts, assignments)
    worst = assignments + busy_experts * (TILE - 1)
    if work.gpu:  # it cannot wait for the counts, so it allows for the worst
        return worst
    if work.quantized:
        return max((assignments + worst) / 2, busy_experts * TILE)
    return assignments
