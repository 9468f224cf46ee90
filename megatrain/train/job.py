"""One start of a run, from joining the other ranks to leaving them."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from megatrain.checkpoint.folder import MILESTONE, checkpoint_path
from megatrain.checkpoint.logs import read_journal
from megatrain.config import Config
from megatrain.data.loader.verification import verify_shards
from megatrain.data.tokenizer.vocabulary_compression import merge_vocabulary
from megatrain.errors import TemporaryError
from megatrain.parallel.launchers import read_launch
from megatrain.parallel.world import World, host_memory
from megatrain.plan import check_memory
from megatrain.removal import remove_recorded
from megatrain.spec.model import count_parameters
from megatrain.train import changes
from megatrain.train.display import Display
from megatrain.train.history import CheckpointManager, Progress
from megatrain.train.journal import Journal, gave_up
from megatrain.train.lock import lock_run
from megatrain.train.loop import Loop
from megatrain.train.reports import first_stop
from megatrain.train.setup import Setup
from megatrain.train.stops import FILE, STOP_FILE, Stop, Stops
from megatrain.train.trainer import Trainer
from megatrain.train.wandb_log import wandb_log
from megatrain.train.watchdog import LONG, Watchdog

PROFILED_STEPS = 3


def run(setup: Setup, stops: Stops, display: Display) -> Stop | None:
    """Trains until the end, or gives the reason why it saved and stopped."""
    watchdog = Watchdog(read_launch(), setup.run_dir, setup.config.recovery.hang_minutes)
    with ExitStack() as held, watchdog, watchdog.join_ranks() as world:  # after an error, the lock goes last
        watchdog.connect(world)
        stops.deferred = True
        _check_memory(setup.config, world)
        if world.rank == 0:
            held.enter_context(lock_run(setup.run_dir, display.say))
            setup = _look_again(setup)
        changed = world.share(setup.resolved.review() if world.rank == 0 else None)
        trainer = new_trainer(setup, world)
        history = CheckpointManager(setup, trainer, Journal(setup.run_dir, world.rank == 0, display.say), watchdog)
        held.callback(history.writer.thread.shutdown)
        stop = _train(history, changed, stops, display)
        watchdog.disconnect(world)
    return stop


def new_trainer(setup: Setup, world: World) -> Trainer:
    return Trainer(setup.config, world, cache(partial(merge_vocabulary, setup.corpus.tokenizer)))


def _train(history: CheckpointManager, changed: changes.Changes, stops: Stops, display: Display) -> Stop | None:
    setup, world, journal = history.setup, history.world, history.journal
    config, run_dir, last = setup.config, setup.run_dir, setup.config.train.steps
    stop_file = run_dir / STOP_FILE if world.rank == 0 else None

    def wishes() -> list[bool]:
        return stops.wishes(stop_file, config.run.time_limit_minutes)

    progress = history.start()
    if changed and progress.step and world.share(world.rank == 0 and gave_up(run_dir)):
        progress = history.return_to_anchor(progress, "the last start gave up, and these weights may be why")
    if progress.step >= last:
        if world.rank == 0 and "train.steps" in changed:  # it was cut short to end here
            (checkpoint_path(run_dir, last) / MILESTONE).touch()
        display.say(
            f"{run_dir} is finished, at step {last}. To go on from it, branch with train.resume_from={run_dir}, a "
            "higher train.steps and a new run.dir; to start anew, set run.dir alone"
        )
        return None
    history.check_space(progress.step)
    _verify_data(history)
    details = {"next_sample": progress.next_sample, "ranks": world.size, "changes": changed}
    details |= {"source": history.identity.source} if setup.resolved.source else {}
    journal.record("start", progress.step, _greeting(history, progress, changed), **details)
    history.describe_run()
    _introduce(setup, history.trainer, display)

    with wandb_log(config, run_dir, world.rank, display.say) as also:
        loop = Loop(history, progress, display, wishes, also)
        if setup.resolved.is_branching:  # from here on, the branch needs its source no more
            history.save(progress)
            history.writer.wait()
        if not (stop := first_stop([any(votes) for votes in zip(*world.gather(wishes()), strict=True)])):
            with display.bar_from(progress.step, last), _profile(setup, world, last - progress.step) as after_step:
                stop = loop.run(after_step)
    step = loop.progress.step
    if stop:
        message = f"stopped by {stop.reason} at step {step}, with nothing lost; run the same command to resume"
        journal.record("stopped", step, message, reason=stop.reason)
    else:
        journal.record("finished", step, f"saved step {step} in {run_dir}")
    if stop_file and stop in (FILE, None):
        remove_recorded(run_dir, [STOP_FILE])
    return stop


def _look_again(setup: Setup) -> Setup:
    """Another job may have trained in the folder between the first look at it and the moment that it was locked."""
    resolved, earlier = setup.resolved, changes.find_earlier(setup.run_dir)
    if earlier and (not resolved.earlier or (earlier.checkpoint and not resolved.earlier.checkpoint)):
        raise TemporaryError(f"another job has just trained in {setup.run_dir}; run the command again to resume that")
    if earlier and earlier.checkpoint:
        changes.review_data(earlier.checkpoint, setup.corpus, setup.run_dir)
    return replace(setup, resolved=replace(resolved, earlier=earlier))


def _verify_data(history: CheckpointManager) -> None:
    world = history.world

    def gather(value: Any) -> list[Any]:
        history.watchdog.expect("verifying the data", LONG)
        return world.gather(value)

    verify_shards(history.corpus.sources, history.run_dir, world.rank, world.size, gather, history.journal.say)


def _greeting(history: CheckpointManager, progress: Progress, changed: changes.Changes) -> str:
    resolved, run_dir = history.setup.resolved, history.run_dir
    if not progress.step:
        if history.world.rank == 0 and any(read_journal(run_dir)):
            again = f"the last start in {run_dir} left no checkpoint, so this one begins at step 1"
            return "\n".join(filter(None, [again + changes.describe(changed), resolved.describe_kept()]))
        return f"starting from the weights of {resolved.source.path}" if resolved.source else ""
    start = f"branched {run_dir} from {resolved.source.path}" if resolved.source else f"resumed {run_dir}"
    jump = changes.rate_jump(resolved.checkpoint, resolved.config) if resolved.checkpoint else None
    lines = [f"{start} at step {progress.step}{changes.describe(changed)}", resolved.describe_kept()]
    return "\n".join(filter(None, [*lines, jump and f"warning: {jump}"]))


def _check_memory(config: Config, world: World) -> None:
    hosts, gpu = world.gather(socket.gethostname()), world.device.type == "cuda"
    memory = torch.cuda.mem_get_info()[1] if gpu else host_memory() / hosts.count(hosts[world.rank])
    check_memory(config, world.size, memory, gpu)


def _introduce(setup: Setup, trainer: Trainer, display: Display) -> None:
    model = setup.config.model
    total, active = count_parameters(model, mtp=True), count_parameters(model, active=True, mtp=True)
    display.say(f"model: {total:,} parameters, {active:,} active; {trainer.model.precision.describe()}")
    for line in setup.corpus.describe(setup.corpus.reading.samples(setup.config.train.steps).stop):
        display.say(line)


@contextmanager
def _profile(setup: Setup, world: World, steps_left: int) -> Iterator[Callable[[], None]]:
    """Gives what to call after each step. The first rank of each pipeline stage traces a few, once warmed up."""
    if not setup.config.train.profile or world.rank % (world.size // setup.config.parallel.pp):
        yield lambda: None
        return
    file = setup.run_dir / "profile" / f"rank-{world.rank:05d}.json"
    file.parent.mkdir(exist_ok=True)
    warm_up = min(max(steps_left - PROFILED_STEPS, steps_left > 1), 3)
    schedule = torch.profiler.schedule(wait=0, warmup=warm_up, active=PROFILED_STEPS, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, record_shapes=True, on_trace_ready=lambda trace: trace.export_chrome_trace(str(file))
    ) as profiler:
        yield profiler.step
