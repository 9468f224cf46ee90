"""`benchmarks/count_step.py`: its rules against sums done by hand, and a ceiling on what a small step may cost."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.counting import kernels
from benchmarks.counting.costs import Rates
from benchmarks.counting.report import report
from benchmarks.counting.trace import trace_step
from megatrain.config import load_config
from megatrain.kernels.triton.launch import KERNELS, KernelLaunch

T, N, K = 1024, 256, 512
LOAD = kernels.Load(slots=0, experts=1)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def fp8_gemm():
    reads = {"A": meta(T, K, dtype=torch.uint8), "A_SCALES": meta(4, T), "B": meta(1, N, K, dtype=torch.uint8)}
    writes = {"OUT": meta(T, N, dtype=torch.bfloat16)}
    return KernelLaunch("gemm", (16,), reads, writes, {"M": T, "E": 1, "N": N, "K": K, "WIDE": 0})


def test_a_gemm_costs_its_flops_in_whole_waves():
    cost = kernels.kernel_cost(fp8_gemm(), "any", LOAD, Rates())
    assert (cost.flops, cost.moved) == (2 * T * N * K, T * K + 16 * T + N * K + 2 * T * N)
    assert cost.seconds == pytest.approx(2 * 128 * 128 * K / (1100e12 / 132) + 2e-6)


def test_a_kernel_that_multiplies_is_refused_without_a_rule(monkeypatch):
    assert kernels.multiplies(KERNELS["gemm"]) and not kernels.multiplies(KERNELS["cast"])
    monkeypatch.delitem(kernels.MULTIPLYING, "gemm")
    with pytest.raises(NotImplementedError, match="gemm multiplies matrices"):
        kernels.kernel_cost(fp8_gemm(), "any", LOAD, Rates())


def test_a_micro_batch_of_small_stays_within_its_launches_and_bytes():
    config = load_config(["small", "model.num_hidden_layers=2", "model.vocab_size=32768"])
    counts = report(trace_step(config, ranks=1, rank=0, rates=Rates()))
    total = counts["micro_batch"]["total"]
    assert counts["moe_block"]["total"]["launches"] <= 80
    assert 100 < total["launches"] <= 360
    assert 10 < total["gb"] <= 39
