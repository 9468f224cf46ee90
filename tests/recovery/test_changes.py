import errno
import fcntl
import shutil
import subprocess
import sys

import pytest

from benchmarks.chaos import DATA
from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.recovery import run_lock as lock
from tests.recovery.runs import arguments, before, contents, events, rows, saved, train


@pytest.mark.parametrize(
    ("setting", "difference"),
    [
        ("model.hidden_size=32", "model.hidden_size: was 16, now 32"),
        ("model.vocab_size=400", "model.vocab_size: was 320, now 400"),
        ("model.rope_parameters.rope_theta=5", "rope_theta: was 10000.0, now 5.0"),
        ("run.seed=1", "run.seed: was 0, now 1"),
        ("data.seq_len=16", "data.seq_len: was 32, now 16"),
        ("data.mask_documents=true", "data.mask_documents: was False, now True"),
        ("data.validation_tokens=900", "held-out documents: was"),
        ("train.freeze_trunk=true", "train.freeze_trunk: was False, now True"),
        ("train.init_from=elsewhere", "train.init_from: was None, now elsewhere"),
        ("train.steps=7", "is at step 8, past train.steps=7"),
    ],
)
def test_another_run_is_refused_with_the_difference(killed, setting, difference):
    was = contents(killed)
    assert difference in train(killed, f"{setting} run.allow_changes=true", code=2)
    assert contents(killed) == was


def test_other_data_and_another_tokenizer_are_refused(killed, tmp_path):
    (tmp_path / "other.txt").write_text("some other words " * 300)
    assert "data.path contents: was" in train(killed, f"data.path={tmp_path / 'other.txt'}", code=2)
    other = shutil.copytree(DATA, tmp_path / "tokenizer")
    (other / "tokenizer_config.json").write_text('{"eos_token": "<unk>"}')
    assert "tokenizer" in train(killed, f"data.tokenizer={other}", code=2)


@pytest.mark.parametrize("setting", ["optimizer.lr=0.001", "optimizer.moments=bf16", "precision.recipe=bf16"])
def test_a_change_to_what_is_learnt_needs_permission(killed, setting):
    key, value = setting.split("=")
    assert f"now {value}" in train(killed, setting, code=2)
    train(killed, f"{setting} run.allow_changes=true")
    assert str(events(killed, "start")[-1]["changes"][key][1]) == value
    assert not load_config([str(killed / "config.yaml")]).run.allow_changes


def test_a_new_batch_size_goes_on_from_the_next_sample(killed):
    train(killed, "train.global_batch_size=8 run.allow_changes=true")
    assert [row["tokens"] // 32 for row in rows(killed)[7:]] == [32, 40, 48, 56, 64]


def test_a_finished_run_stays_as_it_is_until_it_is_extended(calm, finished, tmp_path):
    was = contents(finished)
    assert "is finished" in train(finished)
    assert "finished run" in train(finished, "optimizer.lr=1 run.allow_changes=true", code=2)
    assert contents(finished) == was
    moved = shutil.copytree(DATA, tmp_path / "data")
    assert "train.steps: was 12, now 15" in train(finished, f"train.steps=15 train.log_every=2 data.path={moved}")
    assert rows(finished)[:12] == rows(calm) and [row["step"] for row in rows(finished)[12:]] == [14, 15]
    assert {"train.steps", "train.log_every", "data.path"} <= events(finished, "start")[-1]["changes"].keys()


def test_a_folder_that_is_not_a_run_is_left_alone(run):
    run.mkdir()
    (run / "config.yaml").write_text("mine")
    assert "holds config.yaml" in train(run, code=2)
    assert "not a writable folder" in train(run / "config.yaml" / "below", code=2)
    (run / "config.yaml").rename(run / "train.log")
    train(run, "train.steps=1")


def test_a_refusal_imports_no_torch(killed):
    program = "import sys, megatrain.cli as c\ntry: c.main()\nfinally: assert 'torch' not in sys.modules"
    words = arguments(killed, "data.validation_tokens=900")
    ended = subprocess.run([sys.executable, "-c", program, "train", *words], capture_output=True, text=True)
    assert ended.returncode == 2 and ended.stderr.startswith("error: "), ended.stderr


HOLD = """
import sys, pathlib, megatrain.recovery.run_lock as lock
lock.BEAT = float(sys.argv[2])
with lock.lock_run(pathlib.Path(sys.argv[1]), print):
    print("locked", flush=True)
    input()
"""


@pytest.fixture
def hold(run, monkeypatch):
    monkeypatch.setattr(lock, "BEAT", 0.02)
    holders = []

    def start(beat):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders.append(subprocess.Popen([sys.executable, "-c", HOLD, run, str(beat)], **pipes))
        assert holders[-1].stdout.readline() == b"locked\n"
        return holders[-1]

    yield start
    for holder in holders:
        holder.kill()
        holder.communicate()


def no_locks(*_):
    raise OSError(errno.ENOSYS, "this file system has no locks")


@pytest.mark.parametrize("faults", [[], [before(fcntl, "flock", no_locks)]])
def test_a_live_job_keeps_the_folder_and_a_dead_one_does_not(run, hold, faults, monkeypatch):
    holder = hold(0.02)
    assert f"process {holder.pid} on " in train(run, "train.steps=1", *faults, code=2)
    holder.kill()
    holder.wait()
    monkeypatch.setattr(lock, "STALE", 0.1)
    train(run, "train.steps=1", *faults)
    assert saved(run) == [1]


def test_a_job_whose_lock_does_not_reach_this_node_is_known_by_its_heartbeat(run, monkeypatch):
    run.mkdir()
    (run / ".lock").write_text("process 7 on other-node\n1.0")
    monkeypatch.setattr(lock.time, "sleep", lambda _: (run / ".lock").write_text("process 7 on other-node\n1.5"))
    with pytest.raises(UserError, match="process 7 on other-node is training"), lock.lock_run(run, print):
        pass
    with lock.lock_run(run, print):  # the file is still now, so that job has died
        assert lock.has_heartbeat(run)
    assert not lock.has_heartbeat(run)


def test_a_lock_without_signs_of_life_is_waited_for(run, hold, monkeypatch):
    holder = hold(100)
    monkeypatch.setattr(lock, "STALE", 0.2)
    with lock.lock_run(run, say=lambda _: holder.kill()):
        assert holder.wait() == -9
