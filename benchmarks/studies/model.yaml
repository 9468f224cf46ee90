# The model of every study: `tiny` with narrower attention heads and no MTP, on 1.5 million tokens.
base: tiny
model:
  q_lora_rank: null
  qk_nope_head_dim: 32
  qk_rope_head_dim: 32
  v_head_dim: 32
  num_nextn_predict_layers: 0
data:
  validation_tokens: 150000
train:
  steps: 750
  global_batch_size: 16
  validate_every: 50
precision:
  recipe: fp32
checkpoint:
  every: 150
  keep: 1
  milestone_every: 150
recovery:
  hang_minutes: 0
