"""Hash routing, latent MoE, quantile balancing and the other activations, in each kind of layout and recipe."""

import pytest
import torch

from tests.model.moe_keys import EVERY_OPTION, K3_EXPERTS, V4_EXPERTS
from tests.parallel import test_low_precision as low
from tests.parallel.equivalence import assert_matches_one_process, assert_matches_under_cp
from tests.parallel.test_compiled import traced
from tests.ranks import run_ranks
from tests.small import assemble, small_config, worst_error

SHORT = "model.num_nextn_predict_layers=1 train.steps=2"


def manual(*values):
    return pytest.param(*values, marks=pytest.mark.manual)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, "pp=2 tp=2 ep=2 schedule=dualpipev"),
        (4, "ep=4 node_size=2 zero_stage=3 train.micro_batch_size=1 train.recompute=blocks"),
        manual(4, "pp=2 schedule=zero_bubble"),
        manual(4, "ep=2 shard_size=2 parallel.overlap=false"),
        manual(2, "engine=deepspeed zero_stage=2 ep=2 train.micro_batch_size=2"),
        manual(2, "engine=deepspeed zero_stage=3"),
    ],
)
def test_a_layout_matches_one_process(ranks, layout):
    assert_matches_one_process(ranks, layout, f"{EVERY_OPTION} {SHORT}")


def test_context_parallelism_matches_one_process():
    assert_matches_under_cp(f"{EVERY_OPTION} model.num_nextn_predict_layers=1", layout="ep=2")


@pytest.mark.manual
def test_muon_matches_one_process():
    assert_matches_one_process(4, "tp=2 ep=2", f"{EVERY_OPTION} {SHORT} optimizer.name=muon", bound=1e-4)


@pytest.mark.manual
@pytest.mark.parametrize(("ranks", "layout"), [(1, "train.recompute=blocks"), (2, "ep=2")])
@pytest.mark.parametrize("keys", [EVERY_OPTION, V4_EXPERTS], ids=["every option", "V4"])
def test_compiled_blocks_match_eager_ones(keys, ranks, layout):
    shared = f"{keys} {SHORT} model.num_hidden_layers=1 model.first_k_dense_replace=0"
    assert_matches_one_process(ranks, f"{layout} train.compile=true", shared, traced)


@pytest.mark.parametrize("recipe", ["fp8", manual("mxfp8"), manual("fp4_qat")])
@pytest.mark.parametrize(
    "keys",
    [f"{K3_EXPERTS} model.routed_expert_hidden_size=160 model.num_hash_layers=1", manual(V4_EXPERTS)],
    ids=["latent", "V4"],
)
def test_narrow_tokens_travel_as_the_same_fp8_operands(keys, recipe):
    def gradients(ranks, *more):
        config = small_config(*f"{low.ALIGNED} {keys} {SHORT} train.global_batch_size=2".split(), *more)
        return assemble(*run_ranks(ranks, low.gradients_in_fp64, config))

    want = gradients(1, f"precision.recipe={recipe}")
    got = gradients(2, f"precision.recipe={recipe}", "parallel.ep=2", "parallel.zero_stage=3")
    assert worst_error(got, want)[0] < 1e-5
    assert all(map(torch.Tensor.any, want.values()))
