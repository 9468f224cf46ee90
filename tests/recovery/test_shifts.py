"""The guard tells a lasting shift in the data from a spike and from divergence, and never ends a healthy run."""

import pytest
import torch

from benchmarks.chaos import result
from megatrain.train.trainer import Trainer
from tests.recovery.runs import bad_samples, before, events, mixture, resume, rows, signal_at, train, train_on

LONGER = "train.steps=24 checkpoint.every=4 recovery.patience=3"


def steep(samples):
    """Batches that start with these samples have far larger gradients, which clipping makes harmless."""
    return bad_samples(samples, layer=0, forward=False, factor=1e4)


def steps_of(run, event):
    return [row["step"] for row in events(run, event)]


SHIFT = steep(range(52, 10**6))  # from step 14 on


def test_a_planned_shift_is_trained_on_as_without_the_guard(run, tmp_path):
    settings = f"{LONGER} {mixture(1, {1: 0, 14: 1})}"
    train(run, settings, SHIFT)
    train(tmp_path / "unguarded", f"{settings} recovery.spike_factor=0", SHIFT)
    assert result(run)[:2] == result(tmp_path / "unguarded")[:2]
    assert rows(run)[13]["grad_norm"] > 100 * rows(run)[12]["grad_norm"]


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("shifted"), f"{LONGER} checkpoint.milestone_every=12", SHIFT)
    return folder


def test_an_unplanned_shift_costs_the_patience_and_no_more(shifted):
    assert steps_of(shifted, "skipped") == [14, 15, 16] and steps_of(shifted, "shift") == [16]
    assert not events(shifted, "rollback") and result(shifted)[2]["updates"] == 21


def test_a_shift_does_not_depend_on_logging_or_resumes(shifted, run):
    train(run, f"{LONGER} train.log_every=100", SHIFT, signal_at(14), code=75)
    resume(run, faults=[SHIFT])
    assert result(run)[1:] == result(shifted)[1:]


@pytest.mark.parametrize("layout", ["parallel.pp=2", "parallel.zero_stage=3"])
def test_a_branch_on_two_ranks_meets_the_shift_as_one_rank_does(shifted, run, layout):
    source = f"train.resume_from={shifted}/checkpoints/step-00000012"
    train_on(2, run, f"{LONGER} {source} {layout} train.steps=18 optimizer.decay_end=24", SHIFT)
    assert steps_of(run, "skipped") == [14, 15, 16] and steps_of(run, "shift") == [16]
    # The first five losses come before any update on the shifted data, of which only rank 0's share is steep.
    assert [row["loss"] for row in rows(run)[:5]] == pytest.approx([r["loss"] for r in rows(shifted)[12:17]], rel=1e-5)


def test_spikes_are_still_skipped_after_a_shift(run):
    train(run, LONGER, SHIFT, bad_samples({84}, forward=False, factor=1e4))
    assert steps_of(run, "skipped") == [14, 15, 16, 22]


def test_data_that_spikes_in_every_other_batch_is_not_dropped_for_good(run):
    train(run, "train.steps=40", steep(range(44, 10**6, 8)))
    assert steps_of(run, "skipped") == list(range(12, 32, 2)) and steps_of(run, "shift") == [32]


def ruin_at(step, times):
    """An update makes the head huge, so that every gradient is, on any data."""
    left = [times]

    def ruin(trainer, now):
        if now == step and left[0]:
            left[0] -= 1
            with torch.no_grad():
                trainer.model.lm_head.weight.mul_(300)
            trainer.engine.weights_changed()

    return before(Trainer, "schedule", ruin)


def test_ruined_weights_are_rolled_back_though_all_is_finite(run):
    train(run, LONGER, ruin_at(15, times=1))
    assert [(event["step"], event["to_step"]) for event in events(run, "rollback")] == [(17, 12)]
    assert not events(run, "shift") and all(row["loss"] < 6 for row in rows(run))


def test_spikes_do_not_end_a_run_whose_rollbacks_are_used_up(run):
    text = train(run, f"{LONGER} recovery.max_rollbacks=1", ruin_at(15, times=2))
    assert "are used up, so the run goes on" in text and rows(run)[-1]["step"] == 24


def test_rollbacks_for_spikes_leave_those_for_values_that_are_not_finite(run):
    train(run, f"{LONGER} recovery.max_rollbacks=1", ruin_at(15, times=1), bad_samples({88, 92, 96}))
    assert steps_of(run, "rollback") == [17, 20] and rows(run)[-1]["step"] == 24


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.engine=deepspeed parallel.zero_stage=3",
        *(
            pytest.param(layout, marks=pytest.mark.manual)
            for layout in (
                "parallel.engine=deepspeed parallel.zero_stage=1",
                "parallel.engine=deepspeed parallel.zero_stage=2",
                "parallel.pp=2 parallel.schedule=zero_bubble model.num_hidden_layers=4",
                "parallel.pp=2 parallel.schedule=dualpipev model.num_hidden_layers=4",
                "parallel.ep=2 precision.recipe=fp8",
            )
        ),
    ],
)
def test_the_probe_leaves_no_trace(run, tmp_path, layout):
    """With more patience there is no probe, and the step after it has the same weights, batch and gradient."""
    settings = f"train.steps=18 checkpoint.every=100 {layout}"
    train_on(2, run, f"{settings} recovery.patience=3", SHIFT)
    train_on(2, patient := tmp_path / "patient", f"{settings} recovery.patience=100", SHIFT)
    assert steps_of(run, "skipped") == [14, 15, 16] and steps_of(run, "shift") == [16] and not events(run, "rollback")
    probed, plain = ([(row["loss"], row["grad_norm"]) for row in rows(folder)] for folder in (run, patient))
    assert probed[:17] == plain[:17] and probed[17] != plain[17]
