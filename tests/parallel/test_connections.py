"""A residual state that is wider than the model gives one process's result in each kind of layout."""

import pytest
import torch

from tests.parallel.stirred import assert_stirred_model_matches
from tests.parallel.test_compiled import without_inductor
from tests.small import HYPER, K3, assemble, new_trainer, share, small_config, snapshot, worst_error

manual = pytest.mark.manual
each_kind = pytest.mark.parametrize("keys", [HYPER, K3], ids=["hyper-connections", "Kimi K3"])


# There are seven units. Four stages have a boundary inside MTP, and six have nearly every boundary.
@each_kind
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, "pp=2 ep=2 schedule=dualpipev split=[2,2,2,1] train.recompute=blocks"),
        pytest.param(3, "pp=3 schedule=interleaved split=[1,2,1,1,1,1] train.micro_batch_size=4", marks=manual),
        pytest.param(4, "pp=2 tp=2 schedule=zero_bubble train.recompute=projections", marks=manual),
        pytest.param(4, "pp=2 zero_stage=3 schedule=1f1b", marks=manual),
        pytest.param(2, "ep=2 train.micro_batch_size=1", marks=manual),
        pytest.param(2, "engine=deepspeed zero_stage=2 ep=2", marks=manual),
        pytest.param(2, "engine=deepspeed zero_stage=3 train.recompute=blocks", marks=manual),
    ],
)
def test_a_layout_matches_one_process(keys, ranks, layout):
    assert_stirred_model_matches(ranks, layout, f"{keys} train.steps=2")


@each_kind
@pytest.mark.parametrize(("ranks", "layout"), [(2, "cp=2"), pytest.param(8, "cp=2 tp=2 pp=2", marks=manual)])
def test_context_parallelism_with_muon_matches_one_process(keys, ranks, layout):
    assert_stirred_model_matches(ranks, layout, f"{keys} optimizer.name=muon")


def gradients(*keys):
    shape = "model.num_hidden_layers=2 model.num_nextn_predict_layers=1 train.global_batch_size=1 data.seq_len=6"
    trainer = new_trainer(small_config(*shape.split(), *keys))
    torch.manual_seed(0)
    for weight in trainer.model.parameters():
        if weight.ndim == 1:  # at their initial values, some gradients are only rounding
            weight.data.add_(torch.randn_like(weight), alpha=0.3)
    trainer.forward_backward(share(trainer))
    found = assemble(snapshot(trainer, grads=True))
    # The first connection has only the embedding to read, so little of it has a gradient.
    return {name: x for name, x in found.items() if not name.startswith("layers.0.attn_hc")}


@each_kind
@pytest.mark.parametrize(
    "changes",
    [
        "precision.backend=triton",
        pytest.param("train.compile=true train.recompute=blocks", marks=manual),
        pytest.param("train.compile=true precision.backend=triton", marks=manual),
    ],
)
def test_kernels_and_compiled_blocks_give_the_eager_definitions_gradients(keys, changes):
    with without_inductor():
        error, name = worst_error(gradients(*keys.split(), *changes.split()), gradients(*keys.split()))
    assert error < 1e-5, name
