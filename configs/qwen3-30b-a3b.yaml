# Qwen3-30B-A3B's shape and routing: grouped-query attention, and a softmax router without a bias or a shared expert.
# The training settings are a starting point, not Qwen's.
model:
  vocab_size: 151936
  hidden_size: 2048
  num_hidden_layers: 48
  first_k_dense_replace: 0
  intermediate_size: 6144
  moe_intermediate_size: 768
  n_routed_experts: 128
  n_shared_experts: 0
  num_experts_per_tok: 8
  scoring_func: softmax
  attention_type: grouped_query
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  qk_norm: per_head
  max_position_embeddings: 32768
  rope_parameters: {rope_theta: 1e6}
  num_nextn_predict_layers: 0
data:
  seq_len: 4096
  vocab_size: 151936
train:
  steps: 300000
  global_batch_size: 4096
  balance_weight: 1e-3
  bias_update_speed: 0
  validate_every: 1000
  validation_sequences: 1024
optimizer:
  lr: 2.5e-4
  warmup_steps: 2000
  schedule: wsd
checkpoint:
  every: 500
