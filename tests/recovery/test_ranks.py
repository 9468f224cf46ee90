"""Faults on one of several ranks. No launcher helps here: every rank has to end by itself."""

import errno
import os
import re
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.chaos import chaos, result
from megatrain.checkpoint import writer
from megatrain.checkpoint.folder import checkpoint_path, open_checkpoint
from megatrain.data import Corpus
from megatrain.model.layers.latent_attention import LatentAttention
from megatrain.parallel.world import join
from megatrain.plan import memory_check
from megatrain.plan.job import Job
from megatrain.recovery.rank_checks import LocalWorkTimer
from megatrain.recovery.watchdog import Watchdog
from megatrain.train import hardware, job, setup
from tests.ranks import run_ranks
from tests.recovery.runs import (
    at_step,
    bad_samples,
    before,
    crash,
    damage,
    events,
    rows,
    saved,
    signal_at,
    start,
    train,
    train_on,
)
from tests.small import small_config


def on_rank(rank, action, *arguments):
    if os.environ["RANK"] == str(rank):
        action(*arguments)


def errors(text):
    return [line for line in text.splitlines() if line.startswith("error:")]


def test_a_run_goes_on_under_any_layout_and_engine(calm, run):
    """Each part ends by a signal to one rank, and the data's cursor is the same in all."""
    train_on(4, run, "parallel.pp=2 parallel.ep=2", signal_at(3, rank=3), code=75)
    train_on(2, run, "parallel.tp=2", signal_at(6, signal.SIGUSR1, rank=1), code=75)
    train(run, "", signal_at(9), code=75)
    train_on(2, run, "parallel.engine=deepspeed parallel.zero_stage=2")
    assert [event["step"] for event in events(run, "start")] == [0, 3, 6, 9]
    assert events(run, "start")[1]["changes"]["parallel.tp"] == [1, 2]
    for key in ("loss", "mtp_loss", "grad_norm", "tokens"):
        torch.testing.assert_close(*([row[key] for row in rows(r)] for r in (run, calm)), rtol=1e-5, atol=0)


def room_to_merge(most, patch):
    """As on GPUs whose memory holds the wgrad operands of so many micro-batches."""
    patch(Job, "merged_wgrads", property(lambda job: job.planned.config.parallel.max_merged_wgrads))
    patch(memory_check, "fits", lambda job, _: job.merged_wgrads <= most)


def test_a_resume_merges_as_many_wgrads_as_before_while_it_keeps_its_layout(run):
    """Another number would change the order of the experts' sums."""
    for step, room, layout, merged in [(1, 2, "", 2), (2, 4, "", 2), (3, 4, "parallel.ep=2", 4)]:
        train_on(2, run, layout, signal_at(step), partial(room_to_merge, room), code=75)
        assert open_checkpoint(checkpoint_path(run, step)).state["merged_wgrads"]["limit"] == merged


@pytest.mark.parametrize("layout", ["parallel.pp=2", "parallel.engine=deepspeed parallel.zero_stage=3"])
def test_one_ranks_bad_steps_roll_all_back(run, tmp_path, layout):
    settings = "train.steps=6 checkpoint.every=2 recovery.patience=2"
    train(tmp_path / "alone", settings, bad_samples({12, 16}, layer=2))
    train_on(2, run, f"{settings} {layout}", bad_samples(range(12, 20), layer=2, rank=1))
    assert [(event["step"], event["layer"]) for event in events(run, "skipped")] == [(4, "layers.2"), (5, "layers.2")]
    assert [row["loss"] for row in rows(run)] == pytest.approx([row["loss"] for row in rows(tmp_path / "alone")], 1e-5)


def test_damage_that_one_rank_finds_sends_all_to_the_checkpoint_before(run):
    settings = "parallel.pp=2 train.steps=4 checkpoint.every=2"
    train_on(2, run, settings)
    whole = result(run)
    damage(run, 4, "rank-00001.safetensors")
    assert "at step 2" in train_on(2, run, settings)
    assert result(run) == whole


def disk_is_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (at_step(3, crash, rank=1), "error: rank 1: RuntimeError: the device fell off the bus"),
        (at_step(3, crash, rank=0), "error: rank 0: RuntimeError: the device fell off the bus"),
        (before(writer, "write_pieces", partial(on_rank, 1, disk_is_full)), "error: rank 1: [Errno 28] cannot save"),
    ],
)
def test_one_ranks_error_ends_all_and_is_the_one_shown(run, fault, message):
    text = train_on(2, run, "checkpoint.every=4", fault, code=1)
    assert len(errors(text)) == 1 and errors(text)[0].startswith(message) and text.count("Traceback") <= 1
    assert "Traceback" not in text.partition("error:")[0] and saved(run) == []


@pytest.mark.parametrize("settings", ["model.hiden_size=3", "train.steps=12"])
def test_a_mistake_is_shown_once_before_and_after_the_ranks_meet(finished, settings):
    for step in (4, 8, 12):
        damage(finished, step)
    text = re.sub(r"^keeping the run's .*\n", "", train_on(2, finished, settings, code=2))
    assert text.startswith("error:") and len(errors(text)) == 1 and "Traceback" not in text


def impatient(patch):
    """Only step 2 gets the short limit, so a busy machine cannot set the watchdog off elsewhere."""

    def limit(watchdog, activity, *_):
        watchdog.limit = 1.0 if activity == "step 2" and watchdog.launch.rank == 0 else 300

    before(Watchdog, "expect", limit)(patch)


def sleep_for_good(_):
    time.sleep(1000)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_watchdog_dumps_every_ranks_stack_and_exits(run, ranks):
    text = train_on(ranks, run, "", impatient, at_step(2, sleep_for_good, rank=ranks - 1), code=70)
    assert "step 2 has not ended after 1 s" in errors(text)[0]
    assert "sleep_for_good" in (run / "stacks" / f"rank-{ranks - 1:05d}.txt").read_text()


def test_a_frozen_rank_is_named(run):
    frozen = start(2, run, "", impatient, signal_at(2, signal.SIGSTOP, rank=1))
    assert frozen.end(0.1) == [70, -9]
    assert "no answer from rank 1:" in frozen.log.read_text()


def flip_a_bit(trainer):
    bias = next(router for _, router in trainer.model.routers()).e_score_correction_bias
    bias.view(torch.int32)[1] ^= 1 << 30  # a high one: if the bias is 0, the next update would round a low one away


def test_a_flipped_bit_names_rank_and_tensor_and_is_never_saved(run):
    text = train_on(3, run, "train.global_batch_size=3 checkpoint.every=2", at_step(3, flip_a_bit, rank=0), code=1)
    assert "by step 4: layers.1.mlp.gate.e_score_correction_bias on rank 0 (" in errors(text)[0]
    assert "and 1 more" in text and 4 not in saved(run)


def _hardware_row():
    counts = [{"layers.0.a": [1, 10], "layers.0.b": [2, 10]}, {"layers.0.a": [3, 20], "layers.2.a": [4, 10]}, {}]
    with join() as world, mock.patch.object(hardware, "_peak_memory", lambda _: (2, 5, 3)[world.rank] * 10**9):
        underflow = {name: torch.tensor(count) for name, count in counts[world.rank].items()}
        return hardware.hardware_metrics(small_config(), world, 1.0, 1.0, underflow)


def test_the_hardware_metrics_cover_all_ranks():
    for row in run_ranks(3, _hardware_row):
        assert row["peak_memory_gb"] == 5 and row["fp8_underflow"] == 10 / 50
        assert row["fp8_underflow_by_layer"] == [6 / 40, None, 4 / 10, None, None]


def slow_parts(patch):
    """Time passes only where this says: rank 1's attention takes half as long again, and rank 0 waits for data."""
    rank, now, log = int(os.environ["RANK"]), [0.0], job.Loop._measure
    patch(LocalWorkTimer, "_now", lambda _: now[0])
    before(LatentAttention, "forward", lambda *_: now.insert(0, now[0] + 1 + rank / 2))(patch)

    def log_a_wait(loop, *arguments):
        loop.batches.waited = 1e6 * (rank == 0 and loop.progress.step != 3)
        return log(loop, *arguments)

    patch(job.Loop, "_measure", log_a_wait)


def test_a_rank_that_is_always_slow_is_named(run):
    text = train_on(2, run, "parallel.pp=2", slow_parts)  # with unequal numbers of blocks
    assert [(event["step"], event["rank"]) for event in events(run, "slow_rank")] == [(8, 1), (11, 0)]
    assert "is always slow at computing" in text and "is always slow at reading data" in text


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_before_the_first_step_leaves_at_once(run):
    train_on(1, run, "", before(setup, "open_corpus", terminate), before(Corpus, "train_samples", crash), code=75)
    train_on(
        2,
        run,
        "",
        before(job, "Trainer", partial(on_rank, 1, terminate)),
        before(Corpus, "train_samples", crash),
        code=75,
    )
    assert saved(run) == []


def test_chaos(tmp_path):
    counts, same = chaos(tmp_path, faults=5, seed=0)
    assert same and counts.total() == 5
