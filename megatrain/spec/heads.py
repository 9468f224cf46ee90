"""The heads of a model's full attention, for the rotary embedding, the self-check and the choice of a kernel."""

from functools import lru_cache

from megatrain.schema.model import ModelConfig
from megatrain.spec.layer import HeadSizes
from megatrain.spec.model import model_spec


@lru_cache(32)
def head_sizes(model: ModelConfig) -> HeadSizes:
    """Those of latent attention, unless a layer that takes its place states others."""
    heads = model.num_attention_heads
    latent = HeadSizes(heads, heads, model.qk_head_dim, model.v_head_dim, model.qk_rope_head_dim)
    return next((layer.head_sizes for layer in model_spec(model).layers if layer.head_sizes), latent)
