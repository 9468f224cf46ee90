"""`plan` works on the config that `train` would run."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from megatrain.config import load_config
from megatrain.config.layout import resolve_layout
from megatrain.plan import speed
from megatrain.plan.devices import find_device
from megatrain.plan.job import Job
from megatrain.plan.rates import assumed_rates
from tests.plan.commands import run

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def published(tmp_path):
    """What DeepSeek-V3's config.json leaves out is transformers' default, which is that model."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"}, indent="\t"))
    shutil.copy(tmp_path / "config.json", tmp_path / "v3.json")
    (tmp_path / "my.yaml").write_text("base: v3.json\n")
    return tmp_path


@pytest.mark.parametrize("form", ["{}", "{}/config.json", "{}/v3.json", "{}/my.yaml", "train.init_from={}"])
def test_a_published_config_gives_the_shape(capsys, published, form):
    held = "parallel.pp=1 parallel.tp=1 parallel.ep=8 train.recompute=none"
    assert run(capsys, f"plan {form.format(published)} {held} --gpus 8 --json")["parameters"] == 671_026_404_352


@pytest.mark.parametrize("keys", ["data.path={}", "data.tokenizer={}", "data.path={}/shard-00000", ""])
def test_a_vocabulary_that_train_would_refuse_is_refused(capsys, keys):
    line = f"plan model.vocab_size=100 {keys.format(FIXTURES / 'data-v1')} --gpus 1"
    assert "model.vocab_size" in run(capsys, line, code=2)


def test_a_run_is_planned_as_it_would_resume_and_is_not_in_the_way_of_another(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run-v1", "runs/tiny")
    for words in ("runs/tiny", "run.dir=runs/tiny", "train.resume_from=runs/tiny run.dir=new train.steps=11"):
        assert run(capsys, f"plan {words} --gpus 1 --json")["parameters"] == 1408
    assert "holds another run" in run(capsys, "plan run.dir=runs/tiny model.hidden_size=8 --gpus 1", code=2)
    plan = run(capsys, "plan --gpus 1 --json")
    assert plan["parameters"] > 3e6 and "runs/tiny holds another run" in plan["assumptions"][0]


def test_resolving_imports_no_torch():
    program = "import sys, megatrain.cli as c\ntry: c.main()\nfinally: assert 'torch' not in sys.modules"
    keys = [f"train.init_from={FIXTURES / 'run-v1'}", f"data.tokenizer={FIXTURES / 'data-v1'}"]
    subprocess.run([sys.executable, "-c", program, "plan", *keys, "--gpus", "1"], check=True, capture_output=True)


@pytest.mark.parametrize(("steps", "every"), [(1, 1), (7, 3), (1500, 1), (3001, 2), (9000, 2)])
def test_the_time_of_a_ramp_is_the_sum_of_its_steps(steps, every):
    ramp = f"train.batch_ramp={{start: 1, increment: 1, every: {every}}}"
    config = load_config([ramp, "train.global_batch_size=2000", f"train.steps={steps}", "model.vocab_size=400"])
    job, rates = Job.of(config, resolve_layout(config, 1)), assumed_rates(find_device("h100"), config.precision.formats)
    sizes = [len(config.train.samples(step)) for step in range(1, steps + 1)]
    seconds = {size: speed.step_time(replace(job, batch_size=size), rates).seconds for size in set(sizes)}
    assert speed.run_seconds(job, rates) == pytest.approx(sum(seconds[size] for size in sizes), rel=1e-3)


def test_a_ramp_of_a_billion_sizes_is_planned(capsys):
    keys = "train.global_batch_size=8e9 train.steps=2e8 'train.batch_ramp={start: 8, increment: 8, every: 1}'"
    assert run(capsys, f"plan {keys} --gpus 2 --top 1 --json")["tokens"] == 8 * 128 * (2 * 10**8 + 1) * 10**8
