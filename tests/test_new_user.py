"""The README's path from text to transformers, with a built wheel, outside the checkout."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import megatrain
from tests.launch.jobs import environment, free_port, losses, started, wait_for
from tests.manual import ROOT, shortened, steps_of, write_texts

STEPS = 12


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("megatrain", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, source], check=True)
    shutil.rmtree(source)
    return site


def shell(site, folder):
    env = environment(folder, PYTHONPATH=site, PET_MASTER_PORT=free_port())
    return env | {"PATH": f"{site / 'bin'}:{env['PATH']}"}


def run(command, site, folder):
    done = subprocess.run(command, shell=True, cwd=folder, env=shell(site, folder), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_has_every_file_and_trains_with_no_arguments_but_a_length(site, tmp_path):
    def files(root):
        return {path.relative_to(root) for path in (root / "megatrain").rglob("*.*") if path.suffix != ".pyc"}

    assert files(ROOT) <= files(site)
    assert run("python -c 'import megatrain.presets as p; print(p.__file__)'", site, tmp_path).startswith(str(site))
    log = run("megatrain train train.steps=2 train.validation_sequences=2", site, tmp_path)
    assert "emulat" in log and "sample:" in log and "\x1b[" not in log
    assert list(losses(tmp_path / "runs/tiny")) == [1, 2]


def test_the_readmes_path_with_a_kill_on_the_way(site, tmp_path, monkeypatch, capsys):
    write_texts(tmp_path)
    *commands, (_, python) = steps_of(ROOT / "README.md")
    keys = {"train__steps": STEPS, "train__log_every": 1, "checkpoint__every": 2, "train__validation_sequences": 8}
    prepare, plan, on_four, on_two, tune, score, generate, report, export = (shortened(c, **keys) for _, c in commands)
    assert "20 documents" in run(prepare, site, tmp_path)
    assert "torchrun --standalone --nproc-per-node 4" in run(plan, site, tmp_path)

    mine = tmp_path / "runs/mine"
    with started(["bash", "-c", on_four], tmp_path, shell(site, tmp_path)) as job:
        wait_for(lambda: job.poll() is not None or (mine / "checkpoints/step-00000002").exists())
        assert job.poll() is None
        for process in [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert job.wait() == -signal.SIGKILL
    before = losses(mine)
    assert "resumed runs/mine at step" in run(on_two, site, tmp_path)
    after = losses(mine)
    assert list(after) == list(range(1, STEPS + 1)) and after[STEPS] < after[1]
    assert before == pytest.approx({step: after[step] for step in before}, rel=2**-8)

    assert "fp4_qat" in run(tune, site, tmp_path)
    assert losses(tmp_path / "runs/fp4")[1] < after[1]
    scores = json.loads(run(f"{score} --json --max-sequences 8", site, tmp_path))
    last = json.loads((tmp_path / "runs/fp4/metrics.jsonl").read_text().splitlines()[-1])
    assert scores["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    assert run(generate, site, tmp_path).startswith("Once upon")
    summaries = json.loads(run(f"{report} --json", site, tmp_path))["runs"]
    assert [(found["state"], found["restarts"]) for found in summaries] == [("finished", 1), ("finished", 0)]
    assert "FP8 underflow by layer" in (tmp_path / "report.html").read_text()
    run(export, site, tmp_path)

    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(python, names := {})
    assert capsys.readouterr().out.startswith("Once upon") and names["model"].config.model_type == "deepseek_v3"
    ids = names["tokenizer"](Path("my-texts/0.txt").read_text()[:200], return_tensors="pt").input_ids
    with torch.no_grad():
        theirs, ours = names["model"](ids).logits.float(), megatrain.load("runs/fp4")(ids).logits.float()
    # Only ours rounds activations to FP8. Other weights would be about √2 away.
    assert (theirs - ours).norm() / ours.norm() < 0.2
