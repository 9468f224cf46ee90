"""The kernels for a token's streams: against their definitions, compiled, and inside a model."""

import pytest
import torch

pytest.importorskip("triton")

from megatrain.kernels.cases.streams import stream_cases
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import record_launches
from megatrain.precision.selfcheck import Shapes
from megatrain.recipes import RECIPES
from tests.kernels.test_triton import compiled_cases, unwritten_memory_is_nan  # noqa: F401
from tests.small import HYPER, K3, small_config

CPU = torch.device("cpu")
STREAMS = {f"{name}_streams{suffix}" for name in ("gate", "add_to", "pool") for suffix in ("", "_backward")}


@pytest.mark.usefixtures("unwritten_memory_is_nan")
@pytest.mark.parametrize(("recipe", "shape"), [("fp32", (2, 1030, 3, 2)), ("bf16", (9, 40, 4, 1))])
def test_each_kernel_matches_its_definition(recipe, shape):
    """The first shape takes two steps along the channels, and the second two programs of pooling's backward."""
    with record_launches() as launches:
        cases = stream_cases(TritonKernels(RECIPES[recipe]), CPU, *shape)
        errors = {case.name: (case.error(), case.tolerance) for case in cases}
    assert {name: error for name, (error, tolerance) in errors.items() if not error <= tolerance} == {}
    assert {launch.name for launch in launches} >= STREAMS


@pytest.mark.parametrize(
    ("capability", "hidden", "streams"),
    [(90, 7168, 4), *(pytest.param(*each, marks=pytest.mark.manual) for each in [(80, 4096, 8), (100, 4096, 2)])],
)
def test_they_compile_without_spills(capability, hidden, streams, tmp_path):
    kernels = TritonKernels(RECIPES["bf16"], capability=capability)
    cases = stream_cases(kernels, torch.device("meta"), 4096, hidden, streams, 8)
    stacks = {
        (name, launch.name): stack for name, launch, stack, _ in compiled_cases(kernels, cases, tmp_path, STREAMS)
    }
    assert {kernel for _, kernel in stacks} == STREAMS
    assert {name: stack for name, stack in stacks.items() if stack} == {}


@pytest.mark.parametrize(("keys", "expected"), [("", (1, 0)), (HYPER, (3, 0)), (K3, (1, 2))])
def test_the_self_check_takes_them_for_a_model_that_runs_them(keys, expected):
    assert Shapes.of(small_config(*keys.split()), 1, CPU).state == expected
