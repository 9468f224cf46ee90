import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.model.reference import random_model, reference_logits, reference_model, their_names
from tests.small import as_batch, new_trainer, relative_error, samples_of, small_config, worst_error

YARN = "model.rope_parameters={rope_type: yarn, factor: 40, original_max_position_embeddings: 64, rope_theta: 100"
VARIANTS = {
    "grouped routing, query rank, depth 2": [],
    "no query rank, tied, depth 3": [
        "model.q_lora_rank=null",
        "model.tie_word_embeddings=true",
        "model.num_nextn_predict_layers=3",
    ],
    "yarn as in V3": [YARN + ", mscale: 1, mscale_all_dim: 1}", "model.qk_rope_head_dim=16"],
    "yarn with two temperatures": [
        YARN + ", mscale: 0.7, mscale_all_dim: 1.3, beta_fast: 4}",
        "model.qk_rope_head_dim=16",
    ],
    "plain yarn, rotated halves": [YARN + "}", "model.rope_interleave=false", "model.rms_norm_eps=1e-2"],
    "unnormalised, two shared, no dense": [
        "model.norm_topk_prob=false",
        "model.n_shared_experts=2",
        "model.first_k_dense_replace=0",
        "model.v_head_dim=16",
    ],
    "parallel heads": ["model.mtp_style=parallel", "model.num_nextn_predict_layers=3"],
    "dense MTP": ["model.first_k_dense_replace=4", "model.n_group=1", "model.topk_group=1"],
    "softmax as in V2": [
        "model.scoring_func=softmax",
        "model.norm_topk_prob=false",
        "model.num_nextn_predict_layers=0",
    ],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_every_gradient_match(variant):
    config = small_config(
        *VARIANTS[variant], "data.mask_documents=false", "train.balance_weight=0", "train.micro_batch_size=2"
    )
    trainer, samples = new_trainer(config), samples_of(config)
    model = trainer.model
    model.load_state_dict(random_model(config).state_dict())
    if config.model.scoring_func == "softmax":  # V2 has no bias
        for _, router in model.routers():
            router.e_score_correction_bias.zero_()
    reference = reference_model(model)

    wanted = reference_logits(reference, samples[:, :-1])
    with torch.no_grad():
        out = model(samples[:, :-1])
    for got, want in zip([out.logits, *out.mtp_logits], wanted, strict=True):
        assert got.shape == want.shape
        assert relative_error(got, want) < 1e-5

    losses = torch.stack([cross_entropy(x.transpose(1, 2), samples[:, k + 1 :]) for k, x in enumerate(wanted)])
    (losses[0] + 0.3 * losses[1:].sum() / max(len(losses) - 1, 1)).backward()
    outcome = trainer.forward_backward(as_batch(config, samples))
    assert relative_error(outcome.losses, losses) < 1e-5
    grads = their_names(config.model, {name: p.grad for name, p in model.named_parameters()})
    theirs = {name: p.grad for name, p in reference.named_parameters()}
    assert grads.keys() == theirs.keys()
    for name, grad in theirs.items():
        assert relative_error(grads[name], grad) < 1e-5, name
    assert relative_error(outcome.grad_norm, torch.cat([g.flatten() for g in theirs.values()]).norm()) < 1e-5


def test_a_users_own_loss_on_the_logits_gets_the_same_gradients():
    config = small_config()
    model, ids = random_model(config), samples_of(config)
    reference, out = reference_model(model), model(ids)
    sum(x.square().mean() for x in [out.logits, *out.mtp_logits]).backward()
    sum(x.square().mean() for x in reference_logits(reference, ids)).backward()
    grads = their_names(config.model, {name: p.grad for name, p in model.named_parameters()})
    error, name = worst_error(grads, {name: p.grad for name, p in reference.named_parameters()})
    assert error < 1e-5, name
