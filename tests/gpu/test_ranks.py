"""Each engine and kind of parallelism over NCCL, against one GPU."""

from unittest import mock

import pytest
import torch

from tests.gpu.needs import skip_unless_gpus, skip_unless_native
from tests.parallel.equivalence import assert_matches_one_process
from tests.parallel.routing import fix_routing
from tests.ranks import run_ranks
from tests.small import FRONTIER, assemble, new_trainer, record_training, relative_error, share, small_config, snapshot

pytestmark = pytest.mark.gpu


def unchecked(function, config):
    """The self-check has tests of its own, and would take most of the time here."""
    with mock.patch("megatrain.precision.choice.first_problem", lambda checks: None):
        return function(config)


def training(config):
    return unchecked(record_training, config)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "zero_stage=3"),
        (2, "tp=2"),
        (2, "ep=2 zero_stage=2"),
        (2, "pp=2 schedule=dualpipev train.micro_batch_size=2"),
        (4, "pp=2 ep=2 schedule=interleaved train.micro_batch_size=2"),
        (4, "ep=4 node_size=2"),
        (2, "engine=deepspeed zero_stage=1"),
        (2, "engine=deepspeed zero_stage=2 ep=2"),
        (2, "engine=deepspeed zero_stage=3"),
    ],
)
def test_layouts_match_one_gpu(ranks, layout):
    skip_unless_gpus(ranks)
    if "deepspeed" in layout:
        pytest.importorskip("deepspeed")
    assert_matches_one_process(
        ranks, layout, "data.mask_documents=false train.steps=2 train.cuda_graphs=false", training
    )


def _gradients(config):
    trainer = new_trainer(config)
    fix_routing(trainer)
    trainer.forward_backward(share(trainer))
    return snapshot(trainer, grads=True)


@pytest.mark.parametrize(("recipe", "parts"), [("fp8", ""), ("fp32", FRONTIER)], ids=["fp8", "frontier"])
def test_the_expert_exchange_adds_no_more_than_the_recipes_own_noise(recipe, parts):
    """Two draws of a recipe's rounding lie √2 times as far apart as each lies from the exact gradient."""
    skip_unless_gpus(2)
    skip_unless_native(recipe)
    keys = [*parts.split(), "train.balance_weight=0", "train.global_batch_size=2", "train.micro_batch_size=1"]
    keys += ["model.num_nextn_predict_layers=0", "model.initializer_range=0.02"]

    def gradients(ranks, *more):
        return assemble(*run_ranks(ranks, unchecked, _gradients, small_config(*keys, *more)))

    got, want = (gradients(ranks, f"precision.recipe={recipe}", f"parallel.ep={ranks}") for ranks in (2, 1))
    exact = gradients(1) if recipe == "fp8" else want
    for name in want:
        assert relative_error(got[name], want[name]) <= max(2 * relative_error(want[name], exact[name]), 1e-5), name


def _gradients_in_groups_of_heads(config):
    with mock.patch("megatrain.spec.layers.latent_attention.QUERIES_TO_FILL_A_GPU", 0):
        return _gradients(config)


@pytest.mark.hardware("the simulated one compiles attention for minutes, so tests/simulated runs this under -m manual")
def test_context_parallelism_adds_no_more_than_the_recipes_own_noise():
    skip_unless_gpus(2)
    skip_unless_native("fp8")
    keys = ["model.num_hidden_layers=1", "model.num_nextn_predict_layers=0", "model.first_k_dense_replace=1"]
    keys += ["model.qk_nope_head_dim=32", "model.v_head_dim=32", "train.global_batch_size=2", "data.seq_len=16"]
    keys += ["data.mask_documents=true", "train.recompute=projections", "optimizer.qk_clip=1", "train.balance_weight=0"]

    def gradients(ranks, *more):
        return assemble(*run_ranks(ranks, unchecked, _gradients_in_groups_of_heads, small_config(*keys, *more)))

    got, want = (gradients(ranks, "precision.recipe=fp8", f"parallel.cp={ranks}") for ranks in (2, 1))
    exact = gradients(1)
    for name in want:
        assert relative_error(got[name], want[name]) <= 2 * relative_error(want[name], exact[name]), name


def _gathering_codes_and_fp32(config):
    with mock.patch("megatrain.parallel.fsdp.narrow_weight", lambda *_: None):
        from_fp32 = _gradients(config)
    return _gradients(config), from_fp32


def test_gathering_codes_changes_no_bit():
    """Each rank has two micro-batches, whose experts share their wgrads."""
    skip_unless_gpus(2)
    skip_unless_native("fp8")
    keys = ["precision.recipe=fp8", "train.global_batch_size=4", "train.micro_batch_size=1"]
    keys += ["model.num_hidden_layers=1", "model.first_k_dense_replace=0", "model.num_nextn_predict_layers=0"]
    keys += ["model.n_routed_experts=4", "model.n_shared_experts=0", "data.mask_documents=false"]
    keys += ["train.balance_weight=0"]
    ranks = run_ranks(2, unchecked, _gathering_codes_and_fp32, small_config(*keys))
    torch.testing.assert_close(*(assemble(*parts) for parts in zip(*ranks, strict=True)), rtol=0, atol=0)
