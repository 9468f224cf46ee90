"""The training loop: step, log, validate and save, until the last step or a request to stop.

The host runs one step ahead of the device. It queues a step, and only then reads the report of the step before, so the
device always has work. It catches up only when it must act on this very step: to log, save, stop or roll back.

The guard skips a bad step on the device by itself. The loop counts those, and after `recovery.patience` in a row either
finds that the data has shifted and trains on, or rolls back.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megatrain.checkpoint.folder import checkpoint_path
from megatrain.recovery.checkpoint_manager import CheckpointManager
from megatrain.recovery.progress import Progress
from megatrain.recovery.rank_checks import ReplicaCheck, SlowRankCheck, rank_names
from megatrain.recovery.stops import Stop
from megatrain.recovery.watchdog import LONG
from megatrain.train import metrics
from megatrain.train.batches import BatchLoader
from megatrain.train.callback_runner import CallbackRunner
from megatrain.train.display import Display
from megatrain.train.hardware import hardware_metrics, peak_flops_of
from megatrain.train.metrics_log import MetricsLog
from megatrain.train.step_report import StepReport, Verdict
from megatrain.train.trainer import Outcome, Trainer
from megatrain.train.validation import validate

PROBE_DISTANCE = 10  # steps before a row of spikes, at which the data is taken to be still the old
WORSE = 1.03  # times the best validation loss, above which the user is warned


class Loop:
    """Trains on from `progress`. All ranks create one together, and all take the same decisions.

    `stop_votes` returns, for each of `stops.STOPS`, whether this rank has that reason to stop.
    """

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: CheckpointManager,
        progress: Progress,
        log: MetricsLog,
        display: Display,
        stop_votes: Callable[[], list[bool]],
        callbacks: CallbackRunner,
    ) -> None:
        self.trainer = trainer
        self.checkpoints = checkpoints
        self.progress = progress
        self.log = log
        self.display = display
        self.stop_votes = stop_votes
        self.callbacks = callbacks
        self.config = trainer.config
        self.world = trainer.world
        self.corpus = checkpoints.corpus
        self.journal = checkpoints.journal
        self.watchdog = checkpoints.watchdog

        self.batches = BatchLoader(self.config, self.corpus, self.world.device)
        names = rank_names(self.world)
        self.replicas = ReplicaCheck(self.world, trainer.engine.shards, names)
        self.slow_ranks = SlowRankCheck(self.config, trainer.model, self.world, names)
        self.peak_flops = peak_flops_of(self.world.device) if self.world.rank == 0 else 1.0  # only rank 0 logs it

        self.reports: deque[StepReport] = deque()  # not yet read, oldest first
        self.verdict: Verdict | None = None  # of the last report that was read
        self.stop: Stop | None = None
        self.save_wanted = False
        self.warned_about = -1  # the best step, once the user knows that the loss has risen since
        self.batch_size = 0  # of the last step
        self.last_row_at = time.perf_counter()
        self.tokens_since_row = 0
        self.first_row: tuple[float, int] | None = None  # this start's: its time, and the step

    def run(self, after_step: Callable[[], None]) -> Stop | None:
        """Returns the reason if it stopped early. Either way, the last step is safely saved."""
        train, recovery = self.config.train, self.config.recovery
        self.log.rewind(self.progress.step)
        while self.progress.step < train.steps:
            step = self.progress.step + 1
            is_first_or_last = step in (1, train.steps)
            validates = bool(train.validate_every) and (is_first_or_last or step % train.validate_every == 0)
            logs = is_first_or_last or validates or step % train.log_every == 0
            with self.callbacks.during(step), ExitStack() as stack:
                underflow = stack.enter_context(self.trainer.model.precision.watch_underflow()) if logs else {}
                outcome = self._step(step)
            after_step()

            self._read_reports(leave=1)
            is_scheduled = self.checkpoints.is_due(self.progress) or not self.progress.anchors
            may_use_up_patience = self.progress.streak + 1 >= recovery.patience
            if logs or is_scheduled or self.save_wanted or self.stop or may_use_up_patience:
                self._read_reports(leave=0)
            if self.progress.streak >= recovery.patience:
                assert self.verdict is not None
                if not (self.verdict.finite and self._accept_spikes(self.verdict.grad_norm)):
                    self._roll_back(f"{self.progress.streak} steps in a row were skipped", self.verdict.finite)
                    continue

            row = self._measure(outcome, underflow, validates) if logs else {}
            val_loss, evaluates = row.get("val_loss"), validates and bool(self.callbacks.evaluating)
            if logs and not evaluates:
                self.log.write(row)
            if step == train.steps and self.progress.anchors and val_loss is not None and not math.isfinite(val_loss):
                self._roll_back("the last validation loss is not finite")  # no later step would find that out
                continue
            is_kept_as_best = self._note_validation(val_loss) and self.config.checkpoint.keep_best

            saves = is_scheduled or evaluates or is_kept_as_best or self.save_wanted or self.stop is not None
            if recovery.compare_every and (saves or step % recovery.compare_every == 0):
                self.replicas.compare(step)
            if saves:
                self.checkpoints.save(self.progress, val_loss)
                self.save_wanted = False
            if evaluates:
                self._evaluate(row)
            if self.stop:
                break
        self.checkpoints.writer.wait()
        return self.stop if self.progress.step < train.steps else None

    def _step(self, step: int) -> Outcome:
        """Queues a step on the device, and its report."""
        trainer, corpus = self.trainer, self.corpus
        samples, following = corpus.reading.samples(step), corpus.reading.samples(step + 1)
        if corpus.brings_new_data(step):
            trainer.guard.forget(trainer.optimizer.steps)
        # A new shape may have to be compiled.
        self.watchdog.expect(f"step {step}", 1 if len(samples) == self.batch_size else LONG)
        trainer.schedule(step)
        outcome = trainer.step(self.batches.take(trainer.share(samples), trainer.share(following)))
        while trainer.graphs.notes:
            self.journal.record("graphs", step, trainer.graphs.notes.pop(0))
        self.progress.step = step
        self.progress.next_sample = samples.stop
        self.batch_size = len(samples)
        self.tokens_since_row += len(samples) * self.config.data.seq_len
        self.reports.append(StepReport(trainer, step, samples, outcome, self.stop_votes(), self._save_is_overdue()))
        self.display.advance(step)
        return outcome

    def _save_is_overdue(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed on rank 0. It raises the error of a save that has failed."""
        idle = self.checkpoints.writer.idle_seconds()
        limit = self.config.checkpoint.every_minutes * 60
        return self.world.rank == 0 and limit > 0 and idle >= limit

    def _read_reports(self, leave: int) -> None:
        """Reads all but the newest `leave` reports, in order. When they are read makes no difference to the result."""
        progress = self.progress
        while len(self.reports) > leave:
            report = self.reports.popleft()
            self.verdict = verdict = report.read()
            self.stop = self.stop or verdict.stop
            self.save_wanted = self.save_wanted or verdict.save
            if verdict.recurred:
                message = f"step {report.step}: gradient norms of {verdict.grad_norm:.3g} keep coming, so they are data"
                self.journal.record("shift", report.step, f"{message} to learn from, and are no longer skipped")
            if verdict.fault:
                progress.streak += 1
                progress.skipped_steps += 1
                layer, problem = verdict.fault
                message = f"step {report.step} is skipped: {problem}"
                samples = [report.samples.start, report.samples.stop]
                self.journal.record("skipped", report.step, message, layer=layer, samples=samples)
            else:
                progress.streak = 0
                progress.anchors = progress.anchors[-1:]  # a good step vouches for the newest anchor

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
        """Whether the weights still have an ordinary gradient on a batch from before the spikes.

        Ruined weights spike on any data. After a shift in the data, they are still calm on what came before it.
        """
        trainer, corpus = self.trainer, self.corpus
        last_good = self.progress.step - self.progress.streak
        for step in range(max(last_good - PROBE_DISTANCE, 1), last_good + 1):
            first = corpus.reading.samples(step).start
            if corpus.can_read(samples := range(first, first + self.batch_size)):
                self.watchdog.expect(f"probing the samples of step {step}")
                share = trainer.share(samples)
                norm = trainer.probe(self.batches.take(share, share)).grad_norm
                return bool((norm < spike / 2) & ~trainer.guard.is_spike(norm))
        return False

    def _note_validation(self, loss: float | None) -> bool:
        """Returns whether this validation loss is the best so far, and warns if it is well above the best.

        The first step's loss is only something to compare with.
        """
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
            if best := self.checkpoints.best_checkpoint():
                message += f". The best checkpoint is kept: {best}"
            self.journal.record("worse", progress.step, message)
        return False

    def _roll_back(self, cause: str, for_spikes: bool = False) -> None:
        self.progress = self.checkpoints.roll_back(self.progress, cause, for_spikes)
        self.batches.forget()
        self.log.rewind(self.progress.step)
        self.save_wanted = True  # or a restart would have to find all this out again

    def _measure(self, outcome: Outcome, underflow: dict[str, Any], validates: bool) -> metrics.Row:
        """Shows and returns the metrics of the step just taken, with a validation if one is due."""
        progress = self.progress
        elapsed = time.perf_counter() - self.last_row_at
        row = metrics.training_metrics(self.config, progress, outcome)
        row |= metrics.logit_metrics(self.trainer.qk_clip)
        row |= hardware_metrics(self.config, self.world, self.tokens_since_row / elapsed, self.peak_flops, underflow)
        for rank, message in self.slow_ranks.newly_slow(self.batches.waited, elapsed):
            self.journal.record("slow_rank", progress.step, message, rank=rank)
        if validates:
            self.watchdog.expect(f"validating step {progress.step}", LONG)
            row |= validate(self.trainer, self.corpus)
        self.callbacks.add_metrics(self.config, row)
        self.display.show(row, self._seconds_left())
        self.last_row_at = time.perf_counter()
        self.tokens_since_row = 0
        self.batches.waited = 0.0
        return row

    def _seconds_left(self) -> float:
        """Estimates them from the pace since this start's first row, validations and saves included. 0 is unknown."""
        now, step, train = time.perf_counter(), self.progress.step, self.config.train
        if self.first_row is None or step <= self.first_row[1]:
            self.first_row = now, step
            return 0
        began, first_step = self.first_row
        first, reached, last = (train.samples_before(each + 1) for each in (first_step, step, train.steps))
        return (now - began) * (last - reached) / (reached - first)

    def _evaluate(self, row: metrics.Row) -> None:
        """Gives the callbacks the checkpoint that is being saved, and writes the step's row with what they find."""
        step = self.progress.step
        self.checkpoints.writer.wait()
        self.watchdog.expect(f"evaluating step {step} in a callback", LONG)
        try:
            self.callbacks.add_evaluations(self.config, row, checkpoint_path(self.checkpoints.run_dir, step))
        finally:  # a resume will begin after this step
            self.log.write(row)
        self.last_row_at = time.perf_counter()
