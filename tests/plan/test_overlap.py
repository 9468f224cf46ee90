"""Overlap in the planner: the time that it hides, and the runs that go without it."""

import pytest

from megatrain.config.layout import reserved_multiprocessors, resolve_layout
from megatrain.errors import UserError
from megatrain.plan import check_memory, settle_overlap
from megatrain.plan.job import Job
from megatrain.plan.memory import fullest_rank
from megatrain.plan.overlap import PassParts, paired_seconds
from tests.plan.commands import run
from tests.plan.layouts import configure


@pytest.mark.parametrize(
    ("forward", "backward", "seconds"),
    [
        (PassParts(1, 1, 1, 2), PassParts(2, 1, 2, 1), 6),  # each transfer is as long as its cover, or shorter
        (PassParts(1, 1, 1, 2), PassParts(2, 1, 2, 2), 7),  # the tokens' gradients outlast the forward's experts by 1
        (PassParts(1, 1, 1, 2), PassParts(2, 1, 1, 2, during_combine=1), 6),  # unless the wgrad helps to cover them
        (PassParts(1, 5, 1, 5), PassParts(2, 5, 2, 5), 20),  # the link is never idle
    ],
)
def test_a_pair_takes_its_computation_and_what_that_leaves_exposed(forward, backward, seconds):
    assert paired_seconds(forward, backward) == seconds


def test_the_search_takes_overlap_unless_it_is_held_off(capsys):
    line = "plan deepseek-v2-lite --gpus 32 parallel.ep=32 parallel.pp=1 parallel.tp=1 train.micro_batch_size=1 --json"
    [on], [off] = (run(capsys, f"{line} {key}")["layouts"] for key in ("", "parallel.overlap=false"))
    assert on["overlap"] and not off["overlap"] and on["step_seconds"] < 0.8 * off["step_seconds"]


def needed(config, ranks):
    return sum(fullest_rank(Job.of(config, resolve_layout(config, ranks)))[1])


def test_a_run_that_fits_only_without_overlap_goes_without():
    keys = "pp=16 ep=64 batch=15360"
    config, plain = configure("deepseek-v3", keys), configure("deepseek-v3", f"{keys} overlap=false")
    assert needed(plain, 2048) < 80e9 < needed(config, 2048) / 1.15
    settled, note = settle_overlap(config, 2048, 85e9)
    assert settled == plain and note.startswith("expert traffic runs without overlap: a rank would need about")
    check_memory(config, 2048, 85e9)
    with pytest.raises(UserError, match="needs about"):
        check_memory(config, 2048, 40e9)
    assert settle_overlap(config, 2048, 190e9) == (config, None)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("ep=2 zero_stage=3", "zero_stage=3"),
        ("ep=2 engine=deepspeed", "deepspeed"),
        ("ep=2 pp=2 schedule=zero_bubble", "zero_bubble"),
        ("ep=2 batch=4 micro=1", "one micro-batch"),
        ("ep=2 zero_stage=3 overlap=false", None),
        ("zero_stage=3", None),
    ],
)
def test_what_cannot_overlap_says_why(keys, reason):
    _, note = settle_overlap(configure("small", keys), 4, 80e9)
    assert reason in note if reason else note is None


@pytest.mark.parametrize(
    ("ranks", "keys", "micro_batches", "reserves"),
    [
        (1, "", 1, False),
        (2, "", 16, False),
        (2, "", 2, True),
        (2, "zero_stage=2", 16, True),
        (2, "ep=2", 16, True),
        (2, "pp=2", 16, True),
    ],
)
def test_gemms_leave_room_for_collectives_that_run_beside_them(ranks, keys, micro_batches, reserves):
    layout = resolve_layout(configure("small", keys), ranks)
    assert bool(reserved_multiprocessors(layout, micro_batches)) == reserves
