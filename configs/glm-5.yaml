# GLM-5's shape and routing: 744B parameters, with sparse attention and one MTP module.
# The training settings are a starting point, not Zhipu's. docs/layers.md shows how indexers are warmed up first.
base: glm-4.7-flash
model:
  hidden_size: 6144
  num_hidden_layers: 78
  first_k_dense_replace: 3
  intermediate_size: 12288
  moe_intermediate_size: 2048
  n_routed_experts: 256
  num_experts_per_tok: 8
  routed_scaling_factor: 2.5
  num_attention_heads: 64
  q_lora_rank: 2048
  index_topk: 2048
  index_n_heads: 32
  index_head_dim: 128
  indexer_rope_interleave: true
  export_as: null
train:
  global_batch_size: 16384
  recompute: blocks
checkpoint:
  every: 100
