"""`megatrain.train`, callbacks and plugins."""

import json
import re
import shutil
import signal
import subprocess
import sys
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import megatrain
from megatrain.config import with_overrides
from megatrain.config.plugins import import_plugins
from megatrain.model.batch import IGNORE
from megatrain.train.callback_runner import CallbackRunner
from tests.manual import ROOT
from tests.ranks import run_ranks
from tests.recovery.runs import arguments, command
from tests.small import assemble, batch, new_trainer, share, small_config, snapshot, worst_error


class Smoothing(megatrain.Callback):
    def token_loss(self, tokens):
        smoothed = F.cross_entropy(tokens.logits(), tokens.targets, reduction="none", label_smoothing=0.5)
        return smoothed + tokens.hidden[:, 0] * tokens.ids / 50 * tokens.step


def gradients_with_the_term(config):
    trainer = new_trainer(config)
    runner = CallbackRunner([Smoothing()], trainer.world)
    trainer.add_loss(runner.loss)
    with runner.during(2):
        trainer.forward_backward(share(trainer))
    runner.add_metrics(config, row := {"step": 2})
    return snapshot(trainer, grads=True), row["smoothing_loss"]


@cache
def by_autograd():
    """The usual gradients, plus those of the term's mean as plain autograd finds them from the model's output."""
    trainer = new_trainer(config := small_config())
    trainer.forward_backward(whole := batch(config))
    usual = assemble(snapshot(trainer, grads=True))
    trainer.engine.weights_changed()
    hidden = trainer.model.run(trainer.model.context(whole)).head_inputs[0]
    ids, targets = whole.ids.flatten(), whole.targets[0].flatten()
    counts = targets != IGNORE
    assert not counts.all()
    logits = hidden @ trainer.model.head.weight.T
    term = F.cross_entropy(logits[counts], targets[counts], label_smoothing=0.5)
    term = term + (hidden[:, 0] * ids)[counts].mean() / 25
    term.backward()
    own = assemble(snapshot(trainer, grads=True))
    return {name: grad + own.get(name, 0) for name, grad in usual.items()}, term.item()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "train.micro_batch_size=2"),
        (8, "parallel.tp=2 parallel.ep=2 parallel.pp=2 parallel.schedule=zero_bubble train.micro_batch_size=1"),
        (4, "parallel.cp=2 parallel.zero_stage=3"),
    ],
)
def test_a_loss_term_has_autograds_gradient_in_every_layout(ranks, layout):
    results = run_ranks(ranks, gradients_with_the_term, with_overrides(small_config(), *layout.split()))
    want, term = by_autograd()
    assert worst_error(assemble(*(grads for grads, _ in results)), want)[0] < 1e-5
    assert [logged for _, logged in results] == pytest.approx([term] * ranks, rel=1e-5)


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_the_examples_numbers_reach_the_metrics_and_the_report(tmp_path):
    run, plugin = tmp_path / "run", f"run.plugins={ROOT / 'examples/callbacks.py'}"
    keys = arguments(run, "train.steps=4 train.log_every=1 train.validate_every=2 train.validation_sequences=2")
    ended = command("train", *keys, plugin)
    assert ended.code == 0 and re.search(r"step 3 .* 0:00:\d\d left", ended.text), ended.text
    assert [row["step"] for row in rows(run) if "copy_accuracy" in row] == [1, 2, 4]
    assert [row["step"] for row in rows(run)] == [1, 2, 3, 4]
    vocabulary = torch.tensor(float(megatrain.load(run).config.vocab))
    assert rows(run)[0]["confidence_penalty_loss"] == pytest.approx(-0.1 * vocabulary.log().item(), rel=0.05)
    assert rows(run)[2]["perplexity"] == pytest.approx(torch.tensor(rows(run)[2]["loss"]).exp().item(), rel=1e-5)
    assert command("report", run, "--out", tmp_path / "page.html").code == 0
    own = (tmp_path / "page.html").read_text().split("<h2>Your metrics</h2>")[1].split("<h2>")[0]
    assert re.findall("<figcaption>(.*?)<", own) == ["perplexity", "copy_accuracy"]
    assert "<figcaption>Confidence penalty loss<" in (tmp_path / "page.html").read_text()


def test_python_and_the_command_train_alike_and_a_resume_needs_its_loss_terms(tmp_path):
    keys = dict(key.split("=", 1) for key in arguments(tmp_path / "python", "train.steps=2"))
    del keys["run.dir"], keys["train.steps"]
    run = megatrain.train("tiny", keys, {"run": {"dir": tmp_path / "python"}}, "train.steps=2")
    assert command("train", *arguments(tmp_path / "command", "train.steps=2")).code == 0
    assert [row["loss"] for row in rows(run)] == [row["loss"] for row in rows(tmp_path / "command")]
    longer = run, {"train.steps": 3, "optimizer.schedule": "cosine"}
    with pytest.raises(ValueError, match=r"loss terms \[\], and this start has \['smoothing_loss'\]"):
        megatrain.train(*longer, callbacks=[Smoothing()])
    megatrain.train(*longer, "run.allow_changes=true", callbacks=[Smoothing()])
    with pytest.raises(ValueError, match=r"loss terms \['smoothing_loss'\], and this start has \[\]"):
        megatrain.train(run, "train.steps=4", "optimizer.schedule=cosine")
    with pytest.raises(ValueError, match=r"loss terms \['smoothing_loss'\], and this start has \[\]"):
        megatrain.train({"train.resume_from": run, "run.dir": tmp_path / "branch", "train.steps": 4})


def callback(**methods):
    return type("Mine", (megatrain.Callback,), methods)()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (Smoothing, ValueError, "is not an instance"),
        (callback(on_step=lambda *_: {}), ValueError, "defines none of"),
        (callback(evaluate=lambda *_: {}), ValueError, "set train.validate_every"),
        (callback(token_loss=lambda _, tokens: tokens.hidden.sum()), ValueError, "one value for each token"),
        (callback(token_loss=lambda _, tokens: tokens.hidden.detach()[:, 0]), ValueError, "with their gradient"),
        (callback(metrics=lambda *_: {"loss": 1}), ValueError, "'loss', which is taken"),
        (callback(metrics=lambda *_: {"mine": [1, 2]}), ValueError, "must be one number"),
        (callback(metrics=lambda *_: 1 / 0), ZeroDivisionError, "division"),
        (callback(metrics=lambda *_: signal.raise_signal(signal.SIGINT) or {}), KeyboardInterrupt, None),
    ],
)
def test_a_callbacks_mistake_is_named(given, error, message, tmp_path):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    with pytest.raises(error, match=message):
        megatrain.train(*arguments(tmp_path, ""), callbacks=[given])
    assert {number: signal.getsignal(number) for number in handlers} == handlers


def test_only_a_plugin_that_the_user_names_is_imported(tmp_path):
    mark, leave_mark = tmp_path / "imported", "open('imported', 'w').close()"
    (tmp_path / "my_layer.py").write_text((ROOT / "examples/gated_convolution.py").read_text() + leave_mark)
    (tmp_path / "no_layer.py").write_text(leave_mark)
    (tmp_path / "mine.yaml").write_text("base: tiny\nrun: {plugins: [my_layer]}\n")
    keys = arguments("run", "train.steps=1 model.layer_types=[gated_convolution] model.convolution_channels=8")
    script = """
import json, os, sys
from tests.recovery.runs import command
os.chdir(sys.argv[1])
for words in json.loads(sys.argv[2]):
    ended = command(*words)
    print(json.dumps([ended.code, ended.text, os.path.exists("imported")]))
"""

    def in_a_new_process(*commands):
        mark.unlink(missing_ok=True)
        line = [sys.executable, "-c", script, tmp_path, json.dumps(commands)]
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(result) for result in done.stdout.splitlines()]

    plain = [*arguments("plain", "train.steps=1"), "run.plugins=no_layer.py"]
    for code, text, _ in in_a_new_process(["train", *plain], ["train", "mine.yaml", *keys]):
        assert code == 0, text
    shutil.copytree(tmp_path / "plain/checkpoints/step-00000001", tmp_path / "downloaded")
    (tmp_path / "on_top.yaml").write_text("base: downloaded/config.yaml\n")
    refused = [
        ["eval", "run"],
        ["export", "run", "--out", "out"],
        ["train", "run"],
        ["train", "run.dir=plain", "train.steps=2"],
        ["train", "downloaded", "run.dir=new"],
        ["train", "downloaded/config.yaml", "run.dir=new"],
        ["train", "on_top.yaml", "run.dir=new"],
        ["train", "train.resume_from=downloaded", "run.dir=new", "train.steps=2"],
    ]
    *results, report, plain_export, export = in_a_new_process(
        *refused,
        ["report", "run"],
        ["export", "plain", "--out", "plain-out"],
        ["export", "run", "--out", "out", "--plugin", "my_layer.py"],
    )
    for words, (code, text, imported) in zip(refused, results, strict=True):
        assert (code, imported) == (2, False) and "imported only if you name" in text, (words, text)
    assert [(code, imported) for code, _, imported in (report, plain_export, export)] == [(0, 0), (0, 0), (0, 1)]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("absent.py", None, "does not exist"),
        ("absent.module", None, "no plugin is named"),
        ("json.py", "", "has the name of another module"),
        ("unlisted.py", "import megatrain\nclass Mine(megatrain.Callback): pass", "callbacks = [Mine()]"),
    ],
)
def test_a_bad_plugin_is_refused(name, source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    if source is not None:
        (tmp_path / name).write_text(source)
    ended = command("train", *arguments("run", f"run.plugins={name}"))
    assert ended.code == 2 and message in ended.text, ended.text


def test_an_installed_plugin_makes_nothing_in_the_working_folder_importable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert import_plugins(["json.decoder"]) == [json.decoder]
    assert str(tmp_path) not in sys.path
