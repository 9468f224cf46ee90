"""The kinds of layer that megatrain ships. Their torch modules are in `megatrain.model.layers`."""

from megatrain.spec.layer import register_layer
from megatrain.spec.layers.compressed_attention import COMPRESSED_ATTENTION_KINDS
from megatrain.spec.layers.delta_attention import DeltaAttentionSpec
from megatrain.spec.layers.engram import EngramSpec
from megatrain.spec.layers.grouped_query_attention import GroupedQueryAttentionSpec
from megatrain.spec.layers.latent_attention import LatentAttentionSpec
from megatrain.spec.layers.mlp import MLPSpec
from megatrain.spec.layers.moe import MoESpec
from megatrain.spec.layers.sparse_attention import SparseAttentionSpec

register_layer(LatentAttentionSpec)
register_layer(SparseAttentionSpec)
register_layer(GroupedQueryAttentionSpec)
register_layer(DeltaAttentionSpec)
register_layer(EngramSpec)
register_layer(MLPSpec)
register_layer(MoESpec)
for kind in COMPRESSED_ATTENTION_KINDS:
    register_layer(kind)
