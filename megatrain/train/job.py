"""Runs one start of a training run, from joining the other ranks to leaving them.

The ranks meet, rank 0 locks the run's folder, and the trainer is built. Its state then comes from the run's newest
checkpoint, from the source that `train.resume_from` or `train.init_from` names, or from the seed. After the checks of
the disk and the data, the loop takes over. The watchdog covers all of it.
"""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from megatrain.callbacks import Callback
from megatrain.checkpoint.folder import MILESTONE, Checkpoint, checkpoint_path, open_checkpoint
from megatrain.checkpoint.logs import read_journal
from megatrain.config import Config
from megatrain.data.loader.verification import verify_shards
from megatrain.data.tokenizer.vocabulary_compression import merge_vocabulary
from megatrain.errors import TemporaryError
from megatrain.kernels.torch_private import profile_of_all_threads
from megatrain.parallel.launchers import read_launch
from megatrain.parallel.multiprocessors import limit_nccl
from megatrain.parallel.world import World, host_memory
from megatrain.plan import check_memory, settle_merged_wgrads, settle_overlap
from megatrain.precision.tuning.tuner import TuningOptions
from megatrain.recovery.checkpoint_manager import CheckpointManager
from megatrain.recovery.journal import Journal, gave_up
from megatrain.recovery.progress import Progress
from megatrain.recovery.refusal import refuse_once
from megatrain.recovery.run_folder import find_earlier_run
from megatrain.recovery.run_lock import lock_run
from megatrain.recovery.stops import FILE, STOP_FILE, Stop, StopRequests, first_stop
from megatrain.recovery.watchdog import LONG, Watchdog
from megatrain.removal import remove_recorded
from megatrain.spec.model import count_parameters
from megatrain.train import changes
from megatrain.train.callback_runner import CallbackRunner, collect_callbacks
from megatrain.train.display import Display
from megatrain.train.initial_weights import load_weights
from megatrain.train.loop import Loop
from megatrain.train.metrics_log import MetricsLog
from megatrain.train.setup import Setup
from megatrain.train.trainer import Trainer
from megatrain.train.wandb_log import wandb_log

PROFILED_STEPS = 3
PROFILER_WARM_UP = 3  # steps, if the run has so many to spare


def run(setup: Setup, stop_requests: StopRequests, display: Display, callbacks: Sequence[Callback] = ()) -> Stop | None:
    """Trains until the last step and returns None, or saves and stops early and returns the reason."""
    launch = read_launch()
    with refuse_once(launch):
        callbacks = collect_callbacks(setup.config, callbacks)
    limit_nccl(setup.config, launch.size)
    watchdog = Watchdog(launch, setup.run_dir, setup.config.recovery.hang_minutes)
    with ExitStack() as held, watchdog, watchdog.join_ranks() as world:  # after an error, the lock goes last
        watchdog.connect(world)
        stop_requests.deferred = True
        check_memory(_config_as_run(setup), world.size, _least_memory(world), world.device.type == "cuda")
        if world.rank == 0:
            held.enter_context(lock_run(setup.run_dir, display.say))
            setup = _look_again(setup)
        job = TrainingJob(setup, world, watchdog, stop_requests, display, callbacks)
        held.callback(job.checkpoints.writer.close)
        stop = job.train()
        watchdog.disconnect(world)
    return stop


def _config_as_run(setup: Setup) -> Config:
    """With conversations every batch has documents, so a run needs the kernels and the memory for masking them."""
    return setup.config.with_keys("data", mask_documents=True) if setup.corpus.has_conversations else setup.config


def new_trainer(
    setup: Setup, world: World, say: Callable[[str], None] = lambda _: None, tuning: TuningOptions | None = None
) -> Trainer:
    """Builds this rank's part of the model and its optimizer. The weights are not set yet.

    What it has to go without for lack of memory does not change the run's saved config.
    """
    config, memory, on_gpu = _config_as_run(setup), _least_memory(world), world.device.type == "cuda"
    # Only rank 0 has looked at the folder under the lock.
    so_far = world.share(_merged_wgrads_so_far(setup.resolved.checkpoint, config, world.size))
    config, on_merging = settle_merged_wgrads(config, world.size, memory, on_gpu, so_far)
    config, on_overlap = settle_overlap(config, world.size, memory, on_gpu)
    for note in filter(None, (on_merging, on_overlap)):
        say(note)
    return Trainer(config, world, cache(partial(merge_vocabulary, setup.corpus.tokenizer)), tuning)


class TrainingJob:
    """The work of one rank, once the ranks have met and rank 0 holds the lock. All call each method together."""

    def __init__(
        self,
        setup: Setup,
        world: World,
        watchdog: Watchdog,
        stop_requests: StopRequests,
        display: Display,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.config = setup.config
        self.resolved = setup.resolved
        self.corpus = setup.corpus
        self.run_dir = setup.run_dir
        self.world = world
        self.watchdog = watchdog
        self.stop_requests = stop_requests
        self.display = display
        self.is_first_rank = world.rank == 0
        self.changed: changes.Changes = world.share(self.resolved.review() if self.is_first_rank else None)
        self.trainer = new_trainer(setup, world, display.say, self._tuning_options())
        self.journal = Journal(self.run_dir, self.is_first_rank, display.say)
        self.identity = world.share(self.resolved.identity() if self.is_first_rank else None)
        self.checkpoints = CheckpointManager(
            self.config, self.identity, self.trainer, self.corpus, world, self.journal, watchdog
        )
        self.callbacks = CallbackRunner(callbacks, world)
        if terms := list(self.callbacks.losses):
            self.trainer.add_loss(self.callbacks.loss)
            self.checkpoints.further_state["loss_terms"] = terms
        if callbacks:
            display.say(f"callbacks: {', '.join(type(callback).__name__ for callback in callbacks)}")

    def train(self) -> Stop | None:
        """Does all that is left of the run, and returns the reason if it stopped early."""
        progress = self.load_state()
        if progress.step >= self.config.train.steps:
            self._tell_that_it_is_finished()
            return None
        if checkpoint := self.resolved.checkpoint:
            changes.review_loss_terms(checkpoint, self.config, list(self.callbacks.losses), self.resolved.is_branching)
        self.checkpoints.check_space(progress.step)
        self._verify_data()
        self._record_start(progress)
        with (
            wandb_log(self.config, self.run_dir, self.world.rank, self.display.say) as log_scalars,
            closing(MetricsLog(self.run_dir, self.is_first_rank, log_scalars)) as log,
        ):
            loop = Loop(self.trainer, self.checkpoints, progress, log, self.display, self._stop_votes, self.callbacks)
            if self.resolved.is_branching:  # from here on, the branch needs its source no more
                self.checkpoints.save(progress)
                self.checkpoints.writer.wait()
            stop = self._stop_before_first_step()
            if not stop:
                steps = self.config.train.steps
                with self.display.progress_bar(progress.step, steps), self._profile(steps - progress.step) as profile:
                    stop = loop.run(after_step=profile)
        self._record_end(loop.progress.step, stop)
        return stop

    def load_state(self) -> Progress:
        """Sets the trainer's state from the newest checkpoint that loads, or else from the source or the seed."""
        progress = self.checkpoints.resume() or self._begin()
        if self.changed and progress.step and self.world.share(self.is_first_rank and gave_up(self.run_dir)):
            return self.checkpoints.return_to_anchor(progress, "the last start gave up, and these weights may be why")
        return progress

    def _tuning_options(self) -> TuningOptions:
        """A resume or a branch keeps its checkpoint's kernels. Only rank 0 has looked at the folder under the lock."""
        checkpoint = self.resolved.checkpoint
        return TuningOptions(
            recorded=self.world.share(checkpoint.state.get("kernels", {}) if checkpoint else {}),
            uses_cache=self.is_first_rank,
            say=self.display.say,
            on_progress=partial(self.watchdog.expect, "starting", LONG),
        )

    def _begin(self) -> Progress:
        """Sets the trainer's state for a run that has no checkpoint."""
        if not self.identity.source:
            self.trainer.initialise()
            return Progress(anchors=[0])
        source = Path(self.identity.source["path"])  # as rank 0 found it: a run that is training gets newer checkpoints
        if not self.config.train.resume_from:
            load_weights(self.trainer, source, self.display.say)
            return Progress()  # the source may not last, so the first step that is applied is saved as the anchor
        checkpoint = open_checkpoint(source)
        progress = self.checkpoints.branch_from(checkpoint)
        if changes.review_branch(checkpoint, self.config):
            progress.best_loss = None  # a branch that goes another way has a best checkpoint of its own
        return progress

    def _tell_that_it_is_finished(self) -> None:
        last = self.config.train.steps
        if self.is_first_rank and "train.steps" in self.changed:  # it was cut short to end here
            (checkpoint_path(self.run_dir, last) / MILESTONE).touch()
        self.display.say(
            f"{self.run_dir} is finished, at step {last}. To go on from it, branch with "
            f"train.resume_from={self.run_dir}, a higher train.steps and a new run.dir; to start anew, set run.dir "
            "alone"
        )

    def _verify_data(self) -> None:
        def gather(value: Any) -> list[Any]:
            self.watchdog.expect("verifying the data", LONG)
            return self.world.gather(value)

        verify_shards(self.corpus.sources, self.run_dir, self.world.rank, self.world.size, gather, self.display.say)

    def _record_start(self, progress: Progress) -> None:
        """Writes the start into the run's folder, and describes the model and the data to the user."""
        details = {"next_sample": progress.next_sample, "ranks": self.world.size, "changes": self.changed}
        if self.resolved.source:
            details["source"] = self.identity.source
        if kernels := self.trainer.model.precision.chosen:
            details["kernels"] = kernels
        self.journal.record("start", progress.step, self._describe_start(progress.step), **details)
        self.checkpoints.describe_run()
        total = count_parameters(self.config.model, mtp=True)
        active = count_parameters(self.config.model, active=True, mtp=True)
        self.display.say(f"model: {total:,} parameters, {active:,} active; {self.trainer.model.precision.describe()}")
        if self.trainer.mesh.ep.size > 1:
            self.display.say(f"experts: {self.trainer.mesh.describe_experts()}")
        for line in self.corpus.describe(self.corpus.reading.samples(self.config.train.steps).stop):
            self.display.say(line)

    def _describe_start(self, step: int) -> str:
        """Says where this start takes up, and what it changes. A new run from random weights gets no message."""
        resolved, source = self.resolved, self.resolved.source
        if step:
            start = f"branched {self.run_dir} from {source.path}" if source else f"resumed {self.run_dir}"
            start += f" at step {step}"
        elif self.is_first_rank and any(read_journal(self.run_dir)):
            start = f"the last start in {self.run_dir} left no checkpoint, so this one begins at step 1"
        else:
            return f"starting from the weights of {source.path}" if source else ""
        lines = [start + changes.describe(self.changed)]
        if kept := resolved.describe_kept():
            lines.append(kept)
        if step and resolved.checkpoint and (jump := changes.rate_jump(resolved.checkpoint, self.config)):
            lines.append(f"warning: {jump}")
        return "\n".join(lines)

    def _stop_votes(self) -> list[bool]:
        stop_file = self.run_dir / STOP_FILE if self.is_first_rank else None
        return self.stop_requests.votes(stop_file, self.config.run.time_limit_minutes)

    def _stop_before_first_step(self) -> Stop | None:
        """Returns the reason if a request to stop has reached any rank during start-up."""
        by_rank = self.world.gather(self._stop_votes())
        return first_stop([sum(votes) for votes in zip(*by_rank, strict=True)])

    def _record_end(self, step: int, stop: Stop | None) -> None:
        if stop:
            message = f"stopped by {stop.reason} at step {step}, with nothing lost; run the same command to resume"
            self.journal.record("stopped", step, message, reason=stop.reason)
        else:
            self.journal.record("finished", step, f"saved step {step} in {self.run_dir}")
        if self.is_first_rank and stop in (FILE, None):
            remove_recorded(self.run_dir, [STOP_FILE])

    @contextmanager
    def _profile(self, steps_left: int) -> Iterator[Callable[[], None]]:
        """Yields what to call after each step. Under `train.profile`, each stage's first rank traces a few steps."""
        ranks_per_stage = self.world.size // self.config.parallel.pp
        if not self.config.train.profile or self.world.rank % ranks_per_stage:
            yield lambda: None
            return
        file = self.run_dir / "profile" / f"rank-{self.world.rank:05d}.json"
        file.parent.mkdir(exist_ok=True)
        least_warm_up = 1 if steps_left > 1 else 0
        warm_up = min(max(steps_left - PROFILED_STEPS, least_warm_up), PROFILER_WARM_UP)
        schedule = torch.profiler.schedule(wait=0, warmup=warm_up, active=PROFILED_STEPS, repeat=1)
        with torch.profiler.profile(
            schedule=schedule,
            experimental_config=profile_of_all_threads() if self.trainer.layout.parallel.overlaps else None,
            record_shapes=True,
            on_trace_ready=lambda trace: trace.export_chrome_trace(str(file)),
        ) as profiler:
            yield profiler.step


def _merged_wgrads_so_far(checkpoint: Checkpoint | None, config: Config, ranks: int) -> int | None:
    """The limit on merged wgrads with which a checkpoint was trained, if that was on this layout."""
    if checkpoint is None or checkpoint.state.get("merged_wgrads", {}).get("ranks") != ranks:
        return None
    before, recorded = checkpoint.config, checkpoint.state["merged_wgrads"]
    same_cuts = before.parallel.replace(overlap=config.parallel.overlap) == config.parallel
    return recorded["limit"] if same_cuts and before.train.micro_batch_size == config.train.micro_batch_size else None


def _least_memory(world: World) -> float:
    """The bytes of the job's smallest GPU, or on CPUs a rank's least share of its host's memory. All ranks agree."""
    hosts = world.gather(socket.gethostname())
    on_gpu = world.device.type == "cuda"
    memory = torch.cuda.mem_get_info()[1] if on_gpu else host_memory() / hosts.count(hosts[world.rank])
    return min(world.gather(memory))


def _look_again(setup: Setup) -> Setup:
    """Reads the folder again under the lock, since another job may have trained there after the first look at it."""
    first_look = setup.resolved.earlier
    earlier = find_earlier_run(setup.run_dir)
    if earlier and (not first_look or (earlier.checkpoint and not first_look.checkpoint)):
        raise TemporaryError(f"another job has just trained in {setup.run_dir}; run the command again to resume that")
    if earlier and earlier.checkpoint:
        changes.review_data(earlier.checkpoint, setup.corpus, setup.run_dir)
    return replace(setup, resolved=replace(setup.resolved, earlier=earlier))
