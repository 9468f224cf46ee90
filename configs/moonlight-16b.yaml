# Moonlight's shape, routing and optimizer: 16B parameters, trained with Muon.
base: deepseek-v2-lite
model:
  vocab_size: 163840
  intermediate_size: 11264
  scoring_func: sigmoid
  norm_topk_prob: true
  routed_scaling_factor: 2.446
  max_position_embeddings: 8192
  rope_parameters: {rope_theta: 50000}
  rms_norm_eps: 1e-5
data:
  seq_len: 8192
  vocab_size: 163840
train:
  global_batch_size: 2048
  balance_weight: 1e-4
  bias_update_speed: 1e-3
optimizer:
  name: muon
