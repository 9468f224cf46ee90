import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.chaos import result
from megatrain.data import Corpus
from megatrain.train.batches import BatchLoader
from megatrain.train.guard import Guard
from megatrain.train.trainer import Trainer
from tests.recovery.runs import at_step, bad_samples, before, crash, events, rows, samples_at, saved, signal_at, train
from tests.small import batch, new_trainer, small_config

ROLLS_BACK = "checkpoint.every=3 recovery.patience=2"
STEPS_5_AND_6 = bad_samples({16, 20})


def state(trainer):
    return [piece.data.clone() for piece in trainer.pieces()], trainer.counters()


@pytest.mark.parametrize("settings", ["precision.recipe=fp8", "optimizer.moments=bf16"])
@pytest.mark.parametrize(
    ("weight", "kind", "layer"),
    [
        ("embed_tokens", "output", "embed_tokens"),
        ("layers.1.mlp.experts.down_proj", "output", "layers.1"),
        ("norm", "output", "norm"),
        ("layers.4.eh_proj", "output", "layers.4"),
        ("lm_head", "output", "lm_head"),
        ("layers.2.input_layernorm", "gradient", "layers.2"),
    ],
)
def test_a_step_that_is_not_finite_changes_nothing_and_names_the_layer(settings, weight, kind, layer):
    trainer = new_trainer(small_config(settings))
    trainer.step(batch(trainer.config))
    weight = trainer.model.get_submodule(weight).weight
    if kind == "output":
        weight.data[..., 0] = torch.inf
    else:
        weight.register_hook(lambda grad: grad * torch.inf)
    trainer.engine.weights_changed()
    was, outcome = state(trainer), trainer.step(batch(trainer.config, 2))
    assert trainer.skipped
    torch.testing.assert_close(state(trainer), was, rtol=0, atol=0, equal_nan=True)
    found = trainer.guard.diagnose(trainer.guard.sums.flatten().tolist(), outcome.tally.loss.sum().item(), 1.0)
    assert found == (layer, f"{layer} is the first layer whose {kind} is not finite")


@given(st.lists(st.sampled_from([0.01, 0.3, 0.9, 2.0, 7.0, 45.0, 1e4, math.inf, math.nan]), min_size=30, max_size=90))
def test_the_spike_rule_is_the_stated_one(norms):
    no_layers = SimpleNamespace(blocks=tuple, holds_head=False)
    guard, applied, mean = Guard(small_config(), no_layers, torch.device("cpu")), 0, 0.0
    for norm in norms:
        skips = not math.isfinite(norm) or (applied >= 10 and norm > 10 * mean and norm > 1)
        value = torch.tensor(norm, dtype=torch.float64)
        assert guard.rejects(value, value, torch.tensor(float(applied))) == skips
        if not skips:
            applied += 1
            mean += (norm - mean) / min(applied, 50)


def test_a_spike_is_skipped_and_its_rule_survives_a_resume(calm, killed, tmp_path):
    spike = bad_samples({40}, layer=0, forward=False, factor=1e4)
    unguarded = shutil.copytree(killed, tmp_path / "unguarded")
    assert "step 11 is skipped: the gradient norm spikes" in train(killed, "", spike)
    assert [(event["step"], event["samples"]) for event in events(killed, "skipped")] == [(11, [40, 44])]
    assert result(killed)[2]["updates"] == 11 and rows(killed)[-1]["skipped_steps"] == 1
    train(unguarded, "recovery.spike_factor=0", spike)
    assert result(unguarded)[2]["updates"] == 12


def test_metrics_stay_strict_json(run):
    train(run, "train.steps=3", bad_samples({4}))
    logged = [json.loads(line, parse_constant=crash) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["loss"] is None for row in logged] == [False, True, False] and logged[1]["mtp_loss"] == [None]


@pytest.fixture(scope="module")
def rolled_back(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rolled")
    assert "rolling back to step 3, and on from sample 24" in train(folder, ROLLS_BACK, STEPS_5_AND_6)
    return folder


def passing(first, count):
    """Leaves some samples out of the data, and does nothing else."""
    read = Corpus.train_samples
    return lambda patch: patch(
        Corpus, "train_samples", lambda self, ids: read(self, [i + count * (i >= first) for i in ids])
    )


def test_a_rollback_equals_a_run_that_never_saw_those_batches(rolled_back, run):
    train(run, "", passing(12, 12))
    assert result(rolled_back)[1] == result(run)[1]
    assert [row | {"skipped_steps": 0, "rollbacks": 0} for row in rows(rolled_back)] == rows(run)
    assert (rows(rolled_back)[-1]["skipped_steps"], rows(rolled_back)[-1]["rollbacks"]) == (2, 1)
    assert [event["layer"] for event in events(rolled_back, "skipped")] == ["layers.1"] * 2
    assert [samples_at(rolled_back, step) for step in (3, 4)] == [[8, 9, 10, 11], [24, 25, 26, 27]]


def on_sample(first, action):
    return before(BatchLoader, "take", lambda _, samples, __: samples.start == first and action(None))


@pytest.mark.parametrize(
    ("settings", "interruptions"),
    [
        ("train.log_every=100", []),
        ("checkpoint.every_minutes=1e-9 checkpoint.keep=1", []),
        ("checkpoint.keep=1", [(signal_at(4), 75), (signal_at(5), 75), (signal_at(6), 75)]),
        ("train.log_every=100", [(signal_at(4), 75), (on_sample(24, crash), 1), (at_step(8, crash), 1)]),
    ],
)
def test_a_rollback_does_not_depend_on_logging_saving_or_resumes(rolled_back, run, settings, interruptions):
    for fault, code in interruptions:
        train(run, f"{ROLLS_BACK} {settings}", STEPS_5_AND_6, fault, code=code)
    train(run, f"{ROLLS_BACK} {settings}", STEPS_5_AND_6)
    assert result(run)[1:] == result(rolled_back)[1:]


def test_no_step_is_queued_behind_the_last_bad_one(run, tmp_path):
    settings, bad = "recovery.patience=2 train.steps=6", bad_samples({8, 12})
    steps = []
    train(run, f"{settings} train.log_every=100", bad, before(Trainer, "schedule", lambda _, step: steps.append(step)))
    assert steps == [1, 2, 3, 4, 1, 2, 3, 4, 5, 6]
    train(tmp_path / "clean", settings, passing(0, 16))
    assert result(run)[1] == result(tmp_path / "clean")[1]


def test_a_rollback_goes_behind_an_update_that_ruined_the_weights(run):
    def ruin(trainer, _, __):
        if trainer.optimizer.steps == 5 and not events(run, "rollback"):
            trainer.lr.fill_(1e30)

    train(run, ROLLS_BACK, before(Trainer, "update", ruin))
    assert [(event["step"], event["to_step"]) for event in events(run, "rollback")] == [(8, 3)]
    assert all(row["loss"] < 6 for row in rows(run))


def test_rollbacks_are_bounded_across_resumes(run):
    settings, bad = f"{ROLLS_BACK} recovery.max_rollbacks=2", bad_samples(range(16, 10**6))
    train(run, settings, bad, signal_at(6), code=75)
    for _ in range(2):
        assert "recovery.max_rollbacks=2 are used up" in train(run, settings, bad, code=2)
    assert len(events(run, "rollback")) == 2 and 3 in saved(run)


def test_a_rollback_does_not_need_the_source_of_init_from(finished, tmp_path):
    settings, run = f"train.init_from={finished} train.steps=4 recovery.patience=2", tmp_path / "new"
    train(run, settings, bad_samples({0, 4, 16, 20}), at_step(1, lambda _: shutil.rmtree(finished, ignore_errors=True)))
    assert [(event["step"], event["to_step"]) for event in events(run, "rollback")] == [(2, 0), (4, 1)]
    assert [row["tokens"] for row in rows(run)] == [128, 256, 384, 512]


def test_a_run_that_ends_ruined_fails_and_recovers_at_a_lower_rate(run):
    settings = "train.steps=2 train.validate_every=5 recovery.max_rollbacks=1"
    overflow = before(Trainer, "update", lambda trainer, *_: trainer.lr.fill_(math.inf))
    assert "validation loss is not finite" in train(run, f"{settings} optimizer.lr=1e6", overflow, code=2)
    assert saved(run) == [1]
    assert "rolling back to step 0" in train(run, f"{settings} optimizer.lr=2e-3 run.allow_changes=true")
    assert [row["step"] for row in rows(run)] == [1, 2] and all(row["val_loss"] < 6 for row in rows(run))
