# `tiny` with Kimi K3's parts: attention residuals, gated delta and latent attention, SiTU and experts in a latent.
base: tiny
model:
  attn_res_block_size: 2
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention]
  linear_lower_bound: -5
  linear_full_rank_gate: true
  mla_use_nope: true
  mla_use_output_gate: true
  hidden_act: situ
  routed_expert_hidden_size: 64
  num_nextn_predict_layers: 0  # as in the release, so that it exports in K3's form
train:
  bias_update_rule: quantile
  bias_update_speed: 1e-3  # the default again, since quantiles have no speed
