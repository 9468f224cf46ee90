"""DeepSeek-V3.2, which is DeepSeek-V3 with sparse attention in every block, and GLM-5, which rotates otherwise."""

from collections.abc import Iterator

from megatrain.spec.families.deepseek_v3 import DeepseekV3
from megatrain.spec.family import Settings, check_allowed
from megatrain.spec.layers.mlp import MLPSpec
from megatrain.spec.layers.moe import MoESpec
from megatrain.spec.layers.sparse_attention import IndexerKeys, SparseAttentionSpec
from megatrain.spec.sizes import TILE


class DeepseekV32(DeepseekV3):
    model_type = "deepseek_v32"
    architecture = "DeepseekV32ForCausalLM"
    layer_kinds = (SparseAttentionSpec, MLPSpec, MoESpec)

    defaults = DeepseekV3.defaults | {
        "max_position_embeddings": 163840,
        "num_nextn_predict_layers": 0,
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
    }
    allowed = DeepseekV3.allowed | {"rope_interleave": (True,)}
    has_mlp_layer_types = True

    def resembles(self) -> bool:
        return bool(self.layers_of(SparseAttentionSpec))

    def long_context_limits(self) -> Iterator[str]:
        head_dim = IndexerKeys.of(self.model).index_head_dim
        if head_dim != TILE:
            yield (
                f"vLLM and SGLang cache the indexer's keys in FP8 blocks of {TILE}, and this model has "
                f"index_head_dim={head_dim}"
            )
        yield from super().long_context_limits()


class GlmMoeDsa(DeepseekV32):
    """GLM-5, whose indexer rotates adjacent pairs of channels. Later versions share selections between blocks."""

    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"

    defaults = DeepseekV32.defaults | {
        "vocab_size": 154880,
        "hidden_size": 6144,
        "num_hidden_layers": 78,
        "intermediate_size": 12288,
        "n_group": 1,
        "topk_group": 1,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    }
    allowed = DeepseekV32.allowed | {
        "indexer_rope_interleave": (True,),
        "index_topk_freq": (1,),
        "index_topk_pattern": (None,),
    }

    def resembles(self) -> bool:
        return super().resembles() and IndexerKeys.of(self.model).indexer_rope_interleave

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        for indexer_type in given.get("indexer_types") or ():
            check_allowed({"indexer_types": indexer_type}, {"indexer_types": ("full",)})
        return super().read_settings(given)
