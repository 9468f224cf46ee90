"""Plays random sequences of what users do, against a model of what each run must keep and read.

The model knows nothing of stretches, phases or retention rules. It counts how many samples of each source a run has
read, and remembers the bytes of every checkpoint that the manual promises to keep.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest
import torch

from benchmarks.chaos import DATA
from megatrain.checkpoint.folder import checkpoint_path, list_checkpoints, step_of
from megatrain.config import load_config
from megatrain.data import open_corpus
from megatrain.recovery.checkpoint_manager import CheckpointManager
from megatrain.train.trainer import Trainer
from tests.recovery.runs import (
    at_step,
    batch_at,
    before,
    command,
    contents,
    crash,
    mixture,
    rows,
    signal_at,
    write_config,
)

SMALLEST = """model.num_hidden_layers=1 model.num_nextn_predict_layers=0 data.seq_len=8 recovery.patience=2
    recovery.max_rollbacks=100 recovery.spike_factor=0 train.validate_every=3 train.validation_sequences=2"""
WEIGHTS = "rank-00000.safetensors"


@cache
def order_of(source):
    """The samples of a source in the order in which a run on it alone reads them."""
    config = load_config([f"data.path={DATA}/shard-{source:05}", "data.seq_len=8"])
    return open_corpus(config).train(range(800)).tolist()


@dataclass(eq=False)
class Run:
    folder: Path
    steps: int
    batch_size: int
    phase: int  # the step from which the second source has half of every batch
    keep: int
    milestone_every: int
    decay_steps: int | None
    file: Path | None = None
    first_step: int = 1
    read_after: dict = field(default_factory=lambda: {0: Counter()})  # by step, the samples of each source so far
    batches: dict = field(default_factory=dict)
    protected: set = field(default_factory=set)  # the bytes of checkpoints
    before_decay: dict = field(default_factory=dict)  # likewise, by step, unless the run has gone back behind them

    @property
    def step(self):
        return max(map(step_of, list_checkpoints(self.folder)), default=0)

    def check_checkpoints(self):
        held = {file.read_bytes() for file in self.folder.glob(f"checkpoints/*/{WEIGHTS}")}
        assert not len({*self.protected, *self.before_decay.values()} - held)
        losses = [row["val_loss"] for row in rows(self.folder) if row["step"] > 1 and row.get("val_loss")]
        kept = [json.loads(file.read_text())["val_loss"] for file in self.folder.glob("checkpoints/*/index.json")]
        if self.first_step == 1 and losses and min(losses) < rows(self.folder)[0]["val_loss"]:
            assert min(filter(None, kept)) <= min(losses)


class Watcher:
    """Checks each batch of one start as it is trained on, and spoils the gradients of the steps in `bad` once."""

    def __init__(self, run, step, bad):
        self.run, self.read, self.bad = run, run.read_after[step], set(bad)

    def __call__(self, patch):
        step = Trainer.step

        def watched(trainer, batch):
            self.check(torch.cat([batch.ids, batch.targets[0, :, -1:]], 1).tolist())
            factor = torch.nan if self.step in self.bad else 1
            self.bad.discard(self.step)
            with trainer.model.norm.weight.register_hook(lambda grad: grad * factor):
                return step(trainer, batch)

        patch(Trainer, "step", watched)
        before(Trainer, "schedule", lambda _, step: setattr(self, "step", step))(patch)
        before(CheckpointManager, "_committed", self.committed)(patch)

    def check(self, batch):
        run, size = self.run, self.run.batch_size
        due = Counter({0: size // 2, 1: size // 2} if self.step >= run.phase else {0: size})
        planned = [sample for s in due for sample in order_of(s)[self.read[s] : self.read[s] + due[s]]]
        assert sorted(batch) == sorted(planned), f"step {self.step} reads other samples than planned"
        self.read = run.read_after[self.step] = self.read + due
        run.batches[self.step] = batch
        for undone in [step for step in list(run.before_decay) if step >= self.step]:
            del run.before_decay[undone]

    def committed(self, _, step):
        run = self.run
        weights = (checkpoint_path(run.folder, step) / WEIGHTS).read_bytes()
        if run.keep == 100 or step == run.steps or step % run.milestone_every == 0:
            run.protected.add(weights)
        if run.decay_steps and step == run.steps - run.decay_steps:
            run.before_decay[step] = weights


class User:
    def __init__(self, seed):
        self.random, self.runs, self.names = random.Random(seed), [], map(str, range(1000))
        self.exported = None  # the run whose model is in `hf`

    def others(self, run=None):
        return [contents(other.folder) for other in self.runs if other is not run]

    def train(self, run, *words, start=None, bad=()):
        """Trains to the end, or is stopped or crashes on the way. No other run's folder may change."""
        step, was = run.step if start is None else start, self.others(run)
        fault, code, at = [], 0, self.random.randint(step + 2, run.steps + 3)
        if at < run.steps and not bad:
            fault, code = self.random.choice([([signal_at(at)], 75), ([at_step(at, crash)], 1)])
        ended = command("train", *words, faults=[Watcher(run, step, bad), *fault])
        assert ended.code == code and ("fell off the bus" in ended.text) == (code == 1), ended.text
        assert run.step == run.steps if code == 0 else run.step <= at
        assert self.others(run) == was
        if run not in self.runs and run.step:
            self.runs.append(run)

    def start(self):
        pick, name = self.random.choice, next(self.names)
        run = Run(
            Path("runs", name),
            pick([8, 12]),
            pick([2, 4]),
            pick([3, 6, 10]),
            pick([1, 2, 100]),
            pick([3, 5, 99]),
            pick([None, 3]),
        )
        keys = f"{SMALLEST} {mixture(1, {1: 0, run.phase: 1})} checkpoint.every={pick([1, 2, 4])}"
        keys += f" optimizer.lr={pick([1e-3, 0.3])}" + " optimizer.schedule=wsd optimizer.decay_steps=3" * bool(
            run.decay_steps
        )
        run.file = write_config(Path(f"{name}.yaml"), run.folder, keys)
        overrides = [
            f"train.steps={run.steps}",
            f"train.global_batch_size={run.batch_size}",
            f"checkpoint.keep={run.keep}",
        ]
        self.train(run, run.file, *overrides, f"checkpoint.milestone_every={run.milestone_every}")

    def resume(self, run, *keys, bad=()):
        if run.step == run.steps:
            run.steps += self.random.choice([4, 7])
            keys = [*keys, f"train.steps={run.steps}", "run.allow_changes=true"]
        how = self.random.choice([f"run.dir={run.folder}", run.folder, run.folder / "config.yaml"])
        self.train(run, how, *keys, bad=bad)

    def resume_with_another_batch_size(self, run):
        if run.step:
            run.batch_size = self.random.choice([2, 4, 6])
            step = run.step
            self.resume(run, f"train.global_batch_size={run.batch_size}", "run.allow_changes=true")
            if run.step == step:  # it crashed before it saved, so the change is still to be allowed
                self.resume(run, "run.allow_changes=true", bad=[-1])

    def roll_back(self, run):
        first = run.step + self.random.randint(1, 3)
        self.resume(run, bad=[first, first + 1] if first + 1 < run.steps or run.step == run.steps else [-1])

    def branch(self, source):
        checkpoint = self.random.choice([p for p in list_checkpoints(source.folder) if step_of(p) in source.read_after])
        step, saved = step_of(checkpoint), load_config([str(checkpoint / "config.yaml")])
        run = replace(source, folder=Path("runs", next(self.names)), file=None, steps=step + 6, first_step=step + 1)
        run.read_after, run.batches, run.protected = {step: source.read_after[step]}, {}, set()
        run.before_decay = {}
        run.batch_size = saved.train.global_batch_size
        keys = [f"train.resume_from={checkpoint}", f"run.dir={run.folder}", f"train.steps={run.steps}"]
        self.train(run, *keys, start=step)

    def start_from_weights(self, source):
        run = Run(Path("runs", next(self.names)), 5, 4, 3, 2, 99, None, read_after={0: source.read_after[source.step]})
        file = write_config(Path(f"{run.folder.name}.yaml"), run.folder, f"{SMALLEST} {mixture(1, {1: 0, 3: 1})}")
        self.train(run, file, "train.steps=5", f"train.init_from={source.folder}")

    def copy_a_config(self, run):
        copy, was = Path(f"{next(self.names)}.yaml"), self.others()
        original = self.random.choice([run.folder / "config.yaml", *([run.file] if run.file else [])])
        copy.write_text(self.random.choice([original.read_text(), f"base: {original}"]))
        if load_config([str(copy)]).run.dir == str(run.folder):
            ended = command("train", copy, f"train.steps={run.steps + 1}", "run.allow_changes=true")
            assert ended.code == 2 and self.others() == was, ended.text

    def move(self, run):
        run.folder = run.folder.rename(Path("runs", next(self.names)))

    def mark(self, run):
        checkpoint = self.random.choice(list_checkpoints(run.folder))
        (checkpoint / self.random.choice(["KEEP", "notes.txt"])).touch()
        run.protected.add((checkpoint / WEIGHTS).read_bytes())

    def prepare_into_a_used_folder(self, run):
        Path("corpus").mkdir(exist_ok=True)
        Path("corpus", "shard-00.jsonl").write_text('{"text": "some words"}\n' + self.random.choice(["", "{torn"]))
        out = self.random.choice([Path("corpus"), run.folder, list_checkpoints(run.folder)[-1]])
        was = contents(out)
        command("prepare", "corpus/shard-00.jsonl", "--out", out, "--tokenizer", DATA, "--workers", 1)
        assert was.items() <= contents(out).items()

    def export(self, run):
        was, ended = contents(Path("hf")), command("export", run.folder, "--out", "hf", "--format", "fp32")
        if self.exported in (None, run):
            assert ended.code == 0, ended.text
            self.exported = run
        else:
            assert ended.code == 2 and contents(Path("hf")) == was, ended.text

    def look_at_a_batch(self, run):
        if steps := [step for step in run.batches if step <= run.step]:
            step = self.random.choice(steps)
            assert [sample["tokens"] for sample in batch_at(run.folder, step)] == run.batches[step]


ACTIONS = (
    *(User.resume, User.resume_with_another_batch_size, User.roll_back, User.branch) * 2,
    *(User.start_from_weights, User.copy_a_config, User.move, User.mark, User.prepare_into_a_used_folder, User.export),
)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.manual) for seed in range(4, 40))])
def test_nothing_protected_is_lost_and_every_step_reads_what_was_planned(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user = User(seed)
    while len(user.runs) < 2:
        user.start()
    for action in user.random.sample(ACTIONS, len(ACTIONS)):
        action(user, run := user.random.choice(user.runs))
        user.look_at_a_batch(run)
        for run in user.runs:
            run.check_checkpoints()
    for run in user.runs:
        user.look_at_a_batch(run)
        user.export(run)
