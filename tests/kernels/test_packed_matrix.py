"""Packed weights against FP64 products of the values that were packed."""

import random

import pytest
import torch

from megatrain.kernels.packed_matrix import Fp16Matrix, Fp32Matrix, pack_matrix
from megatrain.precision.decoding import BlockedWeight
from tests.small import relative_error

pytestmark = pytest.mark.skipif(not BlockedWeight.suits(1024, 1024), reason="needs oneDNN and FBGEMM on x86")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, Fp16Matrix), (torch.float32, Fp32Matrix)])
def test_any_shape_and_size_of_values_keeps_fp32s_accuracy(dtype, kind, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    tokens, rows, columns = choose.choice([1, 2, 17, 300]), choose.randint(1, 200), choose.randint(20, 1200)
    weight = (torch.randn(rows, columns) * 10 ** choose.uniform(-12, 12)).to(dtype).float()
    x = (torch.randn(columns, tokens) * 10 ** choose.uniform(-8, 8)).T  # beyond FP16's range, and not contiguous
    before = weight.clone()
    matrix = pack_matrix(weight)
    assert type(matrix) is kind and matrix.rows == rows and torch.equal(weight, before)
    assert (matrix.to_dense() - weight).abs().max() <= 2**-39 * weight.abs().max()
    assert relative_error(matrix.times(x), x.double() @ weight.double().T) < 1e-6


def test_one_value_that_needs_more_bits_keeps_the_matrix_in_fp32():
    weight = torch.ones(600, 1000)
    weight[-1, -1] = 1 + 2**-11
    assert torch.equal(pack_matrix(weight).to_dense(), weight)


@pytest.mark.parametrize("value", [0.0, 2.0**-120, -(2.0**127), 1 - 2**-8])
def test_the_ends_of_bf16s_range_are_kept(value):
    weight = torch.full((3, 40), value)
    assert torch.equal(pack_matrix(weight).times(torch.eye(40)), weight.T)


def test_another_quantised_engine_leaves_the_matrix_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "onednn")
    assert torch.equal(pack_matrix(torch.eye(40)).times(torch.eye(40)), torch.eye(40))
