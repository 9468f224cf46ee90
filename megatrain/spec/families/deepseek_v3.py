"""DeepSeek-V3: latent attention, DeepSeekMoE with a sigmoid router, and a chain of MTP modules.

Our model keys have the names of this family's config. The other families with latent attention extend it.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

from megatrain.spec.families.rope_scaling import read_rope, write_rope
from megatrain.spec.family import Family, Settings
from megatrain.spec.layer import LayerSpec
from megatrain.spec.layers.latent_attention import LATENT_NORM_EPS, LatentAttentionSpec
from megatrain.spec.layers.mlp import MLPSpec
from megatrain.spec.layers.moe import MoESpec

VLLM_CACHE_WIDTHS = (320, 512, 576)


class DeepseekV3(Family):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    layer_kinds: ClassVar[tuple[type[LayerSpec], ...]] = (LatentAttentionSpec, MLPSpec, MoESpec)

    defaults: ClassVar[Settings] = {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 4096,
        "rope_interleave": True,
        "rms_norm_eps": 1e-6,
        "num_nextn_predict_layers": 1,
        "tie_word_embeddings": False,
        "initializer_range": 0.02,
    }
    allowed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "moe_layer_freq": (1,),
        "partial_rotary_factor": (1,),
        "mtp_hidden_states_first": (False,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }
    derived_keys = ("rope_parameters",)
    constant_settings: ClassVar[Settings] = {
        "hidden_act": "silu",
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "attention_bias": False,
    }
    has_rope: ClassVar[bool] = True
    """Whether its config describes a rotary embedding. If not, `rope_parameters` has no effect on its models."""
    has_mlp_layer_types: ClassVar[bool] = False
    """Whether its config may list each block's kind of MLP, in place of `first_k_dense_replace`."""

    always_interleaves = True  # vLLM does
    stacked_modules: ClassVar[dict[str, tuple[str, ...]]] = {
        "gate_proj": ("gate_up_proj",),
        "q_a_proj": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    }

    def resembles(self) -> bool:
        """Any model does, until a more particular family claims it."""
        return True

    def unsupported_sizes(self) -> list[str]:
        """transformers' router ranks a group by its best two experts, so it needs two."""
        return ["n_routed_experts"] if self.model.n_routed_experts == 1 and self.layers_of(MoESpec) else []

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        model = super().read_settings(given)
        model["n_shared_experts"] = model["n_shared_experts"] or 0
        if cls.has_mlp_layer_types and given.get("mlp_layer_types"):
            # If the dense blocks are not the first ones, the folder's tensors will not fit, and it is refused.
            model["first_k_dense_replace"] = given["mlp_layer_types"].count("dense")
        if cls.has_rope:
            model["rope_parameters"] = read_rope(given, model["max_position_embeddings"])
        return model

    def write_settings(self) -> Settings:
        model = self.model
        settings = super().write_settings() | {"num_key_value_heads": model.num_attention_heads}
        if model.n_group == model.n_routed_experts:  # groups of one limit nothing, and transformers cannot rank them
            settings |= {"n_group": 1, "topk_group": 1}
        if self.has_rope:
            settings |= write_rope(model.rope_parameters)
        return settings

    def engine_limits(self) -> Iterator[str]:
        yield from self.attention_limits()
        yield from self.drafting_limits()
        yield from self.expert_limits()
        yield from self.long_context_limits()

    def attention_limits(self) -> Iterator[str]:
        """The `engine_limits` of the attention kernels and their norms."""
        width, eps = self.model.kv_lora_rank + self.model.qk_rope_head_dim, self.model.rms_norm_eps
        if width not in VLLM_CACHE_WIDTHS:
            yield (
                f"vLLM's MLA kernels, other than TRITON_MLA, take a cached width (kv_lora_rank + qk_rope_head_dim) of "
                f"320, 512 or 576, and this model's is {width}"
            )
        if eps != LATENT_NORM_EPS:
            yield (
                f"vLLM and SGLang use rms_norm_eps={eps:g} in the latent norms too, where megatrain and transformers "
                f"use {LATENT_NORM_EPS:g}, so their logits differ slightly"
            )

    def drafting_limits(self) -> Iterator[str]:
        """The `engine_limits` of speculative decoding with the MTP layers."""
        depth = self.model.num_nextn_predict_layers
        if depth > 1:
            yield (
                f"SGLang drafts at depth 1 only, and refuses num_nextn_predict_layers={depth} for speculative decoding"
            )

    def expert_limits(self) -> Iterator[str]:
        """The `engine_limits` that come from experts which the engines expect and the model lacks."""
        has_experts = bool(self.layers_of(MoESpec))
        if self.model.num_nextn_predict_layers and not has_experts:
            yield "SGLang cannot draft with an MTP layer that has no experts"
        if has_experts and not self.model.n_shared_experts:
            yield "vLLM builds a shared expert of width 0 for this model, which its kernels may refuse"

    def long_context_limits(self) -> Iterator[str]:
        """The `engine_limits` of whatever extends the context."""
        rope = self.model.rope_parameters
        reach = rope.original_max_position_embeddings * rope.factor
        if rope.rope_type == "yarn" and self.model.max_position_embeddings > reach:
            yield (
                f"vLLM's rotary table ends at YaRN's factor times the original context; use --max-model-len {reach:.0f}"
            )

    def sglang_fp4_limits(self) -> Iterator[str]:
        """SGLang fuses the shared expert for this very architecture, and not for the families that extend it."""
        experts = self.model.n_routed_experts, self.model.n_shared_experts
        if self.architecture == DeepseekV3.architecture and experts == (256, 1):
            yield "give SGLang --disable-shared-experts-fusion, or it stacks the FP8 shared expert onto them"
