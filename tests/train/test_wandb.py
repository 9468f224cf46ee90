"""The real client, offline. Its log is read back from the file that `wandb sync` would upload."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.launch.jobs import ROOT, free_port
from tests.recovery.runs import arguments, rows, saved, train

BLOCK = 1 << 15


def records(file):
    """LevelDB's log format: fragments with a header of 7 bytes, in blocks. Kinds 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while (at := at + (-at % BLOCK if -at % BLOCK < 7 else 0)) < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def start(run, settings, program=("-m", "megatrain"), code=0, **variables):
    """With no account, and no server but a closed port of this machine."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")} | variables
    env |= {"HOME": str(run.parent), "WANDB_ERROR_REPORTING": "false"}
    env["WANDB_BASE_URL"] = f"http://127.0.0.1:{free_port()}"
    command = [sys.executable, *program, "train", *arguments(run, f"run.wandb_project=trial {settings}")]
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout


def test_every_start_adds_its_rows_to_one_run_even_without_an_account(tmp_path):
    run = tmp_path / "run"
    assert "warning" not in start(run, "train.steps=3", WANDB_MODE="offline")
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))
    assert "W&B logs offline" in start(run, "train.steps=5 run.allow_changes=true")
    start(copy, "train.steps=4", WANDB_MODE="offline")
    logged = [record for file in sorted(run.glob("wandb/offline-run-*/*.wandb")) for record in records(file)]
    starts = [record.run for record in logged if record.HasField("run")]
    assert len(starts) == 2 and len({(found.run_id, found.project, found.display_name) for found in starts}) == 1
    assert (starts[0].project, starts[0].display_name) == ("trial", "run")
    assert not list(copy.glob(f"wandb/*{starts[0].run_id}")) and list(copy.glob("wandb/offline-run-*"))
    config = {item.key: json.loads(item.value_json) for item in starts[0].config.update}
    assert config["precision"]["recipe"] == "fp32"
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
        if record.HasField("history")
    ]
    wanted = [(row["step"], row["loss"], row["mtp_loss"][0]) for row in rows(run)]
    assert [(row["step"], row["loss"], row["mtp_loss/1"]) for row in history] == wanted
    assert not {"output", "output_raw"} & {record.WhichOneof("record_type") for record in logged}


PREEMPTED = """
import psutil
from tests.recovery.runs import at_step, main

def signal_all(_):
    (helper,) = (child for child in psutil.Process().children() if "wandb" in child.name())
    helper.terminate()
    helper.wait()
    psutil.Process().terminate()

at_step(5, signal_all)(setattr)
main()
"""


def test_a_signal_to_every_process_still_saves(tmp_path):
    out = start(run := tmp_path / "run", "", ("-c", PREEMPTED), 75, WANDB_MODE="offline", PYTHONPATH=str(ROOT))
    assert out.count("W&B has failed") == 1 and saved(run) == [5]


@pytest.mark.parametrize(("name", "named"), [("trial", "megatrain[wandb]"), ("team/trial", "run.wandb_project")])
def test_a_missing_package_or_an_impossible_name_is_refused_at_once(name, named, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.train.wandb_log.metadata.distributions", lambda name: iter(()))
    assert named in train(tmp_path / "run", f"run.wandb_project={name}", code=2)
    assert not (tmp_path / "run").exists()
