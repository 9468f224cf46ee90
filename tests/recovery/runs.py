"""Runs of a very small model through the command line, and faults to put in their way.

A fault is a function that patches the process. It takes `patch`, which in the test's own process is undone afterwards.
"""

import json
import os
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from inspect import ismodule
from io import StringIO

import pytest
import torch

import megatrain.cli.train
import tests.ranks  # noqa: F401  (it sets up the server that ranks fork from)
from benchmarks.chaos import DATA, MODEL, Job, result
from megatrain.checkpoint.folder import list_checkpoints, step_of
from megatrain.cli import main
from megatrain.config import load_config
from megatrain.recovery.stops import SIGNALS
from megatrain.train.batches import BatchLoader
from megatrain.train.trainer import Trainer

BASE = f"{MODEL} precision.recipe=fp32 train.steps=12 train.validate_every=0 optimizer.warmup_steps=2"


def arguments(run_dir, settings):
    keys = dict(item.split("=", 1) for item in f"{BASE} {settings}".split())
    return [f"{key}={value}" for key, value in ({"run.dir": run_dir, "data.path": DATA} | keys).items()]


@dataclass
class Ended:
    code: object  # for several ranks, a list
    text: str


def command(*words, faults=()):
    handlers, text = {number: signal.getsignal(number) for number in SIGNALS}, StringIO()
    with pytest.MonkeyPatch.context() as patches, redirect_stdout(text), redirect_stderr(text):
        patches.setattr(megatrain.cli.train, "LARGEST_SAMPLED_MODEL", 0)
        _apply(faults, patches.setattr)
        try:
            with pytest.raises(SystemExit) as end:
                main([str(word) for word in words])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return Ended(end.value.code, text.getvalue())


def train(run_dir, settings="", *faults, code=0):
    """In this process. Gives all that it printed."""
    ended = command("train", *arguments(run_dir, settings), faults=faults)
    assert ended.code == code, ended.text
    return ended.text


def resume(run_dir, *keys, faults=(), code=0):
    """Gives only the folder and these keys, as a user does who relies on the run to know the rest."""
    ended = command("train", f"run.dir={run_dir}", *keys, faults=faults)
    assert ended.code == code, ended.text
    return ended.text


def start(ranks, run_dir, settings="", *faults):
    return Job(ranks, arguments(run_dir, settings), run_dir.with_suffix(".log"), partial(_apply, faults, setattr))


def train_on(ranks, run_dir, settings="", *faults, code=0):
    """Every rank must end by itself, with this code."""
    job = start(ranks, run_dir, settings, *faults)
    assert job.end() == [code] * ranks, job.log.read_text()
    return job.log.read_text()


def write_config(path, run_dir=None, settings=""):
    """A config file for the small model, which sets `run.dir` only if one is given."""
    tree = load_config(arguments(run_dir or "unused", settings)).model_dump(mode="json", exclude_defaults=True)
    if run_dir is None:
        del tree["run"]["dir"]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(tree))
    return path


def _apply(faults, patch):
    for fault in faults:
        fault(patch)


def _before(owner, name, action, patch):
    owner = import_module(owner) if isinstance(owner, str) else owner
    original = getattr(owner, name)

    def wrapped(*args, **keywords):
        action(*args)
        return original(*args, **keywords)

    patch(owner, name, wrapped)


def before(owner, name, action):
    """The fault of calling `action` with the arguments of each call of a method, or of a module's function."""
    return partial(_before, owner.__name__ if ismodule(owner) else owner, name, action)


def _at_step(step, rank, action, trainer, now):
    if now == step and trainer.world.rank == rank:
        action(trainer)


def at_step(step, action, rank=0):
    return before(Trainer, "schedule", partial(_at_step, step, rank, action))


def _signal(number, _):
    os.kill(os.getpid(), number)


def signal_at(step, number=signal.SIGTERM, rank=0):
    return at_step(step, partial(_signal, number), rank)


def crash(*_):
    raise RuntimeError("the device fell off the bus")


def _spoil(samples, layer, forward, factor, rank, patch):
    reading = []

    def spoil(_, __, output):
        if reading[-1] and torch.is_grad_enabled():
            if forward:
                return output._replace(update=output.update * factor)
            output.update.register_hook(lambda grad: grad * factor)

    def add_hook(trainer, _):
        if not reading and trainer.world.rank == rank:
            trainer.model.layers[str(layer)].self_attn.register_forward_hook(spoil)

    before(Trainer, "schedule", add_hook)(patch)
    before(BatchLoader, "take", lambda _, share, __: reading.append(share.start in samples))(patch)


def bad_samples(samples, layer=1, forward=True, factor=torch.nan, rank=0):
    """On batches that start with these samples, scales the output of a layer's attention, or its gradient."""
    return partial(_spoil, samples, layer, forward, factor, rank)


def rows(run_dir):
    return result(run_dir)[0]


def events(run_dir, kind):
    lines = (run_dir / "journal.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if row["event"] == kind]


def saved(run_dir):
    return [step_of(path) for path in list_checkpoints(run_dir)]


def batch_at(run_dir, step):
    """What `megatrain batch` says that the step reads."""
    ended = command("batch", run_dir, "--step", step, "--json")
    assert ended.code == 0, ended.text
    return json.loads(ended.text.splitlines()[-1])["samples"]


def samples_at(run_dir, step):
    return [sample["sample"] for sample in batch_at(run_dir, step)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def damage(run_dir, step, name="rank-00000.safetensors"):
    file = run_dir / "checkpoints" / f"step-{step:08d}" / name
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)


def mixture(*weights):
    """An override that mixes the two shards of the data, as sources with these weights."""
    sources = [{"path": f"{DATA}/shard-{number:05}", "weight": weight} for number, weight in enumerate(weights)]
    return f"data.path={json.dumps(sources, separators=(',', ':'))}"
