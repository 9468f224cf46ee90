"""The real operations that the tuner chooses for: their sizes, and that their checks notice a faulty kernel."""

import pickle
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

pytest.importorskip("triton")

from megatrain.config import load_config
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.gemm_variant import GemmShape, GemmVariant
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.variants import VARIANTS
from megatrain.precision import Precision
from megatrain.precision.tuning import operations
from megatrain.precision.tuning.checks import examine
from megatrain.precision.tuning.operations import AttentionOperation, GemmOperation, gemm_operations
from megatrain.recipes import RECIPES
from tests.small import batch, new_trainer, small_config

CPU = torch.device("cpu")


def operations_of(*keys):
    config = load_config([*keys, "precision.backend=triton"])
    return {each.name: each for each in gemm_operations(config, 1, Precision(config.precision, torch.device("meta")))}


def test_deepseek_v3s_gemms_are_tried_at_their_real_sizes():
    found = operations_of("deepseek-v3", "parallel.ep=32", "parallel.tp=2")
    sizes = {name: (each.rows, each.experts, each.calls) for name, each in found.items()}
    assert sizes["fp8 grouped wgrad 4096x7168"] == (2048 * 8, 8, 59)
    assert sizes["fp8 dense forward 2112x7168"] == (2048, 1, 62)  # the latents, of a rank's own tokens
    assert sizes["fp8 dense dgrad 7168x8192"] == (4096, 1, 62)  # the output of its 64 heads, on all tokens
    assert "cublaslt" in found["fp8 dense dgrad 7168x8192"].candidates()
    assert "cublaslt" not in found["fp8 dense forward 2112x7168"].candidates()
    compiled = operations_of("deepseek-v3", "train.compile=true")
    assert not any("cublaslt" in each.candidates() for each in compiled.values())


def test_too_many_experts_are_cut_to_a_few_with_their_real_rows_and_still_weigh_as_all():
    found = operations_of("deepseek-v3")["fp8 grouped forward 4096x7168"]
    assert (found.experts, found.rows) == (9, 9 * 128)
    assert found.flops * found.calls == pytest.approx(59 * 2 * 4096 * 8 * 4096 * 7168)


def test_the_operations_are_the_gemms_that_a_step_runs(monkeypatch):
    def gemm(self, x, weight, groups, transposed=False):
        shape = GemmShape("dgrad" if transposed else "forward", groups is not None, True, *weight.data.shape[1:])
        ran[shape.name] += self.quantized
        return real(self, x, weight, groups, transposed)

    ran, real = Counter(), TorchKernels.gemm
    monkeypatch.setattr(TorchKernels, "gemm", gemm)
    config = small_config("precision.recipe=fp8", "train.global_batch_size=1", "train.recompute=none")
    new_trainer(config).forward_backward(batch(config, 1))
    listed = gemm_operations(config, 1, Precision(config.precision, CPU))
    assert {each.name: each.calls for each in listed if each.kind == "gemm"} == +ran


@dataclass(frozen=True)
class Faulty(GemmVariant):
    """The definition, with the fault that its name says."""

    def takes(self, gpu, shape):
        return True

    def gemm(self, gpu, x, weight, groups, transposed):
        out = TorchKernels.gemm(gpu, x, weight, groups, transposed)
        if self.name == "one row is a tenth too large":
            out[3] *= 1.1
        return out

    def weight_gradient(self, gpu, out, grad, x, groups, accumulate):
        before = out.clone()
        TorchKernels.weight_gradient(gpu, out, grad, x, groups, accumulate and self.name != "never adds")
        if self.name == "skips empty experts":
            out[groups.counts == 0] = before[groups.counts == 0]


@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        ("forward", "one row is a tenth too large"),
        ("dgrad", "one row is a tenth too large"),
        ("wgrad", "never adds"),
        ("wgrad", "skips empty experts"),
    ],
)
def test_a_faulty_gemm_fails_its_check(operation, fault, monkeypatch):
    for name in ("right", fault):
        monkeypatch.setitem(VARIANTS, name, Faulty(name))
    tried = GemmOperation.of(TritonKernels(RECIPES["bf16"]), CPU, GemmShape(operation, True, False, 48, 32), 2000, 3)
    tried = pickle.loads(pickle.dumps(tried))  # as a child gets it
    assert examine(tried, "right").problem is None
    assert examine(tried, fault).is_faulty


def test_attention_that_is_not_causal_fails_its_check(monkeypatch):
    tried = AttentionOperation("attention", "attention", 1, 1, CPU, (2, 70, 2, 24, 16))
    assert examine(tried, "flash").problem is None
    not_causal = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(operations, "attention", lambda *qkv, scale, kernel: not_causal(*qkv, scale=scale))
    assert examine(tried, "flash").is_faulty
