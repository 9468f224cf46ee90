"""Kernels and whole layers on a GPU, against their definitions."""

import pytest
import torch
import torch.nn.functional as F

from megatrain.kernels import delta_rule
from megatrain.kernels.cases import cases
from megatrain.precision import Precision
from megatrain.precision.choice import checked_precision, turn_off_tf32
from megatrain.schema.precision import PrecisionConfig
from tests import simulator
from tests.gpu.needs import skip_unless_native
from tests.precision.layers import Network, new_precision
from tests.small import relative_error, small_config

pytestmark = pytest.mark.gpu
TOKENS = 40 if simulator.is_active() else 1000  # the interpreter takes milliseconds for each
LARGE = [(4096, 7168, 2048, 8, 8), (3000, 2048, 1408, 64, 6)]  # DeepSeek-V3's shape, and V2-Lite's
SHAPES = [(133, 200, 73, 5, 2), (1, 128, 128, 2, 1)]
SHAPES += [pytest.param(shape, marks=pytest.mark.hardware("too large to interpret")) for shape in LARGE]
ELSEWHERE = pytest.mark.hardware("tests/kernels interprets the same kernels")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("recipe", "power_of_two"),
    [("fp8", True), ("fp8", False), pytest.param("mxfp8", True, marks=ELSEWHERE), ("bf16", True)],
)
def test_each_kernel_matches_its_definition(shape, recipe, power_of_two):
    skip_unless_native(recipe)
    turn_off_tf32()
    config = PrecisionConfig(recipe=recipe, backend="triton", power_of_two_scales=power_of_two)
    device = torch.device("cuda")
    for case in cases(Precision(config, device).kernels, device, *shape):
        assert case.error() <= case.tolerance, case.name


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("recipe", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2), ("fp8", 0.15)])
@pytest.mark.parametrize("in_place", [False, True])
def test_gradients_are_right_and_repeatable(recipe, tolerance, backend, in_place):
    turn_off_tf32()
    with torch.device("cuda"):
        network = Network(new_precision(recipe, backend, "cuda"), d=384, inner=256, experts=5)
        inputs = network.inputs(TOKENS)
    network.precision.accumulate_in_place = in_place
    found = network.gradients(inputs)
    assert all(map(torch.equal, found, network.gradients(inputs)))
    for got, want in zip(found, network.gradients(inputs, network.reference), strict=True):
        assert relative_error(got, want) < tolerance


@pytest.mark.parametrize("recipe", ["bf16", "fp8", pytest.param("mxfp8", marks=ELSEWHERE), "fp4_qat"])
def test_the_host_never_waits(recipe, request):
    skip_unless_native(recipe)  # the emulation reads the experts' sizes
    with torch.device("cuda"):
        network = Network(new_precision(recipe, "auto", "cuda"), d=256, inner=128)
        inputs = network.inputs(TOKENS)
    network.gradients(inputs)
    torch.cuda.set_sync_debug_mode("error")
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    with network.precision.watch_underflow():
        network.gradients(inputs)


@pytest.mark.parametrize("recipe", ["fp32", "bf16", "fp8"])
def test_no_back_end_is_passed_over(recipe):
    skip_unless_native(recipe)
    config = small_config(f"precision.recipe={recipe}")
    description = checked_precision(config, 1, torch.device("cuda"), lambda x: [x]).describe()
    assert "WARNING" not in description and ("Triton" in description) == (recipe != "fp32")


def test_flas_kernel_matches_the_definition():
    pytest.importorskip("fla")
    for values in (128, 256):  # context parallelism doubles them
        assert delta_rule._checked_fla(torch.device("cuda", 0), (128, values)), "it failed its self-check"
    q, k, v, g = torch.randn(4, 2, 300, 3, 128, generator=torch.Generator().manual_seed(0)).cuda()
    inputs = q, F.normalize(k, dim=-1), v.bfloat16(), -0.1 * g.abs(), q[..., 0].sigmoid()
    want = delta_rule.recurrent(*inputs, q.new_zeros(2, 3, 128, 128))[0]
    assert relative_error(delta_rule.delta_rule(*inputs), want) < 0.03
