"""The spec of DeepSeekMoE: a router, many small routed experts of which a token visits a few, and shared experts.

Expert parallelism cuts the routed experts. Tensor parallelism cuts nothing here: each rank routes its own tokens.

Two options change a layer's tensors. A *hash layer* (DeepSeek-V4) looks a token's experts up in a table, and has no
bias. A *latent* MoE (Kimi K3) projects tokens down for its routed experts, and their weighted sum up again.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from megatrain.errors import UserError
from megatrain.recipes import Format
from megatrain.schema.config import Config
from megatrain.schema.fields import AnyCase, Count, OptionalSize, nearest_divisor
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig
from megatrain.schema.training import TrainConfig
from megatrain.spec.activation import ActivationKeys
from megatrain.spec.costs import (
    FP32_BYTES,
    NO_CONTEXT_TRAFFIC,
    NO_FOOTPRINT,
    ContextTraffic,
    ExpertTraffic,
    Footprint,
    Workload,
    share_sent,
)
from megatrain.spec.layer import Collective, LayerSpec, Slot
from megatrain.spec.parameters import (
    MATRICES,
    NOT_OPTIMIZED,
    Constant,
    Cut,
    DistinctIds,
    Exported,
    ParameterSpec,
    linear_weight,
    norm_weight,
)
from megatrain.spec.routing import ranks_visited
from megatrain.spec.sizes import TILE, field_bytes

ROUTER_BIAS = "gate.e_score_correction_bias"


class MoEKeys(LayerKeys):
    extends = ModelConfig

    num_hash_layers: Count = 0
    """How many of the trunk's first MoE layers [route by a token's id](experts.md#hash-routing)."""
    routed_expert_hidden_size: OptionalSize = None
    """Width of the [latent](experts.md#latent-moe) in which the routed experts work; `null` for none."""
    latent_moe_use_norm: bool = True
    """Normalise the routed experts' sum before it leaves the latent."""


class BiasKeys(LayerKeys):
    extends = TrainConfig

    bias_update_rule: Annotated[Literal["sign", "quantile"], AnyCase] = "sign"
    """Move each router bias by γ, or set it by [quantiles](experts.md#quantile-balancing) at each step with γ > 0."""


def balances_by_quantiles(config: Config) -> bool:
    return BiasKeys.of(config.train).bias_update_rule == "quantile"


class MoESpec(LayerSpec):
    module = "megatrain.model.layers.moe:MoE"
    slot = Slot.MLP
    path = "mlp"
    config_keys = (ActivationKeys, MoEKeys, BiasKeys)

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        self.keys = MoEKeys.of(model)
        self.is_hashed = not model.depth_of(block) and block - model.first_k_dense_replace < self.keys.num_hash_layers
        self.is_latent = self.keys.routed_expert_hidden_size is not None
        self.routed_width = self.keys.routed_expert_hidden_size or model.hidden_size
        """Of the tokens that go to the routed experts, and of the sums that come back."""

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
        keys = MoEKeys.of(model)
        if not keys.latent_moe_use_norm and keys.routed_expert_hidden_size is None:
            raise ValueError("latent_moe_use_norm has no effect without model.routed_expert_hidden_size")

    @classmethod
    def check_run(cls, config: Config) -> None:
        if not balances_by_quantiles(config):
            return
        model, rule = config.model, "train.bias_update_rule=quantile"
        if model.topk_group < model.n_group:
            raise UserError(
                f"{rule} needs one threshold for all of a token's experts, and group-limited routing has none; "
                f"try model.topk_group={model.n_group}, or train.bias_update_rule=sign"
            )
        if model.scoring_func == "softmax":
            raise UserError(f"{rule} cannot resolve scores as small as softmax's; try train.bias_update_rule=sign")
        if model.num_experts_per_tok == model.n_routed_experts:
            raise UserError(f"{rule} has nothing to balance, as each token uses all {model.n_routed_experts} experts")
        if set(config.train.bias_update_speed.values()) - {0, *TrainConfig().bias_update_speed.values()}:
            raise UserError(
                f"{rule} sets each bias outright, and has no speed; "
                "leave train.bias_update_speed at its default, or at 0 for the steps in which the bias is to stay"
            )

    def parameters(self) -> Sequence[ParameterSpec]:
        model, normal, cut = self.model, self.normal, Cut.EXPERT_PARALLEL
        width, inner, experts = model.hidden_size, model.moe_intermediate_size, model.n_routed_experts
        gate_up = {"experts.{expert}.gate_proj": inner, "experts.{expert}.up_proj": inner}
        down = {"experts.{expert}.down_proj": self.routed_width}
        if self.is_hashed:  # the vocabulary is unknown until the tokenizer is, and nothing is built before that
            shape = model.vocab_size or 1, model.num_experts_per_tok
            chooser = ParameterSpec("gate.tid2eid", shape, DistinctIds(experts), NOT_OPTIMIZED)
        else:
            chooser = ParameterSpec(ROUTER_BIAS, (experts,), Constant(0), NOT_OPTIMIZED)
        parameters = [
            ParameterSpec("gate.weight", (experts, width), normal, MATRICES, exported=Exported.FP32),
            chooser,
            linear_weight("experts.gate_up_proj", self.routed_width, gate_up, normal, cut, experts=experts),
            linear_weight("experts.down_proj", inner, down, normal, cut, experts=experts),
        ]
        if shared := model.n_shared_experts * inner:  # several shared experts are one wider MLP
            shared_gate_up = {"shared_experts.gate_proj": shared, "shared_experts.up_proj": shared}
            parameters.append(linear_weight("shared_experts.gate_up_proj", width, shared_gate_up, normal))
            parameters.append(linear_weight("shared_experts.down_proj", shared, width, normal))
        if self.is_latent:
            parameters.append(linear_weight("routed_expert_down_proj", width, self.routed_width, normal))
            if self.keys.latent_moe_use_norm:
                parameters.append(norm_weight("routed_expert_norm", self.routed_width))
            parameters.append(linear_weight("routed_expert_up_proj", self.routed_width, width, normal))
        return parameters

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        return []

    def context_traffic(self, work: Workload) -> ContextTraffic:
        return NO_CONTEXT_TRAFFIC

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
        experts, narrow = model.n_routed_experts // work.ep, self.routed_width
        received = tokens * self._visited(work.ep)  # a token comes to a rank once, for all its experts there
        relayed = tokens * self._visited(work.ep // work.node_size) if work.two_hops else 0
        assignments = tokens * chosen
        rows = _padded_rows(assignments, experts, work)
        routed = work.swiglu_mlp(rows, narrow, inner, experts)
        shared = work.swiglu_mlp(tokens, width, model.n_shared_experts * inner)
        latent = self._latent_footprint(work)

        norm_input_and_output = 2 * tokens * width * value
        router_scores = tokens * model.n_routed_experts * FP32_BYTES
        indices_and_routing_weights = 20 * assignments + 8 * rows + received * 12 * chosen
        if work.ep > 1:  # each hop has a 64-bit row for each choice
            indices_and_routing_weights += 8 * chosen * (tokens + relayed)
        shared_input = tokens * width * work.saved_bytes if work.quantized and model.n_shared_experts else 0
        routed_input = tokens * narrow * work.saved_bytes if work.quantized else 0
        if work.ep > 1:  # the inbox is kept as it came
            routed_input = received * self._token_row_bytes(work)
        saved = norm_input_and_output + router_scores + indices_and_routing_weights
        saved = saved + (shared_input + shared.saved) + routed_input + latent.saved

        arriving_gradient = received * narrow * work.operand_bytes if work.quantized or work.ep > 1 else 0
        if work.quantized and work.ep == 1 and model.n_shared_experts and not self.is_latent:
            arriving_gradient *= 2  # both tilings wait for the shared experts
        # The experts' rows are held until the end. Each hop back adds its inbox and its sums, and a relay sends those.
        hops_back = max(received + relayed, 2 * relayed + tokens) if work.two_hops else received + tokens
        returning_gradient = (received + hops_back) * narrow * value if work.ep > 1 else 0
        peak = saved + max(routed.peak + arriving_gradient, returning_gradient, shared.peak - shared.saved)
        peak = max(peak, saved + routed.saved + latent.peak - latent.saved)
        delayed = routed.delayed + (shared.delayed if model.n_shared_experts else 0) + latent.delayed
        return Footprint(saved + routed.saved, peak, delayed)

    def _latent_footprint(self, work: Workload) -> Footprint:
        """That of the two projections. Unquantised, the first saves only the norm's output, which the router does."""
        if not self.is_latent:
            return NO_FOOTPRINT
        tokens, width, narrow = work.own_tokens, self.model.hidden_size, self.routed_width
        down, up = work.linear(tokens, width, narrow), work.linear(tokens, narrow, width)
        latent = tokens * narrow * work.value_bytes
        saved = down.saved if work.quantized else (latent if work.ep == 1 else 0)
        saved += latent if self.keys.latent_moe_use_norm else up.saved
        return Footprint(saved, saved + max(down.peak - down.saved, up.peak - up.saved), down.delayed + up.delayed)

    def expert_exchange(self, work: Workload) -> ExpertTraffic:
        """Tokens and output gradients go out in the recipe's format, and sums come back unquantised."""
        model, tokens = self.model, work.tokens / work.tp
        width, chosen = self.routed_width, model.num_experts_per_tok
        over_network, in_node = (tokens * rows for rows in self._rows_sent(work))
        rows = over_network + in_node
        shared_flops = 6 * model.hidden_size * model.moe_intermediate_size * model.n_shared_experts
        return ExpertTraffic(
            tokens=rows * self._token_row_bytes(work),
            outputs=rows * width * work.value_bytes,
            output_gradients=rows * _row_bytes(work.recipe.gradients, width),
            routing_gradients=rows * FP32_BYTES * chosen,
            overlapped_flops=shared_flops * tokens,
            network_share=over_network / rows if rows else 0,
            saves_outputs=self.is_latent,
        )

    def _visited(self, ranks: int) -> float:
        """How many of so many ranks, or nodes, a token goes to. A hash layer's table knows no groups."""
        return ranks_visited(self.model.replace(n_group=1, topk_group=1) if self.is_hashed else self.model, ranks)

    def _rows_sent(self, work: Workload) -> tuple[float, float]:
        """For each token, the rows that one transfer sends over the network, and those that it sends inside a node."""
        visits = self._visited(work.ep)
        if work.two_hops:
            nodes = work.ep // work.node_size
            return self._visited(nodes) * share_sent(nodes), visits * share_sent(work.node_size)
        ranks_in_node = min(work.ep, work.node_size)
        return visits * (work.ep - ranks_in_node) / work.ep, visits * (ranks_in_node - 1) / work.ep

    def _token_row_bytes(self, work: Workload) -> int:
        """A token in a message, with its routing weights and its experts' ids, which take 4 bytes each."""
        choices = field_bytes(4 * self.model.num_experts_per_tok)
        return _row_bytes(work.recipe.activations, self.routed_width) + 2 * choices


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
