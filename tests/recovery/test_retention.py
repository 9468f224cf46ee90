"""Which checkpoints stay."""

import shutil
from types import SimpleNamespace

import pytest

from benchmarks.chaos import result
from megatrain.checkpoint.folder import checkpoint_path, list_rolled_back, open_checkpoint
from megatrain.train import metrics, validation
from tests.recovery.runs import bad_samples, contents, events, resume, saved, signal_at, train


def validation_losses(losses):
    """The fault of validating to these losses, by step."""

    def apply(patch):
        training, by_depth, steps = metrics.training_metrics, metrics.loss_metrics, []

        def note_step(config, progress, outcome):
            steps.append(progress.step)
            return training(config, progress, outcome)

        def with_loss(outcome, prefix=""):
            return by_depth(outcome, prefix) | ({"val_loss": losses[steps[-1]]} if prefix else {})

        patch(metrics, "training_metrics", note_step)
        patch(validation, "loss_metrics", with_loss)

    return apply


def test_the_best_checkpoint_stays_and_a_rising_loss_is_told(run, tmp_path):
    losses = validation_losses({1: 6.0, 2: 5.0, 4: 4.0, 6: 4.05, 8: 4.5, 10: 5.0, 12: 5.5})
    settings = "train.validate_every=2 checkpoint.every=3 checkpoint.keep=1"
    train(run, settings, losses, signal_at(7), code=75)
    text = resume(run, faults=[losses])
    assert saved(run) == [4, 12] and [event["step"] for event in events(run, "worse")] == [8, 12]
    assert "risen to 4.5000, from 4.0000 at step 4" in text and str(checkpoint_path(run, 4)) in text
    train(tmp_path / "off", f"{settings} checkpoint.keep_best=false", losses)
    assert saved(tmp_path / "off") == [12]


def test_the_last_checkpoint_before_each_decay_stays(run):
    train(run, "optimizer.schedule=wsd optimizer.decay_steps=5 checkpoint.every=2 checkpoint.keep=1")
    assert saved(run) == [7, 12]
    resume(run, "train.steps=30", "run.allow_changes=true", faults=[signal_at(15)], code=75)
    resume(run, "train.steps=20")  # it cools down from here
    assert saved(run) == [7, 12, 15, 20]


@pytest.mark.parametrize(("keep", "staying"), [(1, [5]), (100, [4, 5, 6])])
def test_a_rollback_deletes_no_milestone_and_none_of_the_newest(run, keep, staying):
    settings = f"checkpoint.every=1 checkpoint.keep={keep} checkpoint.milestone_every=5 recovery.patience=3"
    train(run, settings, bad_samples({16, 20, 24}))
    [rollback] = events(run, "rollback")
    aside = [open_checkpoint(path).step for path in list_rolled_back(run)]
    assert aside == [step for step in staying if step > rollback["to_step"]] and 5 in aside and 5 in saved(run)


def test_checkpoints_that_are_not_plainly_the_runs_own_stay(calm, run, tmp_path):
    train(run, "checkpoint.every=1 checkpoint.keep=100", signal_at(7), code=75)
    (checkpoint_path(run, 1) / "notes.txt").write_text("good one")
    (checkpoint_path(run, 2) / "KEEP").touch()
    checkpoint_path(run, 3).rename(tmp_path / "elsewhere")
    checkpoint_path(run, 3).symlink_to(tmp_path / "elsewhere")
    shutil.rmtree(checkpoint_path(run, 4))
    shutil.copytree(checkpoint_path(calm, 4), checkpoint_path(run, 4))
    (checkpoint_path(run, 5) / "index.json").write_text("torn")
    (run / "checkpoints" / "partial-results").mkdir()
    (mine := run / "checkpoints" / "partial-results" / "table.csv").write_text("1")
    resume(run, "checkpoint.keep=1")
    assert saved(run) == [1, 2, 3, 4, 5, 12] and mine.exists() and open_checkpoint(checkpoint_path(run, 3)).step == 3


def test_a_copy_that_links_to_the_originals_checkpoints_deletes_none_of_them(run, tmp_path):
    run.mkdir()
    (store := tmp_path / "store").mkdir()
    train(run, "checkpoint.every=4", signal_at(8), code=75)
    (run / "checkpoints").rename(store)
    (run / "checkpoints").symlink_to(store)
    was = contents(store)
    resume(shutil.copytree(run, tmp_path / "copy", symlinks=True), "checkpoint.keep=1")
    assert was.items() <= contents(store).items()


def test_the_check_for_space_counts_all_that_will_stay(calm, run):
    size = sum(map(len, result(calm)[1].values()))
    settings = "optimizer.schedule=wsd train.validate_every=4"

    def room(checkpoints):
        return lambda patch: patch(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(checkpoints * size)))

    assert "6 at once" in train(run, settings, room(5.9), code=2)
    train(run, settings, room(6))
