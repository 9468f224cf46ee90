"""Clamped SwiGLU, SiTU and square-root-softplus scores on both back ends: worked values, extremes, FP8, and spills."""

import math
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from megatrain.kernels.cases import MlpOptions, cases  # noqa: E402
from megatrain.kernels.cases.heads import DEEPSEEK_HEADS  # noqa: E402
from megatrain.kernels.definitions import TorchKernels  # noqa: E402
from megatrain.kernels.definitions.routing import RoutingRule  # noqa: E402
from megatrain.kernels.emulation import values_of  # noqa: E402
from megatrain.kernels.triton.backend import TritonKernels  # noqa: E402
from megatrain.recipes import RECIPES  # noqa: E402
from megatrain.spec.activation import Activation  # noqa: E402
from tests.kernels.test_triton import compiled, unwritten_memory_is_nan  # noqa: E402, F401
from tests.model import moe_reference  # noqa: E402

CLAMPED, SITU = Activation(limit=10.0), Activation(gate_cap=4.0, up_cap=25.0)
KEYS = {
    CLAMPED: SimpleNamespace(hidden_act="silu", swiglu_limit=10),
    SITU: SimpleNamespace(hidden_act="situ", activation_situ_beta=4, activation_situ_linear_beta=25),
}
each_backend = pytest.mark.parametrize("backend", [TorchKernels, TritonKernels], ids=["torch", "triton"])


@each_backend
def test_the_worked_values(backend):
    kernels, h = backend(RECIPES["fp32"]), torch.tensor([[12.0, 1, math.nan, 1, -30, 1, 1, math.nan]])
    clamped, situ = (kernels.swiglu(h, None, None, False, each)[0].data[0] for each in (CLAMPED, SITU))
    assert [clamped[0], *situ[:2]] == pytest.approx([-99.9955, -82.9527, 0.715818], rel=1e-6)
    assert clamped[2:].isnan().all() and situ[2:].isnan().all()
    rule = RoutingRule(3, 1, scoring="sqrtsoftplus")
    scores = kernels.route(torch.tensor([[0.0, 2, -2]]), torch.eye(3), torch.zeros(3), rule).scores
    assert scores[0].tolist() == pytest.approx([0.832555, 1.458399, 0.356270], abs=1e-6)


@each_backend
@pytest.mark.parametrize("activation", KEYS, ids=["clamped", "SiTU"])
def test_every_value_and_gradient_is_precise_from_tiny_inputs_to_huge_ones(backend, activation):
    sizes = torch.cat([torch.logspace(-6, 4, 40), torch.tensor([10.0])])
    values = torch.cat([-sizes, sizes])
    gate, up = (each.double().requires_grad_() for each in torch.meshgrid(values, values, indexing="ij"))
    want = moe_reference.activation(gate, up, KEYS[activation])
    want_grads = torch.autograd.grad(want.sum(), [gate, up])

    kernels = backend(RECIPES["fp32"])
    hidden, kept = kernels.swiglu(torch.cat([gate, up], 1).detach().float(), None, None, True, activation)
    torch.testing.assert_close(hidden.data.double(), want.detach(), rtol=1e-5, atol=1e-30)
    grads = kernels.swiglu_backward(torch.ones_like(hidden.data), kept, None, None, activation)[0].rows.data.chunk(2, 1)
    for found, exact, dim in zip(grads, want_grads, (0, 1), strict=True):  # a slope passes through 0, or ends there
        assert ((found - exact).abs() <= 1e-5 * exact.abs().amax(dim, keepdim=True) + 1e-30).all()


@each_backend
@pytest.mark.parametrize(("recipe", "width"), [("fp8", 128), ("fp8", 40), ("mxfp8", 128)])
def test_fp8_remembers_which_values_the_clamp_cut_off(backend, recipe, width):
    """E4M3 rounds all from 9.5 to 10.5 to the limit itself."""
    kernels, near = backend(RECIPES[recipe]), torch.linspace(9, 11, width).bfloat16()
    h = torch.cat([near, near.flip(0) * (-1) ** torch.arange(width)])[None]
    kept = kernels.swiglu(h, None, None, True, CLAMPED)[1]
    grad = kernels.swiglu_backward(torch.ones_like(near)[None], kept, None, None, CLAMPED)[0].rows
    assert torch.equal(values_of(grad) == 0, h.abs() > 10)


@each_backend
def test_square_root_softplus_has_a_finite_and_precise_gradient_however_low_the_logit(backend):
    logits = torch.cat([torch.tensor([-1e4, -200, -110, -90]), torch.linspace(-80, 30, 111), torch.tensor([1e4])])[
        :, None
    ]
    kernels, rule = backend(RECIPES["fp32"]), RoutingRule(1, 1, scoring="sqrtsoftplus", normalises=False)
    out = kernels.route(logits, torch.eye(1), torch.zeros(1), rule)
    inputs = logits, torch.eye(1), out.expert_ids, out.scores, rule, None
    grad = kernels.route_backward(torch.ones_like(logits), None, *inputs)[0]
    exact = torch.logaddexp(logits.double(), torch.zeros(())).sqrt()
    torch.testing.assert_close(out.scores.double(), exact, rtol=1e-5, atol=1e-19)
    slope = (logits.double().sigmoid() / (2 * exact)).nan_to_num()
    torch.testing.assert_close(grad.double(), slope, rtol=1e-5, atol=1e-19)


V4_RULE = RoutingRule(384, 6, scoring="sqrtsoftplus", factor=2.5)
MODELS = {
    "V4": (7168, 3072, 8, 6, V4_RULE, MlpOptions(CLAMPED)),
    "K3": (7168, 3072, 8, 16, RoutingRule(896, 16), MlpOptions(SITU, latent=3584)),
}
CHANGED = ("swiglu", "route")


@pytest.mark.parametrize(
    ("recipe", "width"),
    [
        ("fp8", 128),
        *(
            pytest.param(*each, marks=pytest.mark.manual)
            for each in [("fp8", 73), ("mxfp8", 128), ("bf16", 73), ("fp32", 9)]
        ),
    ],
)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("unwritten_memory_is_nan")
def test_the_cases_match_their_definitions(name, recipe, width):
    *_, rule, mlps = MODELS[name]
    tokens = 70 if recipe == "mxfp8" else 20  # there SiTU's backward takes 64 rows at a time
    sizes = tokens, 32, width, 2, 2
    options = {"router": rule, "mlps": mlps._replace(latent=mlps.latent and 16), "exchange": False}
    checked = []
    for case in cases(TritonKernels(RECIPES[recipe]), torch.device("cpu"), *sizes, **options):
        if case.name.startswith(CHANGED):
            assert case.error() <= case.tolerance, case.name
            checked.append(case.name)
        if case.name == "padded_groups":
            break
    assert len(checked) == 6


@pytest.mark.parametrize(
    ("recipe", "capability"),
    [
        ("fp8", 90),
        *(
            pytest.param(*each, marks=pytest.mark.manual)
            for each in [("bf16", 90), ("bf16", 80), ("fp8", 89), ("mxfp8", 100), ("mxfp8", 120)]
        ),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_they_compile_without_spills(name, recipe, capability, tmp_path):
    *sizes, rule, mlps = MODELS[name]
    shape = 4096, *sizes, True, DEEPSEEK_HEADS, rule, False, None, mlps
    kernels = TritonKernels(RECIPES[recipe], capability=capability)
    wanted = ["swiglu", "swiglu_backward", "route", "route_backward"]
    # As in test_triton.py: the limit on registers was fitted to Triton 3.6 and 3.7.
    is_fitted = triton.__version__.startswith(("3.6", "3.7"))
    stacks = {
        case: stack if is_fitted or "maxnreg" not in launch.numbers else max(0, stack - 8)
        for case, launch, stack, _ in compiled(kernels, shape, tmp_path, wanted)
    }
    assert len(stacks) == 6 and not any(stacks.values()), stacks
