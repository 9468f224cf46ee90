"""`benchmarks/count_step.py`: its rules against sums done by hand, and a ceiling on what a small step may cost."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.counting import kernels
from benchmarks.counting.categories import AROUND_RULE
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


def delta_block(keys, ranks):
    keys += " model.num_hidden_layers=1 model.first_k_dense_replace=0 model.layer_types=[linear_attention]"
    keys += " parallel.ep=8 model.vocab_size=1024 precision.recipe=fp8 train.micro_batch_size=1"
    return report(trace_step(load_config(["kimi-linear-48b", *keys.split()]), ranks, rank=0, rates=Rates()))


def test_32_context_ranks_each_scan_no_more_than_their_own_chunks():
    keys = "model.max_position_embeddings=131072 train.global_batch_size=1"
    few, many = (delta_block(f"{keys} parallel.cp={cp} data.seq_len={4096 * cp}", cp) for cp in (8, 32))
    memories_mb = 2 * 32 * 128 * 128 / 1e6  # in each pass, two matrices in FP32 go one way and one in BF16 the other
    assert many["sent_mb"]["alltoall_base over 32"] == pytest.approx(2 * 10 * memories_mb * 31 / 32, abs=0.1)
    assert many["moe_block"][AROUND_RULE]["gb"] < 1.05 * few["moe_block"][AROUND_RULE]["gb"]


def test_the_passes_around_the_delta_rule_take_under_a_tenth_of_a_block():
    block, values = delta_block("train.global_batch_size=8", 8)["moe_block"], 4096 * 32 * 128
    assert block["attention"]["gb"] == pytest.approx(207e-9 * values, rel=1e-3)
    # Each pass reads its inputs and writes its results: 30 bytes in the convolution, 14 in the decay, 16 in the gate.
    assert 60 <= block[AROUND_RULE]["gb"] * 1e9 / values <= 63
    assert block[AROUND_RULE]["estimate_ms"] < block["total"]["estimate_ms"] / 10
