"""What the layers compute."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megatrain.kernels.definitions import linear as definitions
from megatrain.kernels.groups import HostGroups
from megatrain.precision import RMSNorm, routed_experts, swiglu_mlp
from tests.precision.layers import Network, activations, new_linear, new_precision
from tests.precision.recipe_oracle import Recipe
from tests.quant.oracle import rounded
from tests.small import relative_error

BACKENDS = ["torch", "triton"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("recipe", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2), ("fp8", 0.15)])
def test_output_and_every_gradient_match_autograd(recipe, tolerance, backend):
    network = Network(new_precision(recipe, backend))
    inputs = network.inputs()
    for found, expected in zip(network.gradients(inputs), network.gradients(inputs, network.reference), strict=True):
        assert relative_error(found, expected) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("power_of_two", [True, False])
def test_a_linear_layer_follows_the_fp8_recipe(backend, power_of_two):
    precision = new_precision("fp8", backend, power_of_two_scales=power_of_two)
    layer, x = new_linear(precision, 200, 130), activations(precision, 150, 200)
    grad = activations(precision, 150, 130).detach() * 2.0**-40  # as small as a loss over many tokens makes it
    y = layer(x)
    y.backward(grad)
    expected = Recipe(power_of_two).linear(x, layer.weight, grad)
    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    assert relative_error(y, expected[0]) < 2e-4  # a sum in another order tips a few roundings to BF16
    assert relative_error(x.grad, expected[1]) < 2e-4
    assert relative_error(layer.weight.grad, expected[2]) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("inner", "power_of_two"), [(128, True), (72, False)])
def test_experts_follow_the_fp8_recipe_with_tiles_and_blocks_of_their_own(backend, inner, power_of_two, monkeypatch):
    monkeypatch.setattr(definitions, "ELEMENTS_AT_ONCE", 1)
    precision, d, experts = new_precision("fp8", backend, power_of_two_scales=power_of_two), 136, 4
    gate_up, down = (new_linear(precision, *size, experts=experts) for size in [(d, 2 * inner), (inner, d)])
    x, grad = activations(precision, 180, d), activations(precision, 180, d).detach()
    ids = torch.tensor([0] * 140 + [2] * 30 + [3] + [-1] * 9)[torch.randperm(180)]
    weights = torch.rand(180, 1, requires_grad=True)
    y = routed_experts(x, ids[:, None], weights, gate_up, down, assignments=171)
    y.backward(grad)
    for expert in (0, 2, 3):
        own, matrices = ids == expert, [layer.weight.chunk(experts)[expert] for layer in (gate_up, down)]
        expected = Recipe(power_of_two).expert(x[own], weights[own, 0], *matrices, grad[own])
        found = (
            y[own],
            x.grad[own],
            weights.grad[own, 0],
            *(k.weight.grad.chunk(experts)[expert] for k in (gate_up, down)),
        )
        for got, want in zip(found, expected, strict=True):
            assert relative_error(got, want) < 1e-3
    for unused in (y[ids < 0], x.grad[ids < 0], weights.grad[ids < 0], down.weight.grad.chunk(experts)[1]):
        assert unused.eq(0).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_fusing_the_norm_changes_nothing(backend):
    network = Network(new_precision("fp8", backend), d=136)
    x, layer, norm = network.inputs(9)[0], network.first, network.norm
    results = [
        (y, *torch.autograd.grad(y.sum(), (x, layer.weight, norm.weight))) for y in (layer(x, norm), layer(norm(x)))
    ]
    assert all(map(torch.equal, *results))


def test_bf16_weight_gradients_are_never_rounded_to_bf16():
    precision = new_precision("bf16")
    layer, x, grad = new_linear(precision, 30, 20), activations(precision, 50, 30), activations(precision, 50, 20)
    layer(x).backward(grad.detach())
    assert relative_error(layer.weight.grad, grad.double().T @ x.double()) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
@pytest.mark.parametrize(("tokens", "chosen"), [(5, 1), (5, -1), (0, 1)])
def test_idle_experts_get_exactly_zero_from_buffers_full_of_nan(backend, recipe, tokens, chosen, request):
    network = Network(new_precision(recipe, backend))
    x, ids, weights = network.inputs(tokens)
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    routed_experts(x, ids.fill_(chosen), weights, network.all_gate_up, network.all_down).sum().backward()
    assert x.grad.isfinite().all() and weights.grad.isfinite().all()
    for layer in (network.all_gate_up, network.all_down):
        before, busy, after = layer.weight.grad.chunk(3)
        assert before.eq(0).all() and after.eq(0).all() and busy.isfinite().all()
        assert busy.ne(0).any() == (tokens > 0 and chosen == 1)


@pytest.mark.parametrize("recipe", ["fp32", "fp8"])
def test_recomputation_gives_identical_gradients(recipe):
    network = Network(new_precision(recipe))
    inputs = network.inputs()
    again = network.gradients(inputs, lambda *inputs: checkpoint(network, *inputs, use_reentrant=False))
    assert all(map(torch.equal, again, network.gradients(inputs)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_gives_the_training_output(backend):
    network = Network(new_precision("fp8", backend))
    inputs = network.inputs(4)
    with torch.inference_mode():
        first = network(*inputs)
    assert torch.equal(first, network.gradients(inputs)[0])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_infinity_reach_the_output_and_the_gradients(bad):
    network = Network(new_precision())
    x = network.inputs()[0]
    spoilt = x.detach().index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(bad).bfloat16())
    assert not swiglu_mlp(spoilt, network.gate_up, network.down)[3].isfinite().any()
    swiglu_mlp(x, network.gate_up, network.down).backward(spoilt)
    assert not any(leaf.grad.isfinite().all() for leaf in (x, network.gate_up.weight, network.down.weight))


@pytest.mark.parametrize("backend", BACKENDS)
def test_backward_keeps_one_byte_for_each_input_of_a_gemm(backend):
    network = Network(new_precision("fp8", backend), d=128, inner=128, experts=2)
    x, ids, weights = network.inputs(128)

    def saved_by(run):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            run()
        return sum(saved) / x.numel() / (1 + 4 / 128)

    assert saved_by(lambda: network.first(x)) == 1
    assert saved_by(lambda: swiglu_mlp(x, network.gate_up, network.down)) == 1 + 2
    ids = torch.arange(2).expand(128, 2)
    assert 5 < saved_by(lambda: routed_experts(x, ids, weights, network.all_gate_up, network.all_down)) < 5.4


@pytest.mark.parametrize("backend", BACKENDS)
def test_dequantized_is_the_weight_that_forward_uses(backend):
    precision = new_precision("fp8", backend)
    layer, head = new_linear(precision, 130, 70, experts=2), new_linear(precision, 130, 70, protected=True)
    assert torch.equal(layer.dequantized().double(), torch.cat([rounded(w, (128, 128)) for w in layer.weight.chunk(2)]))
    assert torch.equal(head.dequantized(torch.bfloat16), head.weight.bfloat16())
    assert torch.equal(head(torch.eye(130)[None])[0].T, head.weight.bfloat16())


def test_a_norm_on_its_own_takes_any_shape():
    norm, x = RMSNorm(6, 0.5), torch.randn(2, 3, 6)
    assert torch.allclose(norm(x), x / (x.square().mean(-1, keepdim=True) + 0.5).sqrt())


@pytest.mark.parametrize("recipe", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize("tokens", [1, 2, 30])
def test_the_shortcuts_for_a_few_tokens_change_no_bit(recipe, tokens, monkeypatch):
    network = Network(new_precision(recipe), experts=6)
    x = network.inputs(tokens)[0]
    routing_weights, expert_ids = torch.rand(tokens, 6).topk(4)
    assert isinstance(network.all_down.kernels.group(expert_ids, 6, 4 * tokens, backward=False), HostGroups)
    with torch.no_grad():
        found = network(x, expert_ids, routing_weights)
        monkeypatch.setattr("megatrain.kernels.definitions.linear.is_traced", lambda x: True)  # which takes no shortcut
        assert torch.equal(found, network(x, expert_ids, routing_weights))
