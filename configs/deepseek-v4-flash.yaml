# DeepSeek-V4-Flash: 284B parameters, at the settings of its sparse stage, which was most of its 32T tokens.
# DeepSeek began with 4K tokens a sequence, a smaller batch and model.index_topk=null, and after 1T tokens briefly
# ran train.indexer_stage=warmup.
model:
  vocab_size: 129280
  hidden_size: 4096
  num_hidden_layers: 43
  layer_types: [
    sliding_attention, sliding_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention
  ]
  hc_mult: 4
  first_k_dense_replace: 0
  num_hash_layers: 3
  moe_intermediate_size: 2048
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 6
  scoring_func: sqrtsoftplus
  routed_scaling_factor: 1.5
  swiglu_limit: 10
  num_attention_heads: 64
  head_dim: 512
  qk_rope_head_dim: 64
  q_lora_rank: 1024
  o_groups: 8
  o_lora_rank: 1024
  index_topk: 512
  index_n_heads: 64
  index_head_dim: 128
  max_position_embeddings: 1048576
  rope_parameters: {rope_type: yarn, factor: 16, original_max_position_embeddings: 65536}
  num_nextn_predict_layers: 1
  initializer_range: 0.02
data:
  seq_len: 65536
  vocab_size: 128000
  mask_documents: true
train:
  steps: 424000  # 32T tokens
  global_batch_size: 1152  # 75.5M tokens
  mtp_weight: {1: 0.3, 381601: 0.1}  # from the start of the decay
  bias_update_speed: 1e-3
  balance_weight: 1e-4
  recompute: blocks
  validate_every: 1000
  validation_sequences: 1152
optimizer:
  name: muon
  muon_iteration: deepseek_v4
  muon_update_rms: 0.18
  eps: 1e-20
  lr: 2.7e-4
  warmup_steps: 2000
  schedule: wsd
  decay_steps: 42400  # the length is our choice
  min_lr_ratio: 0.1
checkpoint:
  every: 100
