import json
import math
import random
import subprocess
import sys
from fractions import Fraction
from importlib import import_module
from pathlib import Path

import pytest
import torch

from benchmarks.chaos import MODEL
from tests.model.reference import random_model
from tests.small import relative_error, samples_of, small_config

STUDIES = Path(__file__).parents[2] / "benchmarks" / "studies"


@pytest.fixture
def rules(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    return import_module("fp8_rules")


def test_the_accumulator_follows_its_description_in_exact_arithmetic(rules):
    def cut(x, largest):
        unit = Fraction(2) ** (math.floor(math.log2(largest)) - 13) if largest else 1
        return math.trunc(x / unit) * unit

    def dot(a, b):
        total = 0
        for start in range(0, len(a), 32):
            terms = [total, *(Fraction(x * y) for x, y in zip(a[start : start + 32], b[start:], strict=False))]
            total = sum(cut(term, max(map(abs, terms))) for term in terms)
            total = cut(total, abs(total))
        return total

    draw = random.Random(0)
    a, b = ([draw.randint(-5, 15) * 2.0 ** draw.randint(-8, 3) for _ in range(300)] for _ in range(2))
    left, right = torch.tensor([a]).double(), torch.tensor([b]).double()
    assert rules.accumulate(left, right, 4096).item() == dot(a, b) != (left @ right.T).item()
    assert rules.accumulate(left, right, 128).item() == sum(dot(a[i : i + 128], b[i:]) for i in (0, 128, 256))


def test_a_delayed_scale_clips_what_has_grown(rules):
    history = [torch.tensor([[448.0, 1.0]]), torch.tensor([[1024.0, 1.0]])]
    assert rules.Scheme(delayed=True).round(history, "input").tolist() == [[448, 1]]
    assert rules.Scheme().round(history, "input").tolist() == [[1024, 1]]


def test_the_studys_plain_layers_give_the_models_own_gradient(rules):
    config = small_config()
    model, samples = random_model(config), samples_of(config)
    expected = rules.step(model, samples)[2]
    model.precision.layers = rules.PlainLayers(lambda x, weight, _: x @ weight.T)
    assert relative_error(rules.step(model, samples)[2], expected) < 1e-5


def test_every_study_runs_on_a_very_small_model(tmp_path):
    keys = [*MODEL.split(), "data.seq_len=128", "data.validation_tokens=300", "train.steps=5"]
    keys = {key.partition("=")[0]: key for key in [*keys, "checkpoint.milestone_every=1"]}.values()
    options = ["--dir", tmp_path, "--text", json.decoder.__file__, "--seeds", "1", "--jobs", "1"]
    tables = {"fp8": 4, "fp4": 5, "mtp": 3 + 4, "fp8_rules": 13 + 7, "balance": 2, "engram": 2, "plot": 0}
    assert {path.stem for path in STUDIES.glob("*.py")} == {*tables, "runs", "muon"}
    for name, rows in tables.items():
        out = subprocess.check_output([sys.executable, STUDIES / f"{name}.py", *keys, *options], text=True)
        assert out.count("|\n") - 2 * out.count("--- |\n") == rows and "nan" not in out, out
    late, whole = ((tmp_path / f"{arm}-0" / "metrics.jsonl").read_text().splitlines() for arm in ("fp4-late", "fp8"))
    assert late[:4] == whole[:4] and json.loads(late[4])["loss"] != json.loads(whole[4])["loss"]
    assert (tmp_path / "studies.png").stat().st_size > 10_000
