# GLM-4.7-Flash's shape and routing: 30B parameters, with latent attention and one MTP module.
# The training settings are a starting point, not Zhipu's.
model:
  vocab_size: 154880
  hidden_size: 2048
  num_hidden_layers: 47
  first_k_dense_replace: 1
  intermediate_size: 10240
  moe_intermediate_size: 1536
  n_routed_experts: 64
  n_shared_experts: 1
  num_experts_per_tok: 4
  routed_scaling_factor: 1.8
  num_attention_heads: 20
  q_lora_rank: 768
  kv_lora_rank: 512
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  v_head_dim: 256
  max_position_embeddings: 202752
  rope_parameters: {rope_theta: 1e6}
  rms_norm_eps: 1e-5
  num_nextn_predict_layers: 1
  export_as: glm4_moe_lite
data:
  seq_len: 4096
  vocab_size: 154880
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
