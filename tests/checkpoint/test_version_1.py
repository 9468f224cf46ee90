"""The fixtures were saved by earlier releases, and are never to be rewritten.

`checkpoint-v1` was saved on two ranks. `run-v1` is a whole run folder of release 0.2, which finished at step 10 after a
rollback and a change of batch size; its `expected.json` has the tokens that each step read.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import megatrain
from megatrain.checkpoint.folder import find_checkpoint, open_checkpoint
from megatrain.checkpoint.identity import run_id
from megatrain.config.loading import to_yaml
from tests.recovery.runs import batch_at, command, rows, saved

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN = FIXTURES / "checkpoint-v1"
EXPECTED = json.loads((RUN / "expected.json").read_text())


def test_it_loads():
    out = megatrain.load(RUN)(torch.tensor([EXPECTED["input_ids"]]))
    assert out.logits[0, -1, :6].tolist() == pytest.approx(EXPECTED["logits"], abs=1e-5)
    assert out.mtp_logits[0][0, -1, :6].tolist() == pytest.approx(EXPECTED["mtp_logits"], abs=1e-5)


def test_it_resumes_to_the_losses_that_it_had_then(tmp_path):
    run, config = shutil.copytree(RUN, tmp_path / "run"), tmp_path / "resume.yaml"
    config.write_text(to_yaml(open_checkpoint(find_checkpoint(run)).config))
    ended = command(
        "train", config, f"run.dir={run}", f"data.path={FIXTURES / 'data-v1'}", "parallel.tp=1", "parallel.ep=1"
    )
    assert ended.code == 0, ended.text
    assert {str(row["step"]): row["loss"] for row in rows(run)} == pytest.approx(EXPECTED["losses"], rel=1e-5)


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "data-v1", "data-v1")
    return Path(shutil.copytree(FIXTURES / "run-v1", "run-v1"))


def extend(run, *keys):
    ended = command("train", f"run.dir={run}", "train.steps=16", "run.allow_changes=true", *keys)
    assert ended.code == 0, ended.text


def id_of(path):
    return run_id(open_checkpoint(find_checkpoint(path)))


def test_what_an_old_run_read_is_known_before_and_after_it_goes_on(old_run):
    read = json.loads((old_run / "expected.json").read_text())["tokens_by_step"]
    assert [len(read[str(step)]) for step in (5, 6)] == [2, 4]
    for _ in range(2):
        assert {step: [sample["tokens"] for sample in batch_at(old_run, step)] for step in read} == read
        extend(old_run)
    assert [sample["source"][-1] for sample in batch_at(old_run, 11)] == ["0", "1", "0", "1"]


def test_an_old_runs_final_best_and_unrecorded_checkpoints_stay(old_run):
    assert saved(old_run) == [6, 8, 10]
    metrics = [row | {"val_loss": 1.0} if row["step"] == 6 else row for row in rows(old_run)]
    (old_run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
    shutil.copytree(RUN / "checkpoints" / "step-00000003", old_run / "checkpoints" / "step-00000003")
    extend(old_run, "checkpoint.keep=1")
    assert saved(old_run) == [3, 6, 10, 16]


def test_an_old_run_keeps_its_id_and_a_copy_gets_its_own(old_run):
    first, copy = id_of(old_run), Path(shutil.copytree(old_run, "copy"))
    assert first == id_of(old_run / "checkpoints" / "step-00000006") != id_of(RUN)
    extend(copy)
    moved = old_run.rename("moved")
    extend(moved)
    assert id_of(moved) == id_of(moved / "checkpoints" / "step-00000010") == first != id_of(copy)


def test_a_copy_of_an_old_runs_config_does_not_take_its_folder(old_run):
    shutil.copy(old_run / "config.yaml", "longer.yaml")
    ended = command("train", "longer.yaml", "train.steps=11")
    assert ended.code == 2 and "set run.dir to a new folder" in ended.text
