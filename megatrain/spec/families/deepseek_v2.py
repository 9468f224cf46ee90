"""DeepSeek-V2: the layers of DeepSeek-V3, with a softmax router that has no bias and does not normalise its weights."""

from collections.abc import Iterator

from megatrain.spec.families.deepseek_v3 import DeepseekV3
from megatrain.spec.family import Settings


class DeepseekV2(DeepseekV3):
    model_type = "deepseek_v2"
    architecture = "DeepseekV2ForCausalLM"

    defaults = DeepseekV3.defaults | {
        "vocab_size": 102400,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "first_k_dense_replace": 0,
        "intermediate_size": 11008,
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "n_group": None,
        "topk_group": None,
        "scoring_func": "softmax",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "num_nextn_predict_layers": 0,
    }
    allowed = DeepseekV3.allowed | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
        "rope_interleave": (True,),
    }
    has_router_bias = False

    def resembles(self) -> bool:
        return self.model.scoring_func == "softmax"

    def unsupported_sizes(self) -> list[str]:
        """transformers wants heads that divide the width. Unlike V3's router, this one runs with a single expert."""
        return ["num_attention_heads"] if self.model.hidden_size % self.model.num_attention_heads else []

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        model = super().read_settings(given)
        if given.get("topk_method", "greedy") == "greedy":  # it ignores the groups
            model |= {"n_group": 1, "topk_group": 1}
        return model

    def write_settings(self) -> Settings:
        settings = super().write_settings()
        return settings | {"topk_method": "group_limited_greedy" if settings["n_group"] > 1 else "greedy"}

    def drafting_limits(self) -> Iterator[str]:
        if self.model.num_nextn_predict_layers:
            yield "vLLM and SGLang do not draft with the MTP layers of a DeepSeek-V2 model"
