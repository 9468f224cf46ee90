"""Experts with few tokens have the wgrads of several micro-batches in one GEMM."""

from unittest import mock

import pytest
import torch

from benchmarks.weight_gathers import LAYOUT, count_gathers
from megatrain.config import load_config, with_overrides
from megatrain.config.layout import resolve_layout
from megatrain.config.wgrads import merged_wgrads
from megatrain.kernels.cases.weights import weight_cases
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions.weights import WgradOperands
from megatrain.plan.job import Job
from megatrain.plan.memory import fullest_rank, rank_memory
from megatrain.plan.memory_check import SHARE_WITH_OVERLAP, settle_merged_wgrads
from megatrain.plan.weights import unit_weights
from megatrain.precision.wgrad_queue import WgradQueue
from megatrain.recipes import RECIPES
from tests.ranks import run_ranks
from tests.small import new_trainer, share, small_config, snapshot


@pytest.mark.parametrize(
    ("keys", "merged"),
    [
        ("tp=2 ep=8", 4),  # 512 rows an expert
        ("ep=8", 2),
        ("ep=64", 1),
        ("tp=2 ep=8 max_merged_wgrads=3", 3),
        ("tp=2 ep=8 zero_stage=2", 1),
        ("tp=2 ep=8 train.recompute=blocks", 1),
    ],
)
def test_how_many_deepseek_v3_merges(keys, merged):
    keys = [key if "." in key else f"parallel.{key}" for key in keys.split()]
    config = load_config(["deepseek-v3", "parallel.pp=16", "train.micro_batch_size=1", *keys])
    assert merged_wgrads(config, resolve_layout(config, 2048), config.train.recompute) == merged


def test_one_gpu_does_not_merge_since_its_cuda_graphs_could_not():
    config = load_config(["deepseek-v2-lite", "train.micro_batch_size=1"])
    assert [merged_wgrads(config, resolve_layout(config, ranks), "none") for ranks in (1, 2)] == [1, 4]


class Sums:
    """Kernels whose operands are numbers."""

    def __init__(self):
        self.launches = []

    def weight_gradient(self, out, grad, x, groups, accumulate):
        self.merged_weight_gradient(out if accumulate else out.zero_(), [WgradOperands(grad, x, groups)])

    def merged_weight_gradient(self, out, parts):
        self.launches.append(len(parts))
        out += sum(part.grad for part in parts)


@pytest.mark.parametrize(("turn", "launches"), [(0, [2, 4, 4]), (1, [3, 4, 3]), (2, [4, 4, 2]), (3, [1, 4, 4, 1])])
def test_queues_take_turns_and_end_with_the_step(turn, launches):
    queue = WgradQueue(4, turn)
    for _ in range(2):
        kernels, out = Sums(), torch.tensor(torch.nan)
        queue.start_step(10)
        for number in range(10):
            queue.add(kernels, out, WgradOperands(2**number, None, None), accumulate=number > 0)
        assert out == 1023 and kernels.launches == launches


def test_a_reduction_that_would_miss_held_wgrads_is_an_error():
    queue, part = WgradQueue(4, 0), WgradOperands(1, None, None)
    queue.start_step(4)
    queue.add(Sums(), torch.zeros(()), part, accumulate=False)
    with pytest.raises(RuntimeError, match="still held back"):
        queue.add(Sums(), torch.zeros(()), part, accumulate=False)


def test_the_kernel_skips_its_fillers_and_empty_parts():
    from megatrain.kernels.triton.backend import TritonKernels

    class TwoParts:
        def __init__(self, kernels):
            self.kernels = kernels

        def merged_weight_gradient(self, out, parts):
            grad, x, groups = parts[2]
            nothing = [tiles._replace(data=tiles.data[:0]) for tiles in (grad, x)]
            empty = WgradOperands(*nothing, type(groups)(*map(torch.zeros_like, groups)))
            self.kernels.merged_weight_gradient(out, [parts[0], empty, parts[1]])

    kernels = TritonKernels(RECIPES["bf16"])
    (case,) = weight_cases(kernels, torch.device("cpu"), 20, 32, 16, 2)
    torch.testing.assert_close(case.call(TwoParts(kernels)), case.call(TwoParts(TorchKernels(kernels.recipe))))


def _most_parts(config):
    """The most parts in one GEMM. The definition adds them one by one, so merging must change no bit."""
    runs, merge = [], TorchKernels.merged_weight_gradient
    with (
        mock.patch.object(TorchKernels, "merges_weight_gradients", lambda _: True),
        mock.patch.object(TorchKernels, "merged_weight_gradient", autospec=True, side_effect=merge) as merged,
    ):
        for most in (4, 1):
            trainer = new_trainer(with_overrides(config, f"parallel.max_merged_wgrads={most}"))
            trainer.forward_backward(share(trainer))
            runs.append([piece.data for _, piece in snapshot(trainer, grads=True)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    return max((len(call.args[2]) for call in merged.call_args_list), default=1)


@pytest.mark.parametrize(
    ("layout", "most"),
    [("zero_stage=1", 4), ("zero_stage=2", 1), ("zero_stage=2 ep=2", 4), ("pp=2 schedule=dualpipev", 4)],
)
def test_no_wgrad_is_lost_or_comes_after_its_reduction(layout, most):
    keys = [f"parallel.{key}" for key in layout.split()]
    batch = f"train.global_batch_size={6 if 'pp' in layout else 12}"
    config = small_config(*keys, batch, "train.micro_batch_size=1", "model.num_nextn_predict_layers=0")
    assert max(run_ranks(2, _most_parts, config)) == most


@pytest.mark.parametrize("overlap", ["true", "false"])
def test_a_run_merges_as_many_as_fit_beside_overlap_whether_or_not_that_is_on(overlap):
    config = load_config(["deepseek-v2-lite", "parallel.ep=2", "train.micro_batch_size=1"])

    def memory_for(merged):
        tried = with_overrides(config, f"parallel.max_merged_wgrads={merged}")
        return (sum(fullest_rank(Job.of(tried, resolve_layout(tried, 16)))[1]) + 1e6) / SHARE_WITH_OVERLAP

    config_to_run = with_overrides(config, f"parallel.overlap={overlap}")
    assert settle_merged_wgrads(config_to_run, 16, memory_for(2)) == (config_to_run, None)
    settled, note = settle_merged_wgrads(config_to_run, 16, memory_for(1))
    assert settled.parallel.max_merged_wgrads == 1 and "parallel.max_merged_wgrads=1" in note

    # A resume keeps its number on larger GPUs, and on smaller ones as long as giving up overlap makes the room.
    assert settle_merged_wgrads(config_to_run, 16, memory_for(2), so_far=1)[0] == settled
    plain = with_overrides(config, "parallel.overlap=false")
    least = (sum(fullest_rank(Job.of(plain, resolve_layout(plain, 16)))[1]) + 1e6) / SHARE_WITH_OVERLAP
    assert settle_merged_wgrads(config_to_run, 16, least, so_far=2) == (config_to_run, None)
    assert "round differently" in settle_merged_wgrads(config_to_run, 16, least / 2, so_far=2)[1]


def test_a_rank_of_deepseek_v3_gathers_codes_and_sums_2048_rows():
    keys = [*LAYOUT.split(), "train.global_batch_size=128", "train.batch_ramp=null"]
    config = load_config(["deepseek-v3", *keys])
    counts = count_gathers(config, 2048, 1024)
    job = Job.of(config, resolve_layout(config, 2048))
    units = [unit for stage in job.stages[16] for unit, count in stage.runs for _ in range(count)]
    values = sum(weights.local for unit in units for weights in unit_weights(unit, job.sharding))
    assert 0.25 < counts.gathered / (4 * values) < 0.26
    assert counts.linear_fp32 < 1000 and max(counts.wgrad_rows) == 2048
    assert sum(rank_memory(job, 16)) == pytest.approx(counts.peak, rel=0.1)
