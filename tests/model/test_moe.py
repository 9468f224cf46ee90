"""The whole expert layer: sharing its norm and its quantised operands changes no bit, and NaN scores do no harm."""

import pytest
import torch

from megatrain.model.block import BlockState
from megatrain.model.model import Model
from megatrain.precision import Precision
from tests.small import batch, new_trainer, small_config

ONE_BLOCK = "model.num_hidden_layers=1 model.num_nextn_predict_layers=0 model.first_k_dense_replace=0"


@pytest.mark.parametrize(
    ("recipe", "backend", "shared"),
    [("fp8", "torch", 1), ("mxfp8", "torch", 1), ("bf16", "torch", 0), ("fp8", "triton", 1)],
)
def test_the_layer_equals_its_parts_run_one_by_one(recipe, backend, shared, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    keys = f"precision.recipe={recipe} precision.backend={backend} model.n_shared_experts={shared}"
    config = small_config(*f"{ONE_BLOCK} {keys} model.n_routed_experts=4 model.n_group=1 model.topk_group=1".split())
    model = Model(config.model, Precision(config.precision, torch.device("cpu")))
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.3)
    block, context = model.layers["0"], model.context(batch(config).split(1)[0])
    moe, norm = block.mlp, block.post_attention_layernorm
    x, grad = (torch.randn(context.ids.numel(), config.model.hidden_size).bfloat16() for _ in range(2))
    leaves = [x.requires_grad_(), norm.weight, *moe.parameters()]

    normed = norm(x)
    routing_weights, routing = moe.gate(normed)
    update = moe.shared_experts(normed) if shared else 0
    want = x + (update + moe.experts(normed, routing.expert_ids, routing_weights))

    backend_class, casts = type(model.precision.kernels), []
    cast = backend_class.cast
    monkeypatch.setattr(backend_class, "cast", lambda k, y, *rest: casts.append(y) or cast(k, y, *rest))
    found = block.combine(block.experts(block.dispatch(BlockState(x), context))).hidden
    assert sum(torch.equal(y, normed) for y in casts) == 1
    assert torch.equal(found, want)
    grads = torch.autograd.grad(found, leaves, grad)
    assert sum(torch.equal(y, grad) for y in casts) == 1
    assert all(map(torch.equal, grads, torch.autograd.grad(want, leaves, grad)))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_step_whose_scores_are_nan_is_skipped(backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr("megatrain.precision.choice.kernel_checks", lambda *_: iter(()))
    keys = f"{ONE_BLOCK} precision.recipe=bf16 precision.backend={backend}"
    trainer = new_trainer(small_config(*keys.split(), "train.global_batch_size=1", "train.micro_batch_size=1"))
    router = trainer.model.layers["0"].mlp.gate
    with torch.no_grad():
        router.weight[3] = torch.nan
    before = trainer.model.norm.weight.clone()
    outcome = trainer.step(batch(trainer.config))
    assert outcome.tally.load.sum() == trainer.config.data.seq_len * router.rule.top_k
    assert not outcome.grad_norm.isfinite()
    assert torch.equal(trainer.model.norm.weight, before) and not router.e_score_correction_bias.any()
