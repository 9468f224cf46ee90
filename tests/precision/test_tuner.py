"""The tuner's rules, on pretended operations with a pretended clock."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatrain.errors import UserError
from megatrain.parallel.world import join
from megatrain.precision.tuning import cache, child, tuner
from megatrain.precision.tuning.table import summarise
from tests.precision.pretend import checked, choose, operation, reported_seconds
from tests.ranks import run_ranks

FASTER = operation("x", {"default": 2.0, "other": 1.0})


@pytest.fixture(autouse=True)
def own_cache_and_clock(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("MEGATRAIN_TUNING_SECONDS", raising=False)
    monkeypatch.setattr(tuner, "best_seconds", reported_seconds)
    monkeypatch.setattr(tuner, "describe_machine", lambda device: "a GPU")


def outcome(*operations, **options):
    return [(row.kernel, row.source) for row in choose(*operations, **options)[0].values()]


@pytest.mark.parametrize(
    ("seconds", "kernel"), [((1, 0.98, 2), "a"), ((1, 0.96, 2), "b"), ((1, 0.5, 0.49), "b"), ((1, 0.5, 0.4), "c")]
)
def test_an_earlier_candidate_gives_way_only_to_a_clearly_faster_one(seconds, kernel):
    assert outcome(operation("x", dict(zip("abc", seconds, strict=True)))) == [(kernel, "measured")]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("wrong", "off by 1"), ("nan", "off by nan"), ("races", "differ from run"), ("refuses", "a newer library")],
)
def test_the_fastest_is_passed_over_if_it_fails_its_check(fault, cause):
    table, _ = choose(operation("x", {"default": 3, "bad": 1, "good": 2}, {"bad": fault}))
    assert table["x"].kernel == "good" and "bad" not in table["x"].seconds
    assert any(line.startswith("passed over bad for x") and cause in line for line in summarise([table["x"]]))


@pytest.mark.parametrize(("fault", "kernel"), [("wrong", "default"), ("refuses", "fast")])
def test_a_wrong_result_at_one_shape_counts_for_all_of_its_kind_but_a_refusal_does_not(fault, kernel):
    seconds = {"default": 2, "fast": 1}
    large, other_kind = operation("large", seconds, flops=9), operation("other", seconds, flops=5, kind="wgrad")
    table, _ = choose(large, other_kind, operation("small", seconds, {"fast": fault}))
    assert [row.kernel for row in table.values()] == [kernel, "fast", "default"]


def test_a_wrong_default_is_replaced_or_stops_the_run():
    assert outcome(operation("x", {"default": 1, "slow": 2}, {"default": "wrong"})) == [("slow", "measured")]
    with pytest.raises(UserError, match=r"no kernel for y passes its check \(default: off by 1"):
        choose(operation("y", {"default": 1, "slow": 2}, {"default": "wrong", "slow": "refuses"}))
    without_memory = operation("z", {"default": 2, "other": 1}, {"default": "refuses", "other": "refuses"})
    assert outcome(without_memory) == [("default", "default")]


def test_a_fault_that_spoils_the_device_is_blamed_on_its_kernel(monkeypatch):
    def synchronize():
        if ("x", "other") in checked:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
    with pytest.raises(UserError, match=r"other caused a fault on the GPU in x .*illegal memory access"):
        choose(FASTER)


def test_the_budget_goes_to_the_most_work_and_compiling_is_free(monkeypatch):
    clock = SimpleNamespace(seconds=0)

    def passing(seconds, result):
        clock.seconds += seconds
        return result

    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(tuner, "best_seconds", lambda call, device: passing(4, call()))  # 24 s for an operation
    monkeypatch.setattr(tuner, "examine", lambda *_: passing(500, tuner.Finding(uncounted_seconds=500)))
    table, found = choose(*(operation(f"{flops}", FASTER.seconds, flops=flops) for flops in (1, 4, 2, 3)))
    assert {name: row.kernel for name, row in table.items()} == {
        "4": "other",
        "3": "other",
        "2": "default",
        "1": "default",
    }
    assert (found.spent, found.out_of_time) == (48, 2)


def test_a_kernel_that_was_wrong_at_a_later_shape_leaves_the_cache_even_out_of_time(monkeypatch):
    clock = SimpleNamespace(seconds=0)

    def slowly(call, device):
        clock.seconds += 4  # 24 s for the first operation, and 12 s for the second, which leaves no time for a third
        return call()

    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(tuner, "best_seconds", slowly)
    monkeypatch.setenv("MEGATRAIN_TUNING_SECONDS", "55")
    first, second = operation("a", FASTER.seconds, flops=2), operation("b", FASTER.seconds, {"other": "races"})
    choose(first, second)
    assert outcome(first) == [("default", "cached")]


@pytest.mark.parametrize(("fault", "kernel"), [("races", "default"), ("refuses", "other")])
def test_a_cached_fault_counts_for_the_shapes_of_a_later_run(fault, kernel):
    known = operation("b", FASTER.seconds, {"other": fault})
    choose(known)
    assert choose(operation("a", FASTER.seconds, flops=2), known)[0]["a"].kernel == kernel


def test_a_budget_of_zero_times_nothing_but_keeps_the_record(monkeypatch):
    choose(FASTER)
    monkeypatch.setenv("MEGATRAIN_TUNING_SECONDS", "0")
    assert outcome(FASTER) == [("default", "default")] and not checked
    assert outcome(FASTER, recorded={"x": "other"}) == [("other", "recorded")]
    for text in ("soon", "-1", "nan"):
        monkeypatch.setenv("MEGATRAIN_TUNING_SECONDS", text)
        with pytest.raises(UserError, match="must be a number of seconds"):
            choose(FASTER)


def test_a_cached_choice_is_checked_again_and_counts_only_for_the_same_machine_and_size(monkeypatch):
    choose(FASTER)
    reversed_times = {"default": 1.0, "other": 2.0}
    assert outcome(operation("x", reversed_times)) == [("other", "cached")] and checked == [("x", "other")]
    assert outcome(operation("x", reversed_times, flops=2)) == [("default", "measured")]
    assert outcome(operation("x", reversed_times | {"new": 3.0})) == [("default", "measured")]
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "describe_machine", lambda device: "another GPU")
        assert outcome(operation("x", reversed_times)) == [("default", "measured")]
    assert outcome(FASTER, measures_all=True) == [("other", "measured")]
    assert outcome(operation("x", FASTER.seconds, {"other": "wrong"})) == [("default", "measured")]


def test_the_machine_includes_the_driver_the_libraries_and_the_kernels_source(monkeypatch, tmp_path):
    (tmp_path / "kernels").mkdir()
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    monkeypatch.setattr(cache, "DRIVER", tmp_path / "driver")
    installed = []
    monkeypatch.setattr(cache.metadata, "distributions", lambda: installed)
    seen = set()
    for change in (
        lambda: None,
        lambda: (tmp_path / "driver").write_text("580"),
        lambda: (tmp_path / "kernels" / "gemm.py").write_text("a"),
        lambda: (tmp_path / "kernels" / "gemm.py").write_text("b"),
        lambda: installed.append(SimpleNamespace(name="nvidia-cudnn-cu13", version="9")),
    ):
        change()
        machine = cache.describe_machine(torch.device("cpu"))
        assert machine not in seen
        seen.add(machine)
    installed.append(SimpleNamespace(name="wandb", version="1"))
    assert cache.describe_machine(torch.device("cpu")) == machine


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff{",
        b"[]",
        b'{"seconds": {"default": 1, "other": -1}, "problems": {}}',
        b'{"seconds": {"gone": 1}, "problems": {}}',
        b'{"seconds": {}, "problems": {"default": "", "other": ""}}',
    ],
)
def test_a_damaged_cache_is_a_miss_and_is_mended(damage, tmp_path):
    choose(FASTER)
    (entry,) = tmp_path.glob("megatrain/tuning/*")
    entry.write_bytes(damage)
    assert outcome(FASTER) + outcome(FASTER) == [("other", "measured"), ("other", "cached")]


def test_a_cache_that_cannot_be_written_is_a_miss(tmp_path):
    (tmp_path / "megatrain").touch()
    assert outcome(FASTER) + outcome(FASTER) == [("other", "measured")] * 2


def test_the_record_counts_before_the_cache_and_the_clock():
    choose(FASTER)
    assert outcome(FASTER, recorded={"x": "default"}) == [("default", "recorded")]
    slow = operation("y", {"default": 1, "other": 2})
    assert outcome(slow, recorded={"y": "other"}) == [("other", "recorded")] and checked == [("y", "other")]


@pytest.mark.parametrize(("recorded", "cause"), [("gone", "not available"), ("bad", "off by 1")])
def test_a_recorded_kernel_that_no_longer_works_is_named_and_replaced(recorded, cause):
    table, found = choose(
        operation("x", {"default": 3, "bad": 1, "good": 2}, {"bad": "wrong"}), recorded={"x": recorded}
    )
    (note,) = found.notes
    assert table["x"].kernel == "good" and note.startswith("WARNING") and recorded in note and cause in note


def _on_unlike_ranks(cache_home):
    """Ranks 0 and 1 are one kind of GPU, and rank 2 is another."""
    rank, meetings = dist.get_rank(), []
    os.environ.update(XDG_CACHE_HOME=cache_home, MEGATRAIN_TUNING_SECONDS="1e6")
    tuner.best_seconds, tuner.describe_machine = reported_seconds, lambda device: f"GPU {rank // 2}"
    operations = [
        operation("slowest decides", {"a": 4, "b": 1, "c": 3} if rank < 2 else {"a": 4, "b": 9, "c": 3}),
        operation("not everywhere", {"a": 2, "b": 1} if rank < 2 else {"a": 2}),
        operation("none in common", {f"own {rank // 2}": 1}),
        operation("wrong on one", {"a": 2, "b": 1}, {"b": "wrong"} if rank == 1 else {}, kind="wgrad"),
    ]
    with join() as world:
        options = {
            "gather": world.gather,
            "uses_cache": rank == 0,
            "on_progress": lambda: meetings.append(len(checked)),
        }
        first = choose(*operations, **options)[0]
        assert set(meetings) >= set(range(len(checked) + 1)), "the watchdog hears of every check"
        return first, choose(*operations, **options)[0]["slowest decides"].source


def test_all_ranks_decide_alike(tmp_path):
    (table, source), *others = run_ranks(3, _on_unlike_ranks, str(tmp_path))
    assert others == [(table, "cached")] * 2 and source == "cached"
    assert [row.kernel for row in table.values()] == ["c", "a", None, "a"]
    assert table["wrong on one"].problems["b"].startswith("on rank 1, off by 1")


def test_untried_candidates_run_in_a_child_where_a_hang_or_a_crash_costs_only_them(monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "8", "LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MEGATRAIN_TUNING_SECONDS", "1e6")
    children, start, examine = [], child.Child._start, child.Child.examine

    def note_child(self):
        start(self)
        children.append(self._running[0])

    def with_time_limit(self, operation, candidate):
        monkeypatch.setattr(child, "CHECK_SECONDS", 1 if candidate == "untried-hangs" else 600)
        return examine(self, operation, candidate)

    monkeypatch.setattr(child.Child, "_start", note_child)
    monkeypatch.setattr(child.Child, "examine", with_time_limit)
    seconds = {"default": 9, "untried-hangs": 1, "untried-crashes": 1, "untried-good": 2, "untried-wrong": 1}
    faults = {name: name.partition("-")[2] for name in seconds}
    table, _ = choose(operation("x", seconds, faults))
    assert table["x"].kernel == "untried-good" and checked == [("x", "default")]
    assert list(table["x"].problems.values()) == [
        "it had not finished after 1 s",
        "it crashed its process",
        "off by 1, where at most 0.01 is expected",
    ]
    assert len(children) == 3
    for process in children:
        with pytest.raises(ChildProcessError):  # it has ended, and has been waited for
            os.waitpid(process.pid, os.WNOHANG)


def test_without_a_child_untried_candidates_are_left_out_and_that_is_not_cached(monkeypatch):
    monkeypatch.setattr(child, "PROGRAM", "raise SystemExit('all CUDA-capable devices are busy')")
    untried = operation("x", {"default": 3, "other": 2, "untried": 1})
    row = choose(untried)[0]["x"]
    assert row.kernel == "other" and "second process" in row.problems["untried"] and ("x", "untried") not in checked
    monkeypatch.setattr(child.Child, "obstacle", lambda self: None)
    monkeypatch.setattr(child.Child, "examine", lambda *_: tuner.Finding())
    assert outcome(untried) == [("untried", "measured")]
