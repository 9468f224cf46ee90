# Kimi K2's shape, routing and optimizer: 1T parameters, trained with Muon and QK-clip at a context of 4096.
# The other training settings are a starting point, not Moonshot's.
base: moonlight-16b
model:
  hidden_size: 7168
  num_hidden_layers: 61
  intermediate_size: 18432
  moe_intermediate_size: 2048
  n_routed_experts: 384
  n_shared_experts: 1
  num_experts_per_tok: 8
  routed_scaling_factor: 2.827
  num_attention_heads: 64
  q_lora_rank: 1536
  max_position_embeddings: 4096
  rms_norm_eps: 1e-6
data:
  seq_len: 4096
train:
  global_batch_size: 16384
  recompute: projections
optimizer:
  lr: 2e-4
  qk_clip: 100
checkpoint:
  every: 100
