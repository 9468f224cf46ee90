"""GLM-4.7-Flash, which computes just what DeepSeek-V3 does. So `model.export_as` remembers the name of an import."""

from megatrain.spec.families.deepseek_v3 import DeepseekV3
from megatrain.spec.family import Settings


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"

    defaults = DeepseekV3.defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "num_hidden_layers": 47,
        "first_k_dense_replace": 1,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "num_attention_heads": 20,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "num_nextn_predict_layers": 0,
    }
    has_mlp_layer_types = True

    def resembles(self) -> bool:
        return self.model.export_as == self.model_type

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        model = super().read_settings(given) | {"export_as": cls.model_type}
        if model["first_k_dense_replace"] == model["num_hidden_layers"]:  # the list of MLPs leaves the MTP blocks out
            model["first_k_dense_replace"] = max(model["num_hidden_layers"], given.get("first_k_dense_replace", 0))
        return model

    def write_settings(self) -> Settings:
        """Its class in transformers reads the list of MLPs, and not `first_k_dense_replace`."""
        kinds = ["sparse" if self.model.is_moe(block) else "dense" for block in range(self.model.num_hidden_layers)]
        return super().write_settings() | {"mlp_layer_types": kinds}
