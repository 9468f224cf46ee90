"""The run: step, log, validate and save, until the end or a request to stop."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megatrain.train import metrics
from megatrain.train.batches import Batches
from megatrain.train.display import Display
from megatrain.train.hardware import hardware, peak_flops_of
from megatrain.train.history import History, Progress
from megatrain.train.ranks import RankChecks
from megatrain.train.reports import Report
from megatrain.train.stops import Stop
from megatrain.train.trainer import Outcome
from megatrain.train.validation import validate
from megatrain.train.wandb_log import Log
from megatrain.train.watchdog import LONG


class Loop:
    def __init__(
        self, history: History, progress: Progress, display: Display, wishes: Callable[[], list[bool]], also: Log
    ) -> None:
        self.history, self.progress, self.display, self.watchdog = history, progress, display, history.watchdog
        self.config, self.trainer, self.world = history.config, history.trainer, history.world
        self.wishes, self.journal = wishes, history.journal
        self.batches, self.checks = Batches(history.corpus, self.world.device), RankChecks(self.trainer)
        self.log = metrics.MetricsLog(history.run_dir, writes=self.world.rank == 0, also=also)
        self.peak_flops = peak_flops_of(self.world.device) if self.world.rank == 0 else 1.0
        self.reports: deque[Report] = deque()
        self.stop: Stop | None = None
        self.save_wanted = False
        self.since, self.tokens, self.batch_size = time.perf_counter(), 0, 0

    def run(self, after_step: Callable[[], None]) -> Stop | None:
        """Gives the reason if it stopped early. Either way, the last step is safely saved."""
        train, recovery = self.config.train, self.config.recovery
        self.log.rewind(self.progress.step)
        while self.progress.step < train.steps:
            step = self.progress.step + 1
            ends = step in (1, train.steps)
            validates = bool(train.validate_every) and (ends or step % train.validate_every == 0)
            logs = ends or validates or step % train.log_every == 0
            with ExitStack() as stack:
                underflow = stack.enter_context(self.trainer.model.precision.watch_underflow()) if logs else {}
                outcome = self._step(step)
            after_step()
            self._read_reports(leave=1)
            saves = self.history.is_due(self.progress) or not self.progress.anchors
            if logs or saves or self.save_wanted or self.stop:
                self._read_reports(leave=0)
            if self.progress.streak >= recovery.patience:
                self._roll_back(f"{self.progress.streak} steps in a row were skipped")
                continue
            row = self._log(outcome, underflow, validates) if logs else {}
            if step == train.steps and self.progress.anchors and not math.isfinite(row.get("val_loss", 0)):
                self._roll_back("the last validation loss is not finite")  # no later step would find that out
                continue
            saves = saves or self.save_wanted or self.stop is not None
            if recovery.compare_every and (saves or step % recovery.compare_every == 0):
                self.checks.compare_copies(step)
            if saves:
                self.history.save(self.progress)
                self.save_wanted = False
            if self.stop:
                break
        self.history.writer.wait()
        return self.stop if self.progress.step < train.steps else None

    def _step(self, step: int) -> Outcome:
        """Queues a step on the device, and its report."""
        trainer, train, first = self.trainer, self.config.train, self.progress.next_sample
        samples = range(first, first + len(train.samples(step)))
        following = range(samples.stop, samples.stop + len(train.samples(step + 1)))
        # A new shape may have to be compiled.
        self.watchdog.expect(f"step {step}", 1 if len(samples) == self.batch_size else LONG)
        trainer.schedule(step)
        outcome = trainer.step(self.batches.take(trainer.share(samples), trainer.share(following)))
        self.progress.step, self.progress.next_sample, self.batch_size = step, samples.stop, len(samples)
        self.tokens += len(samples) * self.config.data.seq_len
        idle = self.history.writer.idle_seconds()
        overdue = self.world.rank == 0 and 0 < self.config.checkpoint.every_minutes * 60 <= idle
        self.reports.append(Report(trainer, step, samples, outcome, [*self.wishes(), overdue]))
        self.display.advance(step)
        return outcome

    def _read_reports(self, leave: int) -> None:
        """In order, and none past one that calls for a rollback, so it makes no difference when they are read."""
        progress, patience = self.progress, self.config.recovery.patience
        while len(self.reports) > leave:
            report = self.reports.popleft()
            fault, stop, save = report.read()
            self.stop, self.save_wanted = self.stop or stop, self.save_wanted or save
            if not fault:
                progress.streak, progress.anchors = 0, progress.anchors[-1:]
                continue
            progress.streak, progress.skipped_steps = progress.streak + 1, progress.skipped_steps + 1
            message, samples = f"step {report.step} is skipped: {fault[1]}", report.samples
            self.journal.record("skipped", report.step, message, layer=fault[0], samples=[samples.start, samples.stop])
            if progress.streak >= patience:
                progress.step, progress.next_sample = report.step, samples.stop
                self.reports.clear()

    def _roll_back(self, cause: str) -> None:
        self.progress = self.history.roll_back(self.progress, cause)
        self.log.rewind(self.progress.step)
        self.save_wanted = True  # or a restart would have to find all this out again

    def _log(self, outcome: Outcome, underflow: dict[str, Any], validates: bool) -> metrics.Row:
        progress, elapsed = self.progress, time.perf_counter() - self.since
        row = metrics.learning(self.config, progress, outcome)
        row |= hardware(self.config, self.world, self.tokens / elapsed, self.peak_flops, underflow)
        for rank, message in self.checks.slow_ranks(self.batches.waited, elapsed):
            self.journal.record("slow_rank", progress.step, message, rank=rank)
        if validates:
            self.watchdog.expect(f"validating step {progress.step}", LONG)
            row |= metrics.by_depth(validate(self.trainer, self.history.corpus), "val_")
        self.log.write(row)
        self.display.show(row)
        self.since, self.tokens, self.batches.waited = time.perf_counter(), 0, 0.0
        return row
