"""The kernels that only one kind of layer or connection runs: against their definitions, compiled, and self-checked.

Those of sparse attention have `test_sparse_attention.py`.
"""

import pytest
import torch

pytest.importorskip("triton")

from megatrain.kernels import split_heads
from megatrain.kernels.streams import gating_cases, pooling_cases
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import record_launches
from megatrain.precision import Precision
from megatrain.precision.grouped import head_rotation_cases
from megatrain.precision.selfcheck import Shapes
from megatrain.recipes import RECIPES
from tests.deepseek_v4 import COMPRESSED
from tests.kernels.test_triton import compiled_cases, unwritten_memory_is_nan  # noqa: F401
from tests.small import GROUPED, HYPER, K3, small_config

CPU, META = torch.device("cpu"), torch.device("meta")
manual = pytest.mark.manual
OPERATIONS = {
    gating_cases: ("gate_streams", "add_to_streams"),
    pooling_cases: ("pool_streams",),
    split_heads.cases: ("split_heads",),
    head_rotation_cases: ("rotate_heads",),
}


def kernels_of(cases):
    return {name + suffix for name in OPERATIONS[cases] for suffix in ("", "_backward")}


@pytest.mark.usefixtures("unwritten_memory_is_nan")
@pytest.mark.parametrize(
    ("cases", "recipe", "tokens", "sizes"),
    [
        (gating_cases, "fp32", 2, (1030, 3)),  # two steps along the channels
        (gating_cases, "bf16", 9, (40, 4)),
        (pooling_cases, "fp32", 2, (1030, 2)),
        (pooling_cases, "bf16", 9, (40, 1)),  # two programs of backward
        (split_heads.cases, "fp32", 9, (22, 6)),
        (split_heads.cases, "bf16", 70, (128, 64)),  # three blocks of tokens
        (head_rotation_cases, "fp32", 5, (3, 22, 6)),
        (head_rotation_cases, "bf16", 3, (6, 512, 64)),
    ],
)
def test_each_kernel_matches_its_definition(cases, recipe, tokens, sizes):
    with record_launches() as launches:
        for case in cases(TritonKernels(RECIPES[recipe]), CPU, tokens, sizes):
            assert case.error() <= case.tolerance, case.name
    assert {launch.name for launch in launches} >= kernels_of(cases)


@pytest.mark.parametrize(
    ("cases", "capability", "sizes"),
    [
        (gating_cases, 90, (7168, 4)),
        (pooling_cases, 90, (7168, 8)),
        (split_heads.cases, 90, (128, 64)),
        (head_rotation_cases, 90, (64, 512, 64)),
        pytest.param(gating_cases, 80, (4096, 8), marks=manual),
        pytest.param(gating_cases, 100, (4096, 2), marks=manual),
        pytest.param(pooling_cases, 80, (4096, 8), marks=manual),
        pytest.param(pooling_cases, 100, (4096, 8), marks=manual),
    ],
)
def test_they_compile_without_spills(cases, capability, sizes, tmp_path):
    kernels = TritonKernels(RECIPES["bf16"], capability=capability)
    results = list(compiled_cases(kernels, cases(kernels, META, 4096, sizes), tmp_path, kernels_of(cases)))
    assert {launch.name for _, launch, _, _ in results} == kernels_of(cases)
    assert {name: stack for name, _, stack, _ in results if stack} == {}


@pytest.mark.parametrize(
    ("keys", "cases"),
    [(HYPER, gating_cases), (K3, pooling_cases), (GROUPED, split_heads.cases), (COMPRESSED, head_rotation_cases)],
    ids=["hyper-connections", "attention residuals", "grouped-query attention", "compressed attention"],
)
def test_the_self_check_and_doctor_take_them_only_for_a_model_that_runs_them(keys, cases):
    config = small_config(*keys.split(), "precision.backend=triton")
    with record_launches() as launches:
        for case in Shapes.of(config, 1, META).layer_cases(Precision(config.precision, META)):
            case.run()
    every = {name for each in OPERATIONS for name in kernels_of(each)}
    assert {launch.name for launch in launches} & every == kernels_of(cases)
