"""The kernels for a token's streams on a GPU, against their definitions."""

import pytest
import torch

from megatrain.kernels.cases.streams import stream_cases
from megatrain.precision.choice import turn_off_tf32
from tests.precision.layers import new_precision

pytestmark = [pytest.mark.gpu, pytest.mark.hardware("tests/kernels interprets and compiles the same kernels")]


@pytest.mark.parametrize("shape", [(4096, 7168, 4, 8), (133, 200, 3, 1)], ids=str)
@pytest.mark.parametrize("recipe", ["bf16", "fp32"])
def test_each_kernel_matches_its_definition(recipe, shape):
    turn_off_tf32()
    for case in stream_cases(new_precision(recipe, "triton", "cuda").kernels, torch.device("cuda"), *shape):
        assert case.error() <= case.tolerance, case.name
