"""Llama, and the families that share its grouped-query attention: Qwen3, Qwen3-MoE, GLM-4.5 and MiniMax-M2.

They differ in their MLPs or routers, and in what they do to queries and keys before rotating them. Each can be given a
chain of MTP modules, which a folder holds as GLM-4.5's release does: in the layers after the trunk's.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

from megatrain.errors import UserError
from megatrain.schema.model import FULL_ATTENTION, ModelConfig
from megatrain.spec.families.rope_scaling import read_rope, write_rope
from megatrain.spec.family import Family, PublishedTensor, Settings, check_allowed
from megatrain.spec.heads import head_sizes
from megatrain.spec.layer import LayerSpec
from megatrain.spec.layers.grouped_query_attention import GroupedQueryAttentionSpec, GroupedQueryKeys
from megatrain.spec.layers.mlp import MLPSpec
from megatrain.spec.layers.moe import ROUTER_BIAS, MoESpec

ALL_DENSE = 10_000
"""A `first_k_dense_replace` above any number of blocks, so that MTP modules which are added later are dense too."""
# Keys of the `model` section that have no effect without latent attention, and those that have none without experts.
_LATENT_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave")
_EXPERT_KEYS = (
    *("first_k_dense_replace", "moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok"),
    *("n_group", "topk_group", "scoring_func", "norm_topk_prob", "routed_scaling_factor"),
)
_ATTENTION_KEYS = (*_LATENT_KEYS, *GroupedQueryKeys.model_fields, "rope_parameters")
_COMMON_DEFAULTS: Settings = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
}


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    layer_kinds: ClassVar[tuple[type[LayerSpec], ...]] = (GroupedQueryAttentionSpec, MLPSpec)

    defaults = _COMMON_DEFAULTS | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}
    allowed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),  # here it gives the output's projection a bias too
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "use_sliding_window": (False,),
        "mtp_hidden_states_first": (False,),
    }
    derived_keys: ClassVar[tuple[str, ...]] = (*_ATTENTION_KEYS, *_EXPERT_KEYS)
    constant_settings: ClassVar[Settings] = {"hidden_act": "silu"}
    implied: ClassVar[Settings] = {"first_k_dense_replace": ALL_DENSE}
    """Our model keys that have one value in all of its models, and that config.json therefore does not state."""
    rope_defaults: ClassVar[Settings] = {"rope_theta": 10000.0, "partial_rotary_factor": 1.0}
    has_mtp_layers: ClassVar[bool] = False
    """Whether its releases have MTP layers, so that the loaders expect them."""

    stacked_modules: ClassVar[dict[str, tuple[str, ...]]] = {"gate_proj": ("gate_up_proj",), "q_proj": ("qkv_proj",)}

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self.keys = GroupedQueryKeys.of(model)
        self.is_grouped = self.keys.attention_type == "grouped_query"

    def resembles(self) -> bool:
        return self.is_grouped

    def unsupported_sizes(self) -> list[str]:
        """Llama's own config wants heads that divide the width, even where `head_dim` is given."""
        values = self.model.model_dump(include=set(self.implied))
        if not self.layers_of(MoESpec):
            values = {key: value for key, value in values.items() if key not in _EXPERT_KEYS}
        keys = [key for key, value in values.items() if value != self.implied[key]]
        is_uneven = type(self) is Llama and self.model.hidden_size % self.model.num_attention_heads
        return [*keys, "num_attention_heads"] if is_uneven else keys

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        model: Settings = super().read_settings(given) | cls.implied | {"attention_type": "grouped_query"}
        for layer_type in given.get("layer_types") or ():
            check_allowed({"layer_types": layer_type}, {"layer_types": (FULL_ATTENTION,)})
        # The share of rotated channels stands among the rotary settings, or else beside them.
        given = cls.rope_defaults | given
        scaling = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
        share = {"partial_rotary_factor": scaling.pop("partial_rotary_factor", given["partial_rotary_factor"])}
        check_allowed(share, cls.allowed)
        rope = read_rope(given | {"rope_scaling": scaling, "rope_parameters": None}, model["max_position_embeddings"])
        return model | share | {"rope_parameters": rope}

    def write_settings(self) -> Settings:
        sizes = head_sizes(self.model)
        settings = super().write_settings() | write_rope(self.model.rope_parameters)
        if "partial_rotary_factor" not in self.allowed:
            settings["partial_rotary_factor"] = self.keys.partial_rotary_factor
        return settings | {"num_key_value_heads": sizes.keys, "head_dim": sizes.qk_dim}

    def empty_tensors(self) -> Iterator[PublishedTensor]:
        """Only a family that can have shared experts builds empty ones."""
        if "n_shared_experts" in self.defaults:
            yield from super().empty_tensors()

    def engine_limits(self) -> Iterator[str]:
        if self.model.num_nextn_predict_layers and not self.has_mtp_layers:
            yield (
                f"{self.architecture} has no MTP layers of its own: transformers passes over their tensors, and vLLM "
                "and SGLang may refuse them"
            )


def _without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


class Qwen3(Llama):
    """Llama, with a norm of each head's query and key."""

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    defaults = Llama.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 32768,
    }
    implied = Llama.implied | {"qk_norm": "per_head"}

    def resembles(self) -> bool:
        return self.keys.qk_norm == "per_head"


class Glm4Moe(Llama):
    """GLM-4.5: DeepSeek-V3's experts and MTP. It has the most options, so it also holds dense models that use them."""

    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    layer_kinds = (*Llama.layer_kinds, MoESpec)

    defaults = _COMMON_DEFAULTS | {
        "vocab_size": 151552,
        "num_hidden_layers": 46,
        "first_k_dense_replace": 1,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "attention_bias": False,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_nextn_predict_layers": 1,
    }
    allowed = _without(Llama.allowed, "attention_bias", "partial_rotary_factor")
    implied: ClassVar[Settings] = {"scoring_func": "sigmoid"}
    rope_defaults = Llama.rope_defaults | {"partial_rotary_factor": 0.5}
    has_mtp_layers = True

    def resembles(self) -> bool:
        has_options = self.keys.attention_bias or self.keys.partial_rotary_factor < 1
        return self.is_grouped and (has_options or bool(self.layers_of(MoESpec)))

    def unsupported_sizes(self) -> list[str]:
        """transformers' router ranks a group by its best two experts, so it needs two."""
        has_one_expert = self.model.n_routed_experts == 1 and self.layers_of(MoESpec)
        return super().unsupported_sizes() + (["n_routed_experts"] if has_one_expert else [])

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        return super().read_settings(given) | {"qk_norm": "per_head" if given.get("use_qk_norm") else None}

    def write_settings(self) -> Settings:
        settings = super().write_settings() | {"use_qk_norm": bool(self.keys.qk_norm)}
        if self.model.n_group == self.model.n_routed_experts:  # groups of one limit nothing, and cannot be ranked
            settings |= {"n_group": 1, "topk_group": 1}
        return settings


_PLAIN_EXPERTS: Settings = {"n_shared_experts": 0, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}


class Qwen3Moe(Llama):
    """Qwen3's attention, and experts under a softmax router that has no bias. None is shared."""

    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    layer_kinds = Glm4Moe.layer_kinds

    defaults = _COMMON_DEFAULTS | {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
    }
    allowed = Llama.allowed | {"decoder_sparse_step": (1,)}
    renamed_keys: ClassVar[dict[str, str]] = {"n_routed_experts": "num_experts"}
    implied = _PLAIN_EXPERTS | {"qk_norm": "per_head", "scoring_func": "softmax"}
    has_router_bias = False

    def resembles(self) -> bool:
        return self.is_grouped and self.model.scoring_func == "softmax" and bool(self.layers_of(MoESpec))

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        dense = sorted(given.get("mlp_only_layers") or [])
        if dense != list(range(len(dense))):
            raise UserError(f"mlp_only_layers={dense} is not supported; only the first blocks can be dense")
        return super().read_settings(given) | {"first_k_dense_replace": len(dense)}

    def write_settings(self) -> Settings:
        return super().write_settings() | {"mlp_only_layers": [layer.block for layer in self.layers_of(MLPSpec)]}


class MiniMaxM2(Llama):
    """A norm over all heads of queries and of keys, and experts in every block, with Mixtral's names for them."""

    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    layer_kinds = Glm4Moe.layer_kinds

    defaults = _COMMON_DEFAULTS | {
        "vocab_size": 200064,
        "hidden_size": 3072,
        "num_hidden_layers": 62,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
    }
    constant_settings = Llama.constant_settings | {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
    }
    allowed = {key: (value,) for key, value in constant_settings.items()} | _without(
        Llama.allowed, "partial_rotary_factor"
    )
    renamed_keys: ClassVar[dict[str, str]] = {
        "moe_intermediate_size": "intermediate_size",
        "n_routed_experts": "num_local_experts",
    }
    derived_keys = (*Llama.derived_keys, "intermediate_size")
    implied = _PLAIN_EXPERTS | {
        "qk_norm": "all_heads",
        "first_k_dense_replace": 0,
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
    }
    rope_defaults = Llama.rope_defaults | {"rope_theta": 5e6}

    def resembles(self) -> bool:
        return self.keys.qk_norm == "all_heads"

    def unsupported_sizes(self) -> list[str]:
        return super().unsupported_sizes() + (["first_k_dense_replace"] if self.layers_of(MLPSpec) else [])

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        if given.get("rotary_dim"):  # as the release states it
            given = {"partial_rotary_factor": given["rotary_dim"] / (cls.defaults | given)["head_dim"]} | given
        return super().read_settings(given)

    def write_settings(self) -> Settings:
        return super().write_settings() | {"rotary_dim": head_sizes(self.model).rotated}

    def published_name(self, name: str) -> str:
        """The router's bias belongs to the layer, and not to its gate."""
        name = super().published_name(name).replace(ROUTER_BIAS, ROUTER_BIAS.removeprefix("gate."))
        return self.with_mixtral_names(name)
