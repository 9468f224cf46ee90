"""The kernels that normalise, rotate and group heads: against their definitions, and what they compile to."""

import pytest
import torch

pytest.importorskip("triton")

from megatrain.kernels.cases.head_rotation import head_rotation_cases
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import record_launches
from megatrain.recipes import RECIPES
from tests.kernels.test_triton import compiled, unwritten_memory_is_nan  # noqa: F401

NAMES = {"rotate_heads", "rotate_heads_backward"}


@pytest.mark.parametrize(("recipe", "shape"), [("bf16", (3, 6, 512, 64)), ("fp32", (5, 3, 22, 6))])
@pytest.mark.usefixtures("unwritten_memory_is_nan")
def test_each_kernel_matches_its_definition(recipe, shape):
    with record_launches() as launches:
        for case in head_rotation_cases(TritonKernels(RECIPES[recipe]), torch.device("cpu"), *shape):
            assert case.error() <= case.tolerance, case.name
    assert {launch.name for launch in launches} == NAMES


def test_they_compile_for_hopper_without_spills(tmp_path):
    results = compiled(TritonKernels(RECIPES["bf16"]), (4096, 64, 512, 64), tmp_path, NAMES, head_rotation_cases)
    assert [stack for _, _, stack, _ in results] == [0] * 4
