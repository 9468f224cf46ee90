"""Keys that give the model of `tests/small.py` DeepSeek-V4's or Kimi K3's MLPs, with bounds that its values reach."""

V4_EXPERTS = "model.topk_group=4 model.scoring_func=sqrtsoftplus model.swiglu_limit=1 model.num_hash_layers=1"
SITU = "model.hidden_act=situ model.activation_situ_beta=1.5 model.activation_situ_linear_beta=2"
K3_EXPERTS = f"model.topk_group=4 model.routed_expert_hidden_size=10 {SITU}"
QUANTILES = "model.topk_group=4 train.bias_update_rule=quantile train.bias_update_speed=0.001"
EVERY_OPTION = f"{K3_EXPERTS} {QUANTILES} model.scoring_func=sqrtsoftplus model.num_hash_layers=1"
