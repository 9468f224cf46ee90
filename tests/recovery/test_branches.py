"""`train.resume_from`, and what `train.init_from` takes over from a run."""

import json
import shutil

import pytest

from benchmarks.chaos import DATA, result
from megatrain import hub
from megatrain.config import load_config
from tests.recovery.runs import (
    at_step,
    bad_samples,
    batch_at,
    command,
    contents,
    crash,
    events,
    mixture,
    resume,
    rows,
    saved,
    signal_at,
    train,
)


def places(run, *steps):
    return [(sample["shard"][-1], sample["offset"]) for step in steps for sample in batch_at(run, step)]


def test_a_branch_with_nothing_changed_equals_the_straight_run_and_leaves_it_alone(tmp_path, run):
    straight = tmp_path / "straight"
    settings = f"precision.recipe=fp8 checkpoint.milestone_every=4 train.validate_every=3 {mixture(1, {1: 0, 7: 3})}"
    train(straight, f"{settings} train.batch_ramp.start=2 train.batch_ramp.increment=1 train.batch_ramp.every=3")
    was = contents(straight)
    resume(run, f"train.resume_from={straight}/checkpoints/step-00000004")
    assert contents(straight) == was
    assert result(run)[1:] == result(straight)[1:] and rows(run) == rows(straight)[4:]


def test_a_branch_needs_its_source_only_to_start(calm, killed, tmp_path):
    branch, source = tmp_path / "branch", f"train.resume_from={killed}"
    resume(branch, source, faults=[at_step(9, crash)], code=1)
    assert events(branch, "start")[0]["source"]["step"] == 8
    shutil.rmtree(killed)
    resume(branch, source, faults=[signal_at(10)], code=75)
    resume(branch)
    assert result(branch)[1:] == result(calm)[1:]


def test_a_branch_rolls_back_to_where_it_began(calm, run):
    source = f"train.resume_from={calm}/checkpoints/step-00000008"
    resume(run, source, "recovery.patience=2", faults=[bad_samples({32, 36})])
    assert [event["to_step"] for event in events(run, "rollback")] == [8]


def test_a_branch_cools_down_on_other_data_and_shared_sources_go_on(tmp_path, run):
    train(run, f"optimizer.schedule=wsd {mixture(1, 1)}")
    cool = ["train.steps=16", "optimizer.decay_steps=6", f"data.path={DATA}/shard-00001"]
    resume(tmp_path / "cool", f"train.resume_from={run}/checkpoints/step-00000010", *cool)
    assert [row["lr"] for row in rows(tmp_path / "cool")][::5] == pytest.approx([1.8794e-3, 2e-4], rel=1e-4)
    assert places(tmp_path / "cool", 11) == [place for place in places(run, 11, 12) if place[0] == "1"]
    assert "no longer has" in command("batch", tmp_path / "cool", "--step", 3).text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("train.steps=20 model.hidden_size=8", "model.hidden_size: was 16, now 8"),
        ("train.steps=20 run.seed=3", "train.init_from"),
        ("", "raise train.steps"),
        ("train.steps=20 run.dir={source}", "set run.dir to a new folder"),
        ("train.steps=20 run.dir={source}/checkpoints/step-00000012/more", "inside the checkpoint"),
        ("train.resume_from={source}/checkpoints/step-8", "does not exist; that run has step-00000004, step-00000008"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(calm, run, keys, message):
    was = contents(calm)
    assert message in resume(run, f"train.resume_from={calm}", *keys.format(source=calm).split(), code=2)
    assert contents(calm) == was and not run.exists()


def test_changed_data_is_refused_by_every_command(tmp_path, run):
    text = tmp_path / "text.txt"
    text.write_text("some words to read " * 300)
    train(run, f"data.path={text} data.tokenizer={DATA} train.steps=2")
    text.write_text("other words to read " * 300)
    branch = ["train", f"train.resume_from={run}", "train.steps=3", f"run.dir={tmp_path / 'branch'}"]
    for words in (["eval", run], ["batch", run, "--step", 1], branch):
        ended = command(*words)
        assert ended.code == 2 and "was trained on other data" in ended.text, ended.text


def test_extending_a_finished_run_keeps_its_model_and_a_jump_needs_permission(finished):
    was = contents(finished / "checkpoints" / "step-00000012")
    assert "jumps from 0.0002 to 0.00132" in resume(finished, "train.steps=28", code=2)
    resume(finished, "train.steps=28", "run.allow_changes=true", "checkpoint.keep=1")
    assert saved(finished) == [12, 28] and contents(finished / "checkpoints" / "step-00000012") == was


def test_a_phase_begins_at_its_step_whatever_came_before(run):
    settings = f"checkpoint.every=2 recovery.patience=2 {mixture({1: 1, 9: 0}, {1: 0, 9: 1})}"
    train(run, settings, signal_at(5), code=75)
    first = places(run, *range(1, 6))
    # Steps 9 and 10 are bad, so the run goes back into the first phase.
    resume(run, "train.global_batch_size=8", "run.allow_changes=true", faults=[bad_samples({44, 52})])
    assert [event["to_step"] for event in events(run, "rollback")] == [6]
    read = [places(run, step) for step in range(1, 13)]
    assert ["".join(shard for shard, _ in batch) for batch in read] == ["0" * 4] * 5 + ["0" * 8] * 3 + ["1" * 8] * 4
    assert [place for batch in read[:5] for place in batch] == first


def test_init_from_a_run_goes_on_with_samples_that_it_has_not_read(tmp_path, run):
    train(run, "run.seed=7 train.steps=3")
    train(tmp_path / "second", f"train.init_from={run} train.steps=2 train.global_batch_size=2")
    train(tmp_path / "third", f"train.init_from={tmp_path / 'second'} train.steps=1")
    train(tmp_path / "straight", "run.seed=7 train.steps=5")
    assert places(tmp_path / "second", 1, 2) + places(tmp_path / "third", 1) == places(tmp_path / "straight", 4, 5)
    assert json.loads((tmp_path / "second" / "run.json").read_text())["source"]["step"] == 3


def test_init_from_takes_model_keys_from_a_base_and_the_sources_context(calm, run, tmp_path):
    (tmp_path / "base.yaml").write_text("model: {num_mtp_layers: 2, rope_scaling: {type: yarn, factor: 4}}\n")
    (tmp_path / "top.yaml").write_text(f"base: base.yaml\ntrain: {{init_from: {calm}, steps: 1}}\n")
    assert command("train", tmp_path / "top.yaml", f"run.dir={run}", f"data.path={DATA}").code == 0
    model = load_config([str(run / "config.yaml")]).model
    assert (model.hidden_size, model.num_nextn_predict_layers, model.rope_parameters.factor) == (16, 2, 4)
    assert model.rope_parameters.original_max_position_embeddings == 32


def test_weights_without_a_tokenizer_are_refused_until_one_is_named(calm, run, tmp_path):
    bare = tmp_path / "bare"
    assert command("export", calm, "--out", bare, "--format", "fp32").code == 0
    for file in bare.glob("tokenizer*"):
        file.unlink()
    assert "data.tokenizer" in train(run, f"train.init_from={bare} train.steps=1", code=2)
    train(run, f"train.init_from={bare} train.steps=1 data.tokenizer={DATA}")


def test_a_hub_name_is_fetched_to_start_and_not_to_resume(calm, run, tmp_path, monkeypatch):
    exported, asked = tmp_path / "exported", []
    assert command("export", calm, "--out", exported, "--format", "fp32").code == 0
    monkeypatch.setattr(hub, "download", lambda name, files: asked.append((name, *files)) or exported)
    assert command("plan", "train.init_from=someone/model", "--gpus", 1).code == 0
    assert asked == [("someone/model", *hub.CONFIG_FILES)]
    train(run, "train.init_from=someone/model", signal_at(2), code=75)
    assert events(run, "start")[0]["source"] == {"path": str(exported)}
    monkeypatch.setattr(hub, "download", crash)
    resume(run)
