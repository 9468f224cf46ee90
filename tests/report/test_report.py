import json
import os
import re
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain.report import plots
from megatrain.report.runs import read_run
from tests.infer.models import refusal, result
from tests.recovery.runs import at_step, bad_samples, contents, rows, signal_at, train


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = Counter(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("calm"), "train.validate_every=4")
    return folder


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """In FP8. It skips steps 3, 6 and 7, rolls back to step 4, and is stopped once."""
    folder, keys = tmp_path_factory.mktemp("troubled"), "precision.recipe=fp8 checkpoint.every=4 recovery.patience=2"
    train(folder, f"{keys} train.validate_every=4", bad_samples({8, 20, 24}), signal_at(9), code=75)
    train(folder, f"{keys} train.validate_every=4")
    return folder


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure, in the page's order."""
    found, svg = [], plots._svg
    monkeypatch.setattr(plots, "_svg", lambda axes: found.append(axes) or svg(axes))
    return found


def titled(drawn, out):
    """The last figure of each title."""
    return dict(zip(re.findall("<figcaption>(.*?)</figcaption>", out.read_text()), drawn, strict=True))


def test_the_figures_show_what_the_logs_hold(calm, troubled, tmp_path, capsys, drawn):
    first, second = result(capsys, "report", calm, troubled, "--out", out := tmp_path / "new" / "page.html")["runs"]
    figures, logged = titled(drawn, out), rows(troubled)
    assert (first["restarts"], first["skipped_steps"], first["rollbacks"], first["state"]) == (0, 0, 0, "finished")
    assert (second["restarts"], second["skipped_steps"], second["rollbacks"]) == (1, 3, 1)
    assert (second["step"], second["val_loss"]) == (12, logged[-1]["val_loss"])

    def shown(title, line):
        return figures[title].lines[line].get_ydata()

    for title, key in (("Training loss, next token", "loss"), ("Gradient norm, before clipping", "grad_norm")):
        np.testing.assert_array_equal(shown(title, 0), [row[key] for row in rows(calm)])
        np.testing.assert_array_equal(shown(title, 1), np.array([row[key] for row in logged], float))
    assert np.isnan(shown("Training loss, next token", 1)[2])
    accuracy = [100 * row["mtp_accuracy"][0] for row in logged]
    np.testing.assert_allclose(shown("Training accuracy by MTP depth, %", 3), accuracy, equal_nan=False)
    gap = 100 * (logged[-1]["val_loss"] / rows(calm)[-1]["val_loss"] - 1)
    assert shown("Validation loss over the first run&#x27;s, %", 0)[-1] == pytest.approx(gap)
    marks = [list(line.get_xdata()) for line in figures["Restarts, skipped steps and rollbacks"].lines[-3:]]
    assert marks == [[9], [3, 6, 7], [7]]
    loads = np.array([row["expert_load"] for row in logged[-10:]])
    image = figures["Expert load over the mean, in the last 10 logged steps"].images[0].get_array()
    np.testing.assert_allclose(image, (loads / loads.mean(2, keepdims=True)).mean(0).clip(0.25, 4), equal_nan=False)
    image = figures["FP8 underflow by layer, %"].images[0].get_array()
    np.testing.assert_allclose(
        image[:, -1], np.multiply(logged[-1]["fp8_underflow_by_layer"], 100), atol=1e-9, equal_nan=False
    )
    page = Page(out)
    assert "Throughput, tokens/s" in page.texts and any("step 3 is skipped: layers.1" in text for text in page.texts)
    differing = page.texts[page.texts.index("Settings that differ") : page.texts.index("All settings")]
    assert "precision.recipe" in differing and "optimizer.lr" not in differing


def test_the_page_needs_nothing_else_and_names_stay_text(calm, tmp_path, capsys):
    name = """<script>alert("x")&amp; $body $x_$ {0} é"""
    run = shutil.copytree(calm, tmp_path / name)
    with (run / "journal.jsonl").open("a") as journal:
        print(json.dumps({"event": "damaged", "step": 4, "message": "<img src=x>"}), file=journal)
    result(capsys, "report", run, "--out", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert str(run) in page.texts and "<img src=x>" in page.texts
    assert not {"script", "img", "link"} & page.tags.keys() and page.tags["svg"] > 10
    assert page.links and all(link.startswith(("#", "data:")) for link in page.links)


def test_a_live_run_is_reported_and_left_alone(calm, tmp_path, capsys):
    run, seen = tmp_path / "run", []

    def settled_contents():
        """The run's own thread may still be appending to TensorBoard's file."""
        return {path: None if "tfevents" in path.name else data for path, data in contents(run).items()}

    def look(_):
        from megatrain.report.page import summarise, write_page

        before = settled_contents()
        write_page([found := read_run(run)], tmp_path / "page.html")
        seen.append(summarise(found))
        assert settled_contents() == before

    train(run, "train.validate_every=4 checkpoint.keep_best=false", at_step(1, look), at_step(6, look))
    assert [(found["state"], found["step"]) for found in seen] == [("running", None), ("running", 5)]
    assert rows(run) == rows(calm)


@settings(max_examples=25)
@given(cut=st.floats(0, 1), start=st.sampled_from([b"", b"\xef\xbb\xbf"]), end=st.sampled_from([b"\n", b"\r\n\r\n"]))
def test_a_log_cut_anywhere_gives_its_whole_rows(calm, tmp_path_factory, cut, start, end):
    text = (calm / "metrics.jsonl").read_bytes()
    lines = text.splitlines()
    text, folder = text[: int(cut * len(text))], tmp_path_factory.mktemp("cut")
    (folder / "metrics.jsonl").write_bytes(start + text.replace(b"\n", end))
    run, whole = read_run(folder), sum(line in text for line in lines)
    assert (run.last("step") or 0, run.state) == (whole, "not running")
    assert run.last("loss") == (rows(calm)[whole - 1]["loss"] if whole else None)


def write_rows(folder, logged):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logged))
    return folder


def test_a_long_run_gives_a_small_page_that_keeps_its_one_spike(tmp_path, capsys, drawn):
    logged = [
        {"step": step, "grad_norm": 900 if step == 12345 else 1, "loss": float("nan")} for step in range(1, 20001)
    ]
    result(capsys, "report", write_rows(tmp_path / "run", logged), "--out", out := tmp_path / "page.html")
    figures = titled(drawn, out)
    assert figures["Gradient norm, before clipping"].dataLim.y1 == 900 and out.stat().st_size < 100_000
    assert "Training loss, next token" not in figures


def test_runs_with_unequal_steps_are_compared_by_tokens(tmp_path, capsys, drawn):
    logs = [
        [{"step": step, "tokens": 10 * step**power, "val_loss": 9 - step} for step in (1, 2, 3)] for power in (1, 2)
    ]
    runs = [write_rows(tmp_path / str(number), logged) for number, logged in enumerate(logs)]
    result(capsys, "report", *runs, "--out", out := tmp_path / "page.html")
    figures = titled(drawn, out)
    assert [list(line.get_xdata()) for line in figures["Validation loss"].lines] == [[10, 20, 30], [10, 40, 90]]
    (gap,) = figures["Validation loss over the first run&#x27;s, %"].lines
    assert list(gap.get_xdata()) == [10]


def test_any_layers_auxiliary_loss_gets_a_figure(tmp_path, capsys, drawn):
    logged = [{"step": step, "loss": 5, "balance_loss": 1, "gate_entropy_loss": 1 / step} for step in (1, 2, 4)]
    result(capsys, "report", write_rows(tmp_path / "run", logged), "--out", out := tmp_path / "page.html")
    figures = titled(drawn, out)
    assert list(figures["Gate entropy loss"].lines[0].get_ydata()) == [1, 0.5, 0.25]
    assert "Balance loss" not in figures


def test_a_run_that_release_0_1_began_with_fewer_counted_layers_opens(tmp_path):
    lists = {1: [0.5], 2: [0.1, None, 0.3], 3: [0.2, None, 0.4]}
    logged = [{"step": step, "loss": 9 - step, "fp8_underflow_by_layer": shares} for step, shares in lists.items()]
    series = read_run(write_rows(tmp_path / "run", logged)).series
    assert series["loss"].values.tolist() == [[8], [7], [6]]
    assert series["fp8_underflow_by_layer"].steps.tolist() == [2, 3]


def test_mistakes_are_named_and_no_other_file_is_replaced(calm, tmp_path, capsys):
    run, out = shutil.copytree(calm, tmp_path / "run"), tmp_path / "page.html"
    before = contents(tmp_path)
    assert "does not exist" in refusal(capsys, "report", run, tmp_path / "typo", "--out", out)
    assert f"such as {run}" in refusal(capsys, "report", tmp_path, "--out", out)
    assert "is not a report" in refusal(capsys, "report", run, "--out", run / "metrics.jsonl")
    os.mkfifo(tmp_path / "pipe")
    assert all(
        "is not a report" in refusal(capsys, "report", run, "--out", other) for other in (run, tmp_path / "pipe")
    )
    assert "at most 100" in refusal(capsys, "report", *range(101))
    assert contents(tmp_path) == before
    for _ in range(2):
        assert Path(result(capsys, "report", run, "--out", out)["out"]) == out
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join([*lines[:2], lines[2][:30] + "\n", *lines[3:]]))
    assert "metrics.jsonl: line 3" in refusal(capsys, "report", run, "--out", out)
