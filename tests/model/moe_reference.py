"""MLPs, expert layers and quantile balancing, written from the papers' formulas, expert by expert, for FP64.

It imports nothing of megatrain. `weights` is a state dict under our names, and `config` has the model's keys.
"""

import torch


def activation(gate, up, config):
    if config.hidden_act == "situ":
        beta, linear_beta = config.activation_situ_beta, config.activation_situ_linear_beta
        bounded_up = up if linear_beta is None else linear_beta * torch.tanh(up / linear_beta)
        return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * bounded_up
    if (limit := config.swiglu_limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(gate) * up


def _feed_forward(x, gate_up, down, config):
    return activation(*(x @ gate_up.T).chunk(2, -1), config) @ down.T


def mlp(x, weights, prefix, config):
    """A dense MLP or the shared experts, on x [..., d], which is already normalised."""
    return _feed_forward(x, weights[prefix + "gate_up_proj.weight"], weights[prefix + "down_proj.weight"], config)


def scores(x, weights, prefix, config):
    logits = x @ weights[prefix + "gate.weight"].T
    if config.scoring_func == "sqrtsoftplus":
        return torch.log1p(torch.exp(logits)).sqrt()
    return logits.sigmoid() if config.scoring_func == "sigmoid" else logits.softmax(-1)


def moe(x, weights, prefix, config, ids=None):
    """A whole expert layer without groups. A hash layer needs the tokens' `ids` [...]."""
    assert config.topk_group == config.n_group
    own = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
    affinity = scores(x, weights, prefix, config)
    if "gate.tid2eid" in own:
        chosen = own["gate.tid2eid"][ids].long()
    else:
        chosen = (affinity + own["gate.e_score_correction_bias"]).topk(config.num_experts_per_tok).indices
    shares = affinity.gather(-1, chosen)
    if config.norm_topk_prob:
        shares = shares / shares.sum(-1, keepdim=True)

    latent = x @ own["routed_expert_down_proj.weight"].T if "routed_expert_down_proj.weight" in own else x
    matrices = (own[f"experts.{name}_proj.weight"].chunk(config.n_routed_experts) for name in ("gate_up", "down"))
    total = 0
    for expert, (gate_up, down) in enumerate(zip(*matrices, strict=True)):
        share = config.routed_scaling_factor * (shares * (chosen == expert)).sum(-1, keepdim=True)
        total = total + share * _feed_forward(latent, gate_up, down, config)
    if "routed_expert_norm.weight" in own:
        rms = (total.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()
        total = total / rms * own["routed_expert_norm.weight"]
    if "routed_expert_up_proj.weight" in own:
        total = total @ own["routed_expert_up_proj.weight"].T
    return total + mlp(x, own, "shared_experts.", config) if config.n_shared_experts else total


def quantile_bias(scores, bias, top_k):
    """The next bias, for the scores [T, E] of a whole batch: minus the first margin that a fair load leaves out."""
    tokens, experts = scores.shape
    threshold = (scores + bias).sort(1, descending=True).values[:, top_k, None]
    new = -(scores - threshold).sort(0, descending=True).values[tokens * top_k // experts]
    return new - new.mean()
