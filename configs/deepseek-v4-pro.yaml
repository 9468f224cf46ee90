# DeepSeek-V4-Pro: 1.6T parameters, at the settings of its sparse stage, which was most of its 33T tokens.
base: deepseek-v4-flash
model:
  hidden_size: 7168
  num_hidden_layers: 61
  layer_types: [
    heavily_compressed_attention, heavily_compressed_attention,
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
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention, heavily_compressed_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention
  ]
  moe_intermediate_size: 3072
  n_routed_experts: 384
  routed_scaling_factor: 2.5
  num_attention_heads: 128
  q_lora_rank: 1536
  o_groups: 16
  index_topk: 1024
train:
  steps: 350000  # 33T tokens
  global_batch_size: 1440  # 94.4M tokens
  mtp_weight: {1: 0.3, 315001: 0.1}
  validation_sequences: 1440
optimizer:
  lr: 2e-4
  decay_steps: 35000
