"""`parallel.overlap`: exchanges travel under another pass's GEMMs, and nothing else changes."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import chaos
from megatrain.config import load_config, with_overrides
from megatrain.parallel.multiprocessors import limit_nccl
from megatrain.parallel.overlap import give_way, run_pair
from tests.ranks import run_ranks
from tests.simulated.runs import skip_kernel_checks
from tests.slow_link import count_hidden_exchanges
from tests.small import FRONTIER, new_trainer, share, small_config, snapshot

CPU = torch.device("cpu")
BASE = "parallel.ep=2 train.micro_batch_size=1 model.num_nextn_predict_layers=1"


def config_of(layout):
    keys = [key if "." in key.partition("=")[0] else f"parallel.{key}" for key in layout.split()]
    return small_config(*BASE.split(), *keys)


def logged_pass(log, name, waits, fails_at=None):
    def run():
        try:
            for turn in range(waits):
                if turn == fails_at:
                    raise MemoryError(name)
                log.append(f"{name}{turn}")
                give_way()
        finally:
            log.append(f"{name} ends")

    return run


def test_passes_take_turns_and_the_longer_goes_on_alone():
    log = []
    run_pair(logged_pass(log, "f", 2), logged_pass(log, "b", 5), CPU)
    assert log == ["b0", "f0", "b1", "f1", "b2", "f ends", "b3", "b4", "b ends"]


@pytest.mark.parametrize(
    ("forward_fails", "backward_fails", "expected"),
    [
        (1, None, ["b0", "f0", "b1", "f ends", "b ends"]),
        (None, 1, ["b0", "f0", "b ends", "f ends"]),
        (None, 0, ["b ends"]),
    ],
)
def test_an_error_in_either_pass_stops_the_other_at_once_and_is_raised(forward_fails, backward_fails, expected):
    log, waits = [], 3
    with pytest.raises(MemoryError, match="b" if forward_fails is None else "f"):
        passes = logged_pass(log, "f", waits, forward_fails), logged_pass(log, "b", waits, backward_fails)
        run_pair(*passes, CPU)
    assert log == expected
    run_pair(logged_pass(log, "f", waits), logged_pass(log, "b", waits), CPU)  # it still works
    assert log[-2:] == ["b ends", "f ends"]


def test_a_failed_forward_unwinds_a_backward_that_waits_inside_autograd():
    x = torch.ones((), requires_grad=True)
    y = 2 * x
    y.register_hook(lambda _: give_way())
    with pytest.raises(MemoryError):
        run_pair(logged_pass([], "f", 1, fails_at=0), y.backward, CPU)
    assert x.grad is None


def test_an_interrupt_does_not_wait_for_a_backward_that_is_stuck():
    def interrupt():
        raise KeyboardInterrupt

    def stuck():
        try:
            give_way()
        finally:
            freed.append(free.wait(60))

    free, freed = threading.Event(), []
    with pytest.raises(KeyboardInterrupt):
        run_pair(interrupt, stuck, CPU)
    assert not freed
    free.set()


class Reductions(TorchDispatchMode):
    """Lists the sizes of FSDP's reduce-scatters, which are flat, unlike those of tensor parallelism."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "reduce_scatter" in op.__name__ and args[0].dim() == 1:
            self.sizes.append(args[0].numel())
        return op(*args, **kwargs or {})


def _with_and_without(config):
    """For each: all that two steps compute, FSDP's reductions in the second, and the exchanges hidden in the first."""
    results = []
    for overlap in ("true", "false"):
        trainer = new_trainer(with_overrides(config, f"parallel.overlap={overlap}"))
        hidden, _ = count_hidden_exchanges(trainer, share(trainer))
        with Reductions() as reductions, trainer.model.precision.watch_underflow() as underflow:
            outcome = trainer.forward_backward(share(trainer, 2))
        pieces = [*snapshot(trainer), *snapshot(trainer, grads=True)]
        values = [outcome.tally.all, trainer.guard.sums, *(piece.data for _, piece in pieces)]
        values += [underflow[name] for name in sorted(underflow)]
        results.append(([value.cpu() for value in values], reductions.sizes, hidden))
    return results


def assert_overlap_changes_nothing(results):
    for (values, reductions, hidden), (plain_values, plain_reductions, plain_hidden) in results:
        assert hidden > 0 and plain_hidden == 0
        assert reductions == plain_reductions
        for value, plain in zip(values, plain_values, strict=True):
            assert value.isfinite().all() and torch.equal(value, plain)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "precision.recipe=fp8 train.recompute=projections train.global_batch_size=6"),
        (2, f"{FRONTIER} model.tie_word_embeddings=true train.global_batch_size=6"),
        (2, "tp=2 train.recompute=blocks train.global_batch_size=2"),
        (4, "ep=4 node_size=2 zero_stage=2 train.global_batch_size=12"),
        (4, "pp=2 zero_stage=2 split=[3,3]"),
        (4, "pp=2 schedule=interleaved split=[2,1,1,2] model.first_k_dense_replace=0"),
        (4, "pp=2 schedule=dualpipev split=[2,1,1,2] model.first_k_dense_replace=0"),
    ],
    ids=["fp8", "tables", "tp", "two hops and zero 2", "1f1b", "interleaved", "dualpipev"],
)
def test_overlap_changes_no_bit_and_no_reduction(ranks, layout):
    assert_overlap_changes_nothing(run_ranks(ranks, _with_and_without, config_of(layout)))


def _on_this_ranks_gpu(config):
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_kernel_checks(monkeypatch)
        assert dist.get_backend() == "nccl"
        for_gemms = new_trainer(with_overrides(config, "precision.recipe=bf16")).model.precision.kernels
        assert for_gemms.free_multiprocessors == 112
        return _with_and_without(config)


@pytest.mark.simulated(90, 2)
def test_overlap_changes_no_bit_on_gpus():
    """The simulated NCCL refuses a thread that is not on its rank's device."""
    shape = "model.num_hidden_layers=1 model.first_k_dense_replace=0 model.num_nextn_predict_layers=0"
    config = config_of(f"{shape} train.global_batch_size=4 data.mask_documents=false zero_stage=2")
    assert_overlap_changes_nothing(run_ranks(2, _on_this_ranks_gpu, config))


def _hidden_share(config):
    trainer = new_trainer(config)
    hidden, exchanges = count_hidden_exchanges(trainer, share(trainer))
    return hidden / exchanges


def test_nine_in_ten_exchanges_travel_under_other_gemms_at_16_micro_batches():
    """Only the first forward and the last backward have no partner."""
    assert run_ranks(2, _hidden_share, config_of("train.global_batch_size=32")) == [15 / 16] * 2


def test_every_rank_of_the_chaos_run_overlaps():
    assert all(run_ranks(4, _hidden_share, load_config([*chaos.KEYS, "model.vocab_size=67"])))


@pytest.mark.parametrize(
    ("ranks", "given", "limit"),
    [(2, {}, "16"), (2, {"NCCL_MAX_CTAS": "8"}, "8"), (2, {"NCCL_MIN_NCHANNELS": "32"}, None), (1, {}, None)],
)
def test_nccl_is_kept_within_the_free_multiprocessors_unless_the_user_has_set_its_limits(ranks, given, limit):
    with mock.patch.dict(os.environ, given, clear=True):
        limit_nccl(config_of(f"ep={ranks}"), ranks)
        assert os.environ.get("NCCL_MAX_CTAS") == limit
