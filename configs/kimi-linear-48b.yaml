# Kimi-Linear's shape: three blocks of delta attention to one of latent attention, which the last block also has.
# The training settings are a starting point, not Moonshot's.
base: moonlight-16b
model:
  hidden_size: 2304
  intermediate_size: 9216
  moe_intermediate_size: 1024
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  num_attention_heads: 32
  mla_use_nope: true
  rope_parameters: {rope_theta: 10000}  # as in its config.json; nothing is rotated
  linear_num_heads: 32
  linear_head_dim: 128
  layer_types: [
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, full_attention,
  ]
data:
  seq_len: 4096
optimizer:
  name: adamw
