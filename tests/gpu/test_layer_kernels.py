"""The kernels that only one kind of layer or connection runs, on a GPU, against their definitions."""

import pytest
import torch

from megatrain.kernels import split_heads
from megatrain.kernels.streams import gating_cases, pooling_cases
from megatrain.model.layers import delta_attention
from megatrain.precision.choice import turn_off_tf32
from megatrain.precision.grouped import head_rotation_cases
from tests.precision.layers import new_precision

pytestmark = [pytest.mark.gpu, pytest.mark.hardware("tests/kernels interprets and compiles the same kernels")]


@pytest.mark.parametrize(
    ("cases", "real_sizes", "odd_sizes"),
    [
        (gating_cases, (7168, 4), (200, 3)),
        (pooling_cases, (7168, 8), (200, 1)),
        (split_heads.cases, (128, 64), (22, 6)),
        (head_rotation_cases, (64, 512, 64), (3, 22, 6)),
        (delta_attention.cases, (32, 128, 4), (3, 22, 3)),
    ],
)
@pytest.mark.parametrize("recipe", ["bf16", "fp32"])
def test_each_kernel_matches_its_definition(recipe, cases, real_sizes, odd_sizes):
    turn_off_tf32()
    kernels = new_precision(recipe, "triton", "cuda").kernels
    for tokens, sizes in ((4096, real_sizes), (133, odd_sizes)):
        for case in cases(kernels, torch.device("cuda"), tokens, sizes):
            assert case.error() <= case.tolerance, case.name
