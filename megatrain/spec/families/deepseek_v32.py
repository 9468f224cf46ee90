"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention in every block."""

from collections.abc import Iterator

from megatrain.spec.families.deepseek_v3 import DeepseekV3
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
