import errno
import json
import os
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import megatrain
from benchmarks.chaos import result
from megatrain.checkpoint import writer
from megatrain.data import Corpus
from megatrain.errors import UserError
from megatrain.recovery.checkpoint_manager import CheckpointManager
from megatrain.train import setup
from megatrain.train.metrics_log import MetricsLog
from megatrain.train.trainer import Trainer
from tests.model.moe_keys import EVERY_OPTION
from tests.recovery.runs import (
    at_step,
    batch_at,
    before,
    command,
    contents,
    crash,
    damage,
    events,
    rows,
    saved,
    signal_at,
    train,
)
from tests.small import ENGRAM, LINEAR, SPARSE

FRONTIER = f"model.num_hidden_layers=3 {SPARSE} {LINEAR} {ENGRAM} precision.recipe=fp4_qat precision.fp4_from_step=7"
FRONTIER += f" {EVERY_OPTION} model.topk_group=1"


@pytest.mark.parametrize(
    "settings", ["precision.recipe=fp8", "optimizer.moments=bf16 train.freeze_trunk=true", FRONTIER]
)
def test_twelve_steps_equal_three_times_four_across_an_epoch(tmp_path, run, settings):
    settings += " train.global_batch_size=16"  # an epoch has 183 samples
    assert "1.05 epochs" in train(tmp_path / "whole", settings)
    for step in (4, 8):
        train(run, settings, signal_at(step), code=75)
        assert saved(run)[-1] == step
    train(run, settings)
    assert result(run) == result(tmp_path / "whole")


def test_the_schedule_goes_on_where_it_was(run):
    settings = "train.steps=100 optimizer.lr=1e-3 optimizer.warmup_steps=0 train.log_every=10 model.num_hidden_layers=1"
    settings += " model.num_nextn_predict_layers=0"
    rates = []
    train(run, settings, signal_at(30), code=75)
    train(run, settings, signal_at(50), before(Trainer, "step", lambda self, _: rates.append(self.lr.item())), code=75)
    assert len(rates) == 20 and rates[-1] == pytest.approx(5.5e-4) == rows(run)[-1]["lr"]


def test_a_resume_replaces_every_value(calm, killed):
    def spoil(checkpoints):
        for piece in checkpoints.trainer.pieces():
            piece.data.fill_(torch.nan)
        checkpoints.trainer.restore({"updates": torch.nan, "mean_grad_norm": torch.nan})

    assert "at step 8" in train(killed, "", before(CheckpointManager, "resume", spoil))
    assert result(killed) == result(calm)
    assert not list(killed.glob("checkpoints/partial-*"))


def test_each_step_is_logged_once_after_torn_writes(calm, killed):
    for name in ("metrics.jsonl", "journal.jsonl"):
        with (killed / name).open("ab") as file:
            file.write(b'\0\0\0\n{"step": 1')
    train(killed)
    assert rows(killed) == rows(calm)
    assert json.loads((killed / "journal.jsonl").read_bytes().splitlines()[-3])["event"] == "start"
    scalars = EventAccumulator(str(killed)).Reload().Scalars("loss")
    assert [(x.step, x.value) for x in scalars] == [(row["step"], pytest.approx(row["loss"])) for row in rows(calm)]


def test_tensorboard_forgets_the_steps_that_a_rewind_takes_back_and_leaves_no_thread(tmp_path, monkeypatch):
    # Event files of the same second are told apart by a counter, which as text would sort 10 before 9.
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(0))
    threads, log = set(threading.enumerate()), MetricsLog(tmp_path, True, lambda _: None)
    for start, losses in ((0, [5, 4, 3]), (1, [2])):
        log.rewind(start)
        for step, loss in enumerate(losses, start + 1):
            log.write({"step": step, "mtp_loss": [loss]})
    log.close()
    assert set(threading.enumerate()) <= threads
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("mtp_loss/1")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(1, 5), (2, 2)]


def test_a_crash_before_the_first_checkpoint_starts_again(calm, run):
    text = train(run, "model.hidden_size=8", at_step(1, crash), code=1)  # nothing is logged, so anything may change
    assert "fell off the bus" in text and "Traceback" in text
    train(run, "", at_step(3, crash), code=1)
    assert "run.seed: was 0, now 1" in train(run, "run.seed=1", code=2)
    assert "data.path: was" in train(run, "data.path=null", code=2)
    train(run)
    assert result(run)[:2] == result(calm)[:2]


@pytest.mark.parametrize("name", ["rank-00000.safetensors", "index.json", "config.yaml", "tokenizer.model"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(calm, finished, name):
    damage(finished, 12, name)
    text = train(finished)
    assert f"step-00000012 is damaged: {name}" in text and "at step 8" in text
    assert len(list(finished.glob("checkpoints/damaged-step-00000012-*"))) == len(events(finished, "damaged")) == 1
    assert result(finished) == result(calm)


def test_loading_a_model_notices_damage(finished):
    file = finished / "checkpoints" / "step-00000012" / "rank-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-100_000].ljust(file.stat().st_size, b"\0"))
    with pytest.raises(UserError, match=r"is damaged: rank-00000\.safetensors"):
        megatrain.load(finished)


def test_a_run_whose_checkpoints_do_not_load_never_starts_afresh(finished):
    damage(finished, 4, "index.json")
    damage(finished, 8)
    damage(finished, 12)
    was = contents(finished)
    for _ in range(2):
        assert train(finished, code=2).count("is damaged") == 3
    assert contents(finished) == was
    shutil.rmtree(finished / "checkpoints")
    assert "they are gone" in train(finished, code=2)


def test_a_full_disk_ends_the_run_and_keeps_the_last_checkpoint(calm, killed):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    text = train(killed, "checkpoint.every=1 checkpoint.keep=1", before(writer, "write_index", fill), code=1)
    assert "cannot save step 9" in text and "No space left" in text and "Traceback" not in text
    assert saved(killed) == [4, 8]
    train(killed)
    assert result(killed) == result(calm)


def test_free_space_is_checked_before_the_first_step(calm, run):
    size = sum(map(len, result(calm)[1].values()))

    def room(checkpoints):
        return lambda patch: patch(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(checkpoints * size)))

    assert "4 at once" in train(run, "", room(3.9), code=2)
    assert not (run / "metrics.jsonl").exists()
    text = train(run, "checkpoint.keep=1 checkpoint.every_minutes=0 checkpoint.milestone_every=3", room(3.9))
    assert "room for 1 of the 4 milestones" in text


def test_saving_by_steps_and_minutes_and_milestones(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_PROGRESS_FILE", str(tmp_path / "progress"))
    train(run, "checkpoint.every=2 checkpoint.milestone_every=5")
    assert [event["step"] for event in events(run, "saved")] == [2, 4, 5, 6, 8, 10, 12]
    assert saved(run) == [5, 10, 12]
    a_long_step = at_step(14, lambda _: monkeypatch.setattr(writer.CheckpointWriter, "idle_seconds", lambda _: 61))
    train(run, "train.steps=16 checkpoint.every_minutes=1 checkpoint.keep=1", a_long_step)
    assert [event["step"] for event in events(run, "saved")][7:] == [14, 15, 16]
    assert saved(run) == [5, 10, 12, 15, 16] and (tmp_path / "progress").read_text() == "16\n"


def test_a_moved_run_resumes_from_its_own_config(calm, killed):
    moved = killed.rename(killed.with_name("moved here"))
    was = contents(calm)
    assert command("train", moved / "config.yaml").code == 0
    assert result(moved) == result(calm) and contents(calm) == was
    repeated = moved.with_name("repeated")
    assert command("train", moved / "config.yaml", f"run.dir={repeated}").code == 0
    assert result(repeated) == result(calm)


def test_a_resume_does_not_need_the_source_of_init_from(finished, tmp_path):
    settings = f"train.init_from={finished} train.steps=4 model.hidden_size=64"
    train(tmp_path / "whole", settings)
    train(tmp_path / "parts", settings, at_step(3, crash), code=1)
    ids = torch.tensor([sample["tokens"] for sample in batch_at(tmp_path / "whole", 1)])
    loss = torch.nn.functional.cross_entropy(megatrain.load(finished)(ids[:, :-1]).logits.mT, ids[:, 1:]).item()
    shutil.rmtree(finished)
    assert "at step 1" in train(tmp_path / "parts", settings)
    assert result(tmp_path / "parts") == result(tmp_path / "whole")
    assert rows(tmp_path / "whole")[0]["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 75), (signal.SIGUSR1, 75), (signal.SIGINT, 130)])
def test_a_signal_saves_within_two_steps(run, number, code):
    text = train(run, "train.log_every=100", signal_at(2, number), signal_at(3, signal.SIGTERM), code=code)
    assert saved(run) == [3] and "same command to resume" in text


def test_the_stop_file_and_the_time_limit(calm, run):
    train(run, "", at_step(2, lambda _: (run / "STOP").touch()))
    assert saved(run) == [2] and not (run / "STOP").exists()
    train(run, "run.time_limit_minutes=1e-9", code=75)
    assert [(event["step"], event["reason"]) for event in events(run, "stopped")] == [
        (2, "the stop file"),
        (2, "the time limit"),
    ]
    train(run, "run.time_limit_minutes=60", signal_at(12))  # a run that is finished wants no restart
    assert result(run)[:2] == result(calm)[:2]


def test_the_next_batch_is_read_ahead_and_once(run):
    read = []
    train(run, "train.steps=3", before(Corpus, "train_samples", lambda _, samples: read.append(samples)))
    assert read[:3] == [range(4), range(4, 8), range(8, 12)] and read[3:] in ([], [range(12, 16)])


def test_running_out_of_memory_names_keys(run):
    text = train(run, "", at_step(1, lambda _: torch.empty(1 << 60, dtype=torch.uint8)), code=1)
    assert "train.micro_batch_size" in text and "train.recompute" in text and "Traceback" not in text


def test_a_model_that_cannot_fit_is_refused_before_any_data_is_prepared(run):
    refused = train(run, "model.vocab_size=1e12 data.path=null", before(setup, "open_corpus", crash), code=2)
    assert "GB" in refused


def test_a_profile_has_three_steps(run):
    train(run, "train.steps=5 train.profile=true")
    trace = json.loads((run / "profile" / "rank-00000.json").read_text())["traceEvents"]
    assert {event["name"] for event in trace if "ProfilerStep" in event["name"]} == {
        f"ProfilerStep#{n}" for n in (2, 3, 4)
    }
