# `tiny` in the form of DeepSeek-V4: compressed attention, four residual streams, hash routing and Muon.
base: tiny
model:
  layer_types: [sliding_attention, compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention]
  head_dim: 128
  sliding_window: 16
  compress_rate_hca: 16
  index_topk: 8
  hc_mult: 4
  first_k_dense_replace: 0
  num_hash_layers: 1
  scoring_func: sqrtsoftplus
  swiglu_limit: 10
data:
  mask_documents: true
optimizer:
  name: muon
  muon_iteration: deepseek_v4
  muon_update_rms: 0.18
