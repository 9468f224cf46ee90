"""A step's metrics, and their files: `metrics.jsonl` and TensorBoard events."""

import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatrain.checkpoint.folder import METRICS
from megatrain.checkpoint.logs import parse_row
from megatrain.config import Config
from megatrain.spec.model import model_spec
from megatrain.train.history import Progress
from megatrain.train.journal import json_line
from megatrain.train.trainer import Outcome

Row = dict[str, Any]
TORN_LINES = 2  # the most that a crash leaves unreadable


def by_depth(outcome: Outcome, prefix: str = "") -> Row:
    losses, accuracies = outcome.losses.tolist(), outcome.accuracies.tolist()
    row = {"loss": losses[0], "mtp_loss": losses[1:], "accuracy": accuracies[0], "mtp_accuracy": accuracies[1:]}
    return {prefix + key: value for key, value in row.items()}


def learning(config: Config, progress: Progress, outcome: Outcome) -> Row:
    step, trained = progress.step, progress.next_sample - progress.passed_samples
    samples, load = config.train.samples(step), outcome.tally.load[config.model.first_k_dense_replace :]
    row = {"step": step, **by_depth(outcome), "grad_norm": outcome.grad_norm.item()}
    row |= {"lr": config.optimizer.lr_at(step, config.train.steps), "tokens": trained * config.data.seq_len}
    row |= {"batch_size": len(samples), "skipped_steps": progress.skipped_steps, "rollbacks": progress.rollbacks}
    if len(load):
        row["balance_loss"] = outcome.tally.balance.item() / len(samples) / len(load)
        row["max_expert_load"] = (load.amax(1) / load.mean(1)).max().item()
        row["expert_load"] = load.long().tolist()
    for name, layers in model_spec(config.model).auxiliary_losses.items():
        row[name] = outcome.tally.auxiliary_losses[name].item() / len(samples) / layers
    return row


class MetricsLog:
    def __init__(self, run_dir: Path, writes: bool, also: Callable[[Row], None]) -> None:
        """`also` is given each row's scalars."""
        self.path, self.writes, self.also = run_dir / METRICS, writes, also
        self.events = run_dir / f"events.out.tfevents.{time.time():.6f}"

    def rewind(self, step: int) -> None:
        """Drops the rows after this step, which the run is about to repeat, and any that a crash cut short."""
        if not self.writes:
            return
        with self.path.open("a+b") as file:
            if end := os.fstat(file.fileno()).st_size:
                with mmap.mmap(file.fileno(), 0) as text:  # from the end, as it may hold gigabytes
                    unreadable = 0
                    while end:
                        start = text.rfind(b"\n", 0, end - 1) + 1
                        row = parse_row(text[start:end])
                        if row and row["step"] <= step:
                            break
                        end, unreadable = start, unreadable + (row is None and bool(text[start:end].strip()))
                    if unreadable > TORN_LINES:  # someone has saved the file in another form, and may want it back
                        self.path.with_name(f"metrics-unreadable-{time.time():.0f}.txt").write_bytes(text[end:])
                    lacks_line_end = end > 0 and text[end - 1 : end] != b"\n"
                file.truncate(end)
                file.write(b"\n" * lacks_line_end)
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Row) -> None:
        if not self.writes:
            return
        with self.path.open("ab") as file:
            file.write(json_line(row))
        scalars = {key: value for key, value in row.items() if isinstance(value, int | float) and key != "step"}
        scalars |= {f"{key}/{depth}": x for key in row if "mtp_" in key for depth, x in enumerate(row[key], 1)}
        self.also({"step": row["step"], **scalars})
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        self._add_event(step=row["step"], summary=summary)

    def _add_event(self, **fields: Any) -> None:
        with self.events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
