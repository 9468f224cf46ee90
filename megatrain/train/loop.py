"""The run: step, log, validate and save, until the end or a request to stop."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megatrain.train import metrics
from megatrain.train.batches import BatchLoader
from megatrain.train.display import Display
from megatrain.train.hardware import hardware, peak_flops_of
from megatrain.train.history import CheckpointManager, Progress
from megatrain.train.ranks import RankChecks
from megatrain.train.reports import StepReport, Verdict
from megatrain.train.stops import Stop
from megatrain.train.trainer import Outcome
from megatrain.train.validation import validate
from megatrain.train.wandb_log import Log
from megatrain.train.watchdog import LONG

PROBE_DISTANCE = 10  # steps before a row of spikes, at which the data is taken to be still the old
WORSE = 1.03  # times the best validation loss, above which the user is warned


class Loop:
    def __init__(
        self,
        history: CheckpointManager,
        progress: Progress,
        display: Display,
        wishes: Callable[[], list[bool]],
        also: Log,
    ) -> None:
        self.history, self.progress, self.display, self.watchdog = history, progress, display, history.watchdog
        self.config, self.trainer, self.world = history.config, history.trainer, history.world
        self.wishes, self.journal = wishes, history.journal
        self.batches = BatchLoader(self.config, history.corpus, self.world.device)
        self.checks = RankChecks(self.trainer)
        self.log = metrics.MetricsLog(history.run_dir, writes=self.world.rank == 0, also=also)
        self.peak_flops = peak_flops_of(self.world.device) if self.world.rank == 0 else 1.0
        self.reports: deque[StepReport] = deque()
        self.verdict: Verdict | None = None  # of the last report that was read
        self.stop: Stop | None = None
        self.warned_about = -1  # the best step, once the user knows that the loss has risen since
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
            # If this step may use up the patience, no other is queued behind it.
            if logs or saves or self.save_wanted or self.stop or self.progress.streak + 1 >= recovery.patience:
                self._read_reports(leave=0)
            if self.progress.streak >= recovery.patience:
                assert self.verdict is not None
                if not (self.verdict.finite and self._accept_spikes(self.verdict.grad_norm)):
                    self._roll_back(f"{self.progress.streak} steps in a row were skipped", self.verdict.finite)
                    continue
            row = self._log(outcome, underflow, validates) if logs else {}
            if step == train.steps and self.progress.anchors and not math.isfinite(row.get("val_loss", 0)):
                self._roll_back("the last validation loss is not finite")  # no later step would find that out
                continue
            is_best = self._note_validation(row.get("val_loss"))
            saves = saves or self.save_wanted or self.stop is not None or (is_best and self.config.checkpoint.keep_best)
            if recovery.compare_every and (saves or step % recovery.compare_every == 0):
                self.checks.compare_copies(step)
            if saves:
                self.history.save(self.progress, row.get("val_loss"))
                self.save_wanted = False
            if self.stop:
                break
        self.history.writer.wait()
        return self.stop if self.progress.step < train.steps else None

    def _step(self, step: int) -> Outcome:
        """Queues a step on the device, and its report."""
        trainer, corpus = self.trainer, self.history.corpus
        samples, following = corpus.reading.samples(step), corpus.reading.samples(step + 1)
        if corpus.brings_new_data(step):
            trainer.guard.forget(trainer.optimizer.steps)
        # A new shape may have to be compiled.
        self.watchdog.expect(f"step {step}", 1 if len(samples) == self.batch_size else LONG)
        trainer.schedule(step)
        outcome = trainer.step(self.batches.take(trainer.share(samples), trainer.share(following)))
        self.progress.step, self.progress.next_sample, self.batch_size = step, samples.stop, len(samples)
        self.tokens += len(samples) * self.config.data.seq_len
        idle = self.history.writer.idle_seconds()
        overdue = self.world.rank == 0 and 0 < self.config.checkpoint.every_minutes * 60 <= idle
        self.reports.append(StepReport(trainer, step, samples, outcome, [*self.wishes(), overdue]))
        self.display.advance(step)
        return outcome

    def _read_reports(self, leave: int) -> None:
        """Reads all but the newest `leave`, in order. When they are read makes no difference to the result."""
        progress = self.progress
        while len(self.reports) > leave:
            report = self.reports.popleft()
            self.verdict = verdict = report.read()
            self.stop, self.save_wanted = self.stop or verdict.stop, self.save_wanted or verdict.save
            if verdict.recurred:
                message = f"step {report.step}: gradient norms of {verdict.grad_norm:.3g} keep coming, so they are data"
                self.journal.record("shift", report.step, f"{message} to learn from, and are no longer skipped")
            if not verdict.fault:
                progress.streak, progress.anchors = 0, progress.anchors[-1:]
                continue
            progress.streak, progress.skipped_steps = progress.streak + 1, progress.skipped_steps + 1
            (layer, problem), samples = verdict.fault, [report.samples.start, report.samples.stop]
            message = f"step {report.step} is skipped: {problem}"
            self.journal.record("skipped", report.step, message, layer=layer, samples=samples)

    def _accept_spikes(self, norm: float) -> bool:
        """After a row of spikes, decides whether to train on such steps from now on instead of rolling back.

        Spikes never end a run: without the guard they would have been clipped and applied, and it might have recovered.
        """
        progress = self.progress
        spikes = f"{progress.streak} steps in a row spiked"
        if self._old_data_is_calm(norm):
            message = f"{spikes}, and earlier data does not: the data has shifted, and the run goes on with it"
        elif progress.spike_rollbacks >= self.config.recovery.max_rollbacks:
            message = (
                f"warning: {spikes}, and recovery.max_rollbacks={self.config.recovery.max_rollbacks} are used up, so "
                "the run goes on through them. If its loss does not recover, try a lower optimizer.lr"
            )
        else:
            return False
        self.journal.record("shift", progress.step, f"step {progress.step}: {message}")
        self.trainer.guard.accept(norm)
        progress.streak = 0
        return True

    def _old_data_is_calm(self, spike: float) -> bool:
        """Ruined weights spike on any data. After a shift in the data, they are still calm on what came before it."""
        trainer, corpus, before = self.trainer, self.history.corpus, self.progress.step - self.progress.streak
        for step in range(max(before - PROBE_DISTANCE, 1), before + 1):
            first = corpus.reading.samples(step).start
            if corpus.can_read(samples := range(first, first + self.batch_size)):
                self.watchdog.expect(f"probing the samples of step {step}")
                share = trainer.share(samples)
                norm = trainer.probe(self.batches.take(share, share)).grad_norm
                return bool((norm < spike / 2) & ~trainer.guard.is_spike(norm))
        return False

    def _note_validation(self, loss: float | None) -> bool:
        """Whether this validation loss is the best so far. The first step's is only something to compare with."""
        progress = self.progress
        if loss is None or not math.isfinite(loss):
            return False
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss, progress.best_step = loss, progress.step
            return progress.step > 1
        is_news = self.warned_about != progress.best_step or progress.step == self.config.train.steps
        if loss > WORSE * progress.best_loss and is_news:
            self.warned_about = progress.best_step
            message = (
                f"warning: the validation loss has risen to {loss:.4f}, from {progress.best_loss:.4f} at step "
                f"{progress.best_step}. The rate may be too high, or the data may have been read too often"
            )
            self.journal.record("worse", progress.step, message + self.history.where_best_is())
        return False

    def _roll_back(self, cause: str, for_spikes: bool = False) -> None:
        self.progress = self.history.roll_back(self.progress, cause, for_spikes)
        self.batches.forget()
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
