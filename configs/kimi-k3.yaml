# Kimi K3's language model: 2.78T parameters. Like the release it has no MTP layer, though K3 trained with one.
# Muon by heads and quantile balancing are K3's. The other training settings are a starting point, not Moonshot's.
base: kimi-linear-48b
model:
  hidden_size: 7168
  num_hidden_layers: 93
  attn_res_block_size: 12
  intermediate_size: 33792
  hidden_act: situ
  moe_intermediate_size: 3072
  routed_expert_hidden_size: 3584
  n_routed_experts: 896
  n_shared_experts: 2
  num_experts_per_tok: 16
  routed_scaling_factor: 1
  num_attention_heads: 96
  q_lora_rank: 1536
  mla_use_output_gate: true
  max_position_embeddings: 1048576
  linear_num_heads: 96
  linear_lower_bound: -5
  linear_full_rank_gate: true
  layer_types: [
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    full_attention,
  ]
train:
  bias_update_rule: quantile
optimizer:
  name: muon
  muon_split_heads: true
