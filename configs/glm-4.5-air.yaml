# GLM-4.5-Air's shape and routing: 107B parameters, with grouped-query attention and one MTP module.
# The training settings are a starting point, not Zhipu's.
model:
  vocab_size: 151552
  hidden_size: 4096
  num_hidden_layers: 46
  first_k_dense_replace: 1
  intermediate_size: 10944
  moe_intermediate_size: 1408
  n_routed_experts: 128
  n_shared_experts: 1
  num_experts_per_tok: 8
  attention_type: grouped_query
  num_attention_heads: 96
  num_key_value_heads: 8
  head_dim: 128
  partial_rotary_factor: 0.5
  attention_bias: true
  max_position_embeddings: 131072
  rope_parameters: {rope_theta: 1e6}
  rms_norm_eps: 1e-5
  num_nextn_predict_layers: 1
data:
  seq_len: 4096
  vocab_size: 151552
train:
  steps: 300000
  global_batch_size: 4096
  balance_weight: 1e-4
  validate_every: 1000
  validation_sequences: 1024
optimizer:
  lr: 2.5e-4
  warmup_steps: 2000
  schedule: wsd
checkpoint:
  every: 500
