"""Replayed micro-batches against eager ones, through all that can change between a capture and a replay."""

import pytest
import torch

from megatrain.model import Model
from megatrain.model.layers.mlp import MLP
from megatrain.precision import Precision
from tests.gpu.needs import skip_unless_native
from tests.model.moe_keys import EVERY_OPTION
from tests.small import ENGRAM, new_trainer, share, small_config

pytestmark = pytest.mark.gpu
DENSE = """
    model.num_hidden_layers=1 model.first_k_dense_replace=1 model.num_nextn_predict_layers=0 data.mask_documents=false
    data.seq_len=4 train.steps=20 train.global_batch_size=2 train.micro_batch_size=1 precision.backend=torch
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    monkeypatch.setattr("megatrain.precision.selfcheck.has_values", lambda device: False)


def train(trainer, steps):
    """Each step's tally."""
    tallies = []
    for step in steps:
        trainer.schedule(step)
        tallies.append(trainer.step(share(trainer, step)).tally.all)
    return tallies


def test_replays_follow_updates_logged_steps_validation_a_rollback_and_a_larger_batch():
    skip_unless_native("fp8")
    keys = [
        *DENSE,
        "precision.recipe=fp8",
        "train.global_batch_size=3",
        "train.batch_ramp={start: 2, increment: 1, every: 6}",
    ]

    def run(trainer):
        tallies, replays = train(trainer, [1, 2, 3]), [trainer.graphs.replays]
        with trainer.model.precision.watch_underflow() as counts:
            tallies += train(trainer, [3])
        assert counts and all(nonzero > 0 for _, nonzero in counts.values())
        with torch.no_grad():
            tallies.append(trainer.forward_backward(share(trainer, 2)).tally.all)
        replays.append(trainer.graphs.replays)
        trainer.reset()
        tallies += train(trainer, [1, 10, 11, 12])
        return tallies, trainer.model.state_dict(), [*replays, trainer.graphs.replays]

    *expected, replays = run(new_trainer(small_config(*keys, "train.cuda_graphs=false")))
    assert replays == [0, 0, 0]
    *found, replays = run(new_trainer(small_config(*keys)))
    assert replays == [2, 3, 8]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)  # at four tokens, attention's sums have one order


@pytest.mark.parametrize(
    ("recipe", "dense_layers"), [("bf16", 1), pytest.param("fp8", 0, marks=pytest.mark.hardware("slow to interpret"))]
)
def test_the_triton_kernels_can_be_replayed(recipe, dense_layers):
    skip_unless_native(recipe)
    keys = [f"precision.recipe={recipe}", f"model.first_k_dense_replace={dense_layers}", "precision.backend=triton"]
    trainer = new_trainer(small_config(*DENSE, *keys, "train.global_batch_size=1"))
    train(trainer, [1, 2, 3])
    assert trainer.graphs.replays == 1, trainer.graphs.notes


@pytest.mark.hardware("slow to interpret")
def test_a_replay_counts_each_token_once_for_quantile_balancing():
    """The step that checks the graphs has run its micro-batch twice before."""
    keys = f"{EVERY_OPTION} model.num_hidden_layers=2 model.first_k_dense_replace=0 model.n_routed_experts=4"
    keys += " precision.recipe=bf16 precision.backend=triton train.global_batch_size=1"
    trainer = new_trainer(small_config(*DENSE, *keys.split()))
    train(trainer, [1, 2, 3])
    assert trainer.graphs.replays == 1, trainer.graphs.notes
    assert trainer.quantiles.histograms.sum(1).tolist() == [[trainer.config.data.seq_len] * 4]


def test_a_frozen_working_copy_is_found_and_never_trained_on(monkeypatch):
    real, kept = Precision.working_copy, {}

    def working_copy(precision, layer, backward):
        if not torch.cuda.is_current_stream_capturing():
            kept[layer] = real(precision, layer, backward)
            kept.setdefault("alive", []).append(kept[layer])
        return kept[layer] if "down_proj" in layer.name else real(precision, layer, backward)

    monkeypatch.setattr(Precision, "working_copy", working_copy)
    trainer = new_trainer(small_config(*DENSE, "precision.recipe=bf16"))
    train(trainer, [1, 2, 3])
    (note,) = trainer.graphs.notes
    assert note.startswith("warning: CUDA graphs are turned off") and trainer.graphs.replays == 0


@pytest.mark.parametrize("noise", [False, True])
def test_a_frozen_python_number_is_found_later_and_told_from_noise(noise, monkeypatch):
    monkeypatch.setattr("megatrain.train.cuda_graphs.CHECKS_THIN_OUT", 2)
    real, factor, passes = MLP.forward, [1.0], torch.zeros((), device="cuda")

    def forward(layer, *arguments):
        out = real(layer, *arguments)
        wobble = (passes.add_(1) * torch.arange(out.update.shape[1], device="cuda")).sin()
        out.update.register_hook(lambda grad: grad * factor[0] * (1 + noise * 1e-4 * wobble))
        return out

    monkeypatch.setattr(MLP, "forward", forward)
    trainer = new_trainer(small_config(*DENSE, "train.global_batch_size=1"))
    train(trainer, [1, 2, 3])
    assert trainer.graphs.replays == 1, trainer.graphs.notes
    factor[0] = 1.01
    train(trainer, [4, 5])
    assert "Up to 2 steps were replayed" in trainer.graphs.notes[-1] and trainer.graphs.replays == 2


def test_graphs_are_not_trusted_until_the_weights_have_changed():
    trainer = new_trainer(small_config(*DENSE, "train.global_batch_size=1"))
    for step in (1, 2, 3):
        trainer.probe(share(trainer, step))
    assert trainer.graphs.replays == 0 and trainer.graphs.notes == []


@pytest.mark.parametrize(
    ("keys", "free", "reason"),
    [
        ("model.first_k_dense_replace=0", None, "the host waits for the GPU"),
        (ENGRAM.replace("[0,2]", "[0]"), None, "lookup tables"),
        ("", 1, "GB of memory"),
    ],
)
def test_a_run_that_cannot_be_captured_says_why_and_goes_on(keys, free, reason, monkeypatch):
    trainer = new_trainer(small_config(*DENSE, "train.global_batch_size=1", *keys.split()))
    if free:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
    assert train(trainer, [1, 2])[-1].isfinite().all()
    (note,) = trainer.graphs.notes
    assert note.startswith("Micro-batches run without CUDA graphs") and reason in note


@pytest.mark.parametrize(("gaps", "pool", "replays"), [(0, 10, 1), (0, 20, 0), (15, 10, 0)])
def test_graphs_leave_the_memory_that_an_eager_pass_needs(gaps, pool, replays, monkeypatch):
    """30 GB are free, and a step's tensors take 10. The allocator's `gaps` and the graphs' `pool` may take more."""
    trainer = new_trainer(small_config(*DENSE, "train.global_batch_size=1"))
    real, taken = trainer.engine.run, {"cache": 0, "pool": 0}

    def run(batches):
        taken.update({"pool": pool} if torch.cuda.is_current_stream_capturing() else {"cache": 10 + gaps})
        real(batches)

    monkeypatch.setattr(trainer.engine, "run", run)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: taken.update(cache=0))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 50e9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 60e9)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 50e9 + 1e9 * sum(taken.values()))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80e9 - torch.cuda.memory_reserved(), 80e9))
    train(trainer, [1, 2, 3])
    assert trainer.graphs.replays == replays and trainer.graphs.enabled == bool(replays), trainer.graphs.notes


def test_a_capture_gives_the_blocks_the_strides_that_they_were_compiled_for(monkeypatch):
    real, strides = Model.context, set()

    def context(model, batch, recompute):
        strides.add((batch.ids.stride(), batch.padding.stride()))
        return real(model, batch, recompute)

    monkeypatch.setattr(Model, "context", context)
    trainer = new_trainer(small_config(*DENSE))
    train(trainer, [1, 2])
    assert trainer.graphs.enabled and len(strides) == 1


def test_replays_follow_muon_qk_clip_the_z_loss_and_the_start_of_fp4():
    skip_unless_native("fp8")
    keys = [*DENSE, "optimizer.name=muon", "optimizer.qk_clip=1e-3", "train.z_loss_weight=0.01"]
    keys += ["precision.recipe=fp4_qat", "precision.fp4_from_step=5", "train.recompute=projections"]

    def run(trainer):
        tallies = train(trainer, [1, 2, 3, 4, 5, 6, 7])
        assert (trainer.qk_clip.largest > 0).any() and tallies[-1].isfinite().all()
        return tallies, trainer.model.state_dict(), trainer.qk_clip.largest, trainer.graphs.replays

    *expected, _ = run(new_trainer(small_config(*keys, "train.cuda_graphs=false")))
    *found, replays = run(new_trainer(small_config(*keys)))
    assert replays == 6
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
