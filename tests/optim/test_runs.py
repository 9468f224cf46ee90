"""Whole runs with Muon: resuming, rolling back, branching, and what they log."""

import pytest
import yaml

from benchmarks.chaos import result
from megatrain.config import load_config
from tests.recovery.runs import arguments, bad_samples, command, events, resume, rows, signal_at, train, train_on
from tests.recovery.test_bad_steps import passing

MUON = "optimizer.name=muon optimizer.qk_clip=0.002 model.layer_types=[linear_attention,full_attention]"
MUON += " model.linear_num_heads=2 model.linear_head_dim=4 train.steps=6"


def test_a_stopped_run_resumes_exactly_and_logs_its_largest_logit(tmp_path):
    straight, stopped, keys = tmp_path / "straight", tmp_path / "stopped", f"{MUON} precision.recipe=fp8"
    train(straight, keys)
    train(stopped, keys, signal_at(3), code=75)
    resume(stopped)
    assert result(stopped) == result(straight)
    assert all(row["max_attention_logit"] > 0.002 and row["clipped_heads"] > 0 for row in rows(straight)[:2])
    assert command("report", straight, "--out", tmp_path / "page.html").code == 0
    assert "Largest attention logit" in (tmp_path / "page.html").read_text()


def test_it_resumes_on_other_layouts(tmp_path):
    train(tmp_path / "straight", MUON)
    train_on(2, tmp_path / "moved", f"{MUON} parallel.tp=2", signal_at(2), code=75)
    train_on(2, tmp_path / "moved", f"{MUON} parallel.tp=1 parallel.engine=deepspeed", signal_at(4), code=75)
    resume(tmp_path / "moved", "parallel.engine=torch")
    got, want = ([row["loss"] for row in rows(tmp_path / name)] for name in ("moved", "straight"))
    assert got == pytest.approx(want, rel=1e-5)


def test_after_a_rollback_it_equals_a_run_that_never_saw_the_bad_batches(tmp_path):
    train(tmp_path / "rolled", f"{MUON} recovery.patience=2 checkpoint.every=3", bad_samples({16, 20}))
    train(tmp_path / "clean", MUON, passing(12, 12))
    assert len(events(tmp_path / "rolled", "skipped")) == 2
    assert result(tmp_path / "rolled")[1] == result(tmp_path / "clean")[1]


def test_a_run_cannot_change_its_optimizer_but_can_start_from_anothers_weights(tmp_path):
    train(tmp_path / "adamw", "train.steps=2")
    for run, keys in (("adamw", "run.allow_changes=true"), ("branch", f"train.resume_from={tmp_path / 'adamw'}")):
        said = resume(tmp_path / run, "optimizer.name=muon", "train.steps=3", keys, code=2)
        assert "optimizer.name: was adamw, now muon" in said
    assert "train.init_from" in said
    train(tmp_path / "muon", f"train.steps=2 optimizer.name=muon train.init_from={tmp_path / 'adamw'}")


def test_a_run_of_moonlight_that_began_with_adamw_resumes_with_adamw(tmp_path):
    def start(name, settings, *faults):
        small = "model.vocab_size=null model.first_k_dense_replace=1 model.num_experts_per_tok=2 train.steps=4"
        return command("train", "moonlight-16b", *arguments(tmp_path / name, f"{small} {settings}"), faults=faults)

    assert load_config(["moonlight-16b"]).optimizer.name == "muon"
    assert start("straight", "optimizer.name=adamw").code == 0
    assert start("old", "optimizer.name=adamw", signal_at(2)).code == 75
    saved = yaml.safe_load((tmp_path / "old" / "config.yaml").read_text())
    del saved["optimizer"]["name"]  # as a release without the key wrote it
    (tmp_path / "old" / "config.yaml").write_text(yaml.safe_dump(saved))
    assert start("old", "").code == 0
    assert result(tmp_path / "old") == result(tmp_path / "straight")
