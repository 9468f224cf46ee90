# DeepSeek-V3.2: DeepSeek-V3 with sparse attention, at the settings of its sparse stage.
# DeepSeek started from a dense model (train.init_from), and first ran 1000 steps of batch 16 with
# train.indexer_stage=warmup and optimizer.lr=1e-3.
base: deepseek-v3
model:
  index_topk: 2048
  index_n_heads: 64
  index_head_dim: 128
  max_position_embeddings: 163840
  rope_parameters: {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1, mscale_all_dim: 1}
precision:
  fp8_indexer: true
data:
  seq_len: 131072
train:
  steps: 15000  # 943.7B tokens
  global_batch_size: 480
  batch_ramp: null
  mtp_weight: 0.1
  bias_update_speed: 0
  recompute: blocks
  validation_sequences: 480
optimizer:
  lr: 7.3e-6
  warmup_steps: 0
  schedule: cosine
  min_lr_ratio: 1
  decay_steps: null
  decay_end: null
  lr_from_step: {}
