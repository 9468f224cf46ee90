"""The choice of a GEMM's variant, the multiprocessors left to NCCL, and weight gradients that split their tokens."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from megatrain.kernels.emulation import values_of
from megatrain.kernels.gemm_variant import EVERY_SHAPE, GemmShape
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import record_launches
from megatrain.recipes import RECIPES

FP8 = RECIPES["fp8"]


def launches_of(kernels, n, k, tokens=16384):
    """Those of the forward GEMM, dgrad and wgrad of a dense weight [n, k]."""
    with torch.device("meta"):
        x, grad = (kernels.cast(torch.empty(tokens, size).bfloat16(), FP8.activations, True, True) for size in (k, n))
        master = torch.empty(1, n, k)
    weight = kernels.cast_weight(master, True)
    with record_launches() as launches:
        kernels.gemm(x.rows, weight.rows, None)
        kernels.gemm(grad.rows, weight.columns, None, True)
        kernels.weight_gradient(master, grad.columns, x.columns, None, True)
    return launches


def test_a_choice_reaches_its_own_operation_and_shape_only():
    kernels = TritonKernels(FP8, variants={GemmShape("dgrad", False, True, 2048, 1024).name: "triton-narrow"})
    assert [job.numbers["WIDE"] for job in launches_of(kernels, 2048, 1024)[:3]] == [1, 0, 1]
    assert [job.numbers["WIDE"] for job in launches_of(kernels, 1024, 2048)[:3]] == [1, 1, 1]

    kernels = replace(kernels, variants={EVERY_SHAPE: "triton-3-stages"})
    assert [job.numbers["STAGES"] for job in launches_of(kernels, 2048, 1024)[:3]] == [3, 3, 3]
    plain = replace(kernels, recipe=FP8.unquantized)
    assert plain.variant(GemmShape("forward", False, False, 2048, 1024)).name == "cublas"


def test_reserved_multiprocessors_get_no_resident_program_and_change_no_sum():
    alone, sharing = (launches_of(TritonKernels(FP8, reserved=reserved), 1024, 1024) for reserved in (0, 20))
    assert [job.grid for job in alone[:2]] == [(132,), (132,)]
    assert [job.grid for job in sharing[:2]] == [(112,), (112,)]
    assert [job.grid for job in alone[2:]] == [job.grid for job in sharing[2:]]


@pytest.mark.parametrize(("n", "k"), [(832, 1024), (1536, 512), (2048, 256), (1024, 1024), (1024, 512), (1024, 4096)])
def test_the_small_presets_weight_gradients_fill_one_wave(n, k):
    programs, parts = launches_of(TritonKernels(FP8), n, k)[2].grid
    assert 100 <= programs * parts <= 132


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_weight_gradient_in_uneven_parts_equals_the_whole_product(accumulate):
    torch.manual_seed(0)
    kernels, tokens = TritonKernels(FP8), 3 * 1024 + 70  # 25 steps, of which the last is partial
    grad, x = (
        kernels.cast(torch.randn(tokens, size).bfloat16(), FP8.activations, False, True).columns for size in (48, 32)
    )
    out = torch.randn(1, 48, 32) * 50
    expected = values_of(grad).double().T @ values_of(x).double() + (out[0] if accumulate else 0)
    with record_launches() as launches:
        kernels.weight_gradient(out, grad, x, None, accumulate)
    assert [(job.name, job.grid) for job in launches] == [("weight_gradient", (1, 3)), ("sum_parts", (2,))]
    torch.testing.assert_close(out[0].double(), expected, rtol=0, atol=1e-3)
