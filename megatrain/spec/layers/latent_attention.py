"""The spec of multi-head latent attention (MLA), from DeepSeek-V2.

Keys and values are expanded from one narrow latent for each token, and queries usually from a second. Under tensor
parallelism a rank computes the latents of its own tokens, gathers them, and runs its share of the heads on all tokens.
"""

from collections.abc import Mapping, Sequence

from megatrain.schema.model import FULL_ATTENTION
from megatrain.spec.layer import Collective, LayerSpec
from megatrain.spec.parameters import Cut, ParameterSpec, linear_weight, norm_weight

LATENT_NORM_EPS = 1e-6
"""As in transformers, the two latent norms ignore `rms_norm_eps`."""


class LatentAttentionSpec(LayerSpec):
    module = "megatrain.model.layers.latent_attention:LatentAttention"
    layer_type = FULL_ATTENTION

    def parameters(self) -> Sequence[ParameterSpec]:
        model, normal = self.model, self.normal
        width, heads = model.hidden_size, model.num_attention_heads
        q_rank, kv_rank = model.q_lora_rank or 0, model.kv_lora_rank
        latents = {"q_a_proj": q_rank, "kv_a_proj_with_mqa": kv_rank + model.qk_rope_head_dim}
        queries = {"q_b_proj" if q_rank else "q_proj": heads * model.qk_head_dim}
        keys_and_values, outputs = heads * (model.qk_nope_head_dim + model.v_head_dim), heads * model.v_head_dim
        q_side = "the queries (num_attention_heads × (qk_nope_head_dim + qk_rope_head_dim))"
        kv_side = "the keys and values (num_attention_heads × (qk_nope_head_dim + v_head_dim))"
        o_side = "the attention output (num_attention_heads × v_head_dim)"
        return [
            linear_weight("latent_proj", width, latents, normal),
            *([norm_weight("q_a_layernorm", q_rank)] if q_rank else []),
            linear_weight("q_proj", q_rank or width, queries, normal, Cut.COLUMN_PARALLEL, q_side),
            norm_weight("kv_a_layernorm", kv_rank),
            linear_weight("kv_b_proj", kv_rank, keys_and_values, normal, Cut.COLUMN_PARALLEL, kv_side),
            linear_weight("o_proj", outputs, width, normal, Cut.ROW_PARALLEL, o_side),
        ]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        without_query_latent = [] if self.model.q_lora_rank else [("q_proj", Collective.GATHER_INPUT)]
        return [("latent_proj", Collective.GATHER_OUTPUT), *without_query_latent, ("o_proj", Collective.SCATTER_OUTPUT)]

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        return {"model.num_attention_heads": self.model.num_attention_heads}

    def mixing_flops(self, seq_len: int) -> float:
        """A query sees (seq_len + 1) / 2 keys on average, and spends 2 FLOPs on each channel of each key and value."""
        return self.model.num_attention_heads * (self.model.qk_head_dim + self.model.v_head_dim) * (seq_len + 1)

    @property
    def cache_width(self) -> int:
        return self.model.kv_lora_rank + self.model.qk_rope_head_dim

    @property
    def score_heads(self) -> int:
        return self.model.num_attention_heads
