"""Kimi-Linear: delta attention in most blocks, and latent attention that is never rotated in the others. It has no MTP.

Its MLPs and experts compute what DeepSeek-V3's do, under other names for keys and tensors.
"""

from collections.abc import Collection, Iterator
from typing import ClassVar

from megatrain.schema.model import FULL_ATTENTION
from megatrain.spec.families.deepseek_v3 import DeepseekV3
from megatrain.spec.family import Settings
from megatrain.spec.layers.delta_attention import DeltaAttentionSpec
from megatrain.spec.layers.latent_attention import LatentAttentionSpec

OUTPUT_NORM_EPS_IN_ENGINES = 1e-5
MOST_BLOCKS = 4096
"""A config that states more is refused afterwards, so no longer list of blocks is built for it."""


class KimiLinear(DeepseekV3):
    model_type = "kimi_linear"
    architecture = "KimiLinearForCausalLM"
    layer_kinds = (*DeepseekV3.layer_kinds, DeltaAttentionSpec)

    defaults = DeepseekV3.defaults | {
        "vocab_size": 163840,
        "hidden_size": 2304,
        "num_hidden_layers": 27,
        "first_k_dense_replace": 1,
        "intermediate_size": 9216,
        "moe_intermediate_size": 1024,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.446,
        "num_attention_heads": 32,
        "q_lora_rank": None,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "num_nextn_predict_layers": 0,
        "mla_use_nope": True,
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    allowed = DeepseekV3.allowed | {"mla_use_nope": (True,), "num_nextn_predict_layers": (0,)}
    renamed_keys: ClassVar[dict[str, str]] = {
        "max_position_embeddings": "model_max_length",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "n_routed_experts": "num_experts",
        "n_shared_experts": "num_shared_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "scoring_func": "moe_router_activation_func",
    }
    nested_keys: ClassVar[dict[str, str]] = {
        "linear_num_heads": "num_heads",
        "linear_head_dim": "head_dim",
        "linear_conv_kernel_dim": "short_conv_kernel_size",
    }
    """From our names to Kimi's, of the keys inside `linear_attn_config`."""
    constant_settings: ClassVar[Settings] = {"hidden_act": "silu", "moe_layer_freq": 1, "pad_token_id": None}
    has_rope = False
    has_mlp_layer_types = True
    stacked_modules = DeepseekV3.stacked_modules | {"k_proj": ("in_proj_qkvgfab", "qkv_proj")}

    def resembles(self) -> bool:
        return self.model.mla_use_nope or bool(self.layers_of(DeltaAttentionSpec))

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        delta = given.get("linear_attn_config") or {}
        delta_keys = {ours: delta[theirs] for ours, theirs in cls.nested_keys.items() if theirs in delta}
        model = super().read_settings(given | delta_keys)
        numbers = range(1, min(model["num_hidden_layers"], MOST_BLOCKS) + 1)  # Kimi counts its blocks from 1
        latent = delta.get("full_attn_layers", numbers[4::4])
        listed = [FULL_ATTENTION if number in latent else DeltaAttentionSpec.layer_type for number in numbers]
        return model | {"layer_types": given.get("layer_types") or listed}

    def write_settings(self) -> Settings:
        settings = super().write_settings()
        delta = {theirs: settings.pop(ours) for ours, theirs in self.nested_keys.items()}
        delta["kda_layers"] = [layer.block + 1 for layer in self.layers_of(DeltaAttentionSpec)]
        delta["full_attn_layers"] = [layer.block + 1 for layer in self.layers_of(LatentAttentionSpec)]
        return settings | {"linear_attn_config": delta}

    def published_name(self, name: str) -> str:
        return self.with_mixtral_names(super().published_name(name))

    def usual_name(self, name: str) -> str:
        """transformers saves the dense MLPs as `block_sparse_moe` too."""
        words = name.split(".")
        if words[3:4] == ["block_sparse_moe"] and words[2].isdecimal() and not self.model.is_moe(int(words[2])):
            words[3] = "mlp"
        return ".".join(words)

    def engine_names(self, modules: Collection[str]) -> set[str]:
        """SGLang calls the MoE layers `mlp`."""
        names = super().engine_names(modules)
        return names | {name.replace(".block_sparse_moe.", ".mlp.") for name in names}

    def misread_in_fp8(self) -> Collection[str]:
        """vLLM stacks q, k, v, b and f_a, where b's few rows put f_a's scales in the wrong block.

        SGLang takes kv_b_proj's codes without their scales.
        """
        return {
            *self.names_in(DeltaAttentionSpec, "qkv_proj.weight", "latent_proj.weight"),
            *self.names_in(LatentAttentionSpec, "kv_b_proj.weight"),
        }

    def attention_limits(self) -> Iterator[str]:
        yield from super().attention_limits()
        if self.model.rms_norm_eps != OUTPUT_NORM_EPS_IN_ENGINES:
            yield (
                f"vLLM and SGLang use {OUTPUT_NORM_EPS_IN_ENGINES:g} in delta attention's output norm, where this "
                f"model has rms_norm_eps={self.model.rms_norm_eps:g}, so their logits differ slightly"
            )
        if self.model.q_lora_rank:
            yield "SGLang cannot load a Kimi-Linear model that has a q_lora_rank"

    def fp8_limits(self, kept_in_bf16: Collection[str]) -> Iterator[str]:
        if any(".shared_experts." in name for name in kept_in_bf16):
            yield "SGLang takes Kimi-Linear's shared experts for FP8, and these are not; for it, export in bf16"
