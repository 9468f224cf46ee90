"""Working copies, where weight gradients go, the underflow count, rows between ranks, and tracing."""

import copy
from collections import Counter

import pytest
import torch
from torch._subclasses import FakeTensorMode

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.operands import QuantizedTensor
from megatrain.precision import routed_experts
from megatrain.precision.transfer import fields_of
from megatrain.recipes import FP8_TILES
from tests.kernels.names import FOR_OTHER_RUNS, MICROSCALING, ON_SEVERAL_RANKS
from tests.precision.layers import Network, activations, new_linear, new_precision
from tests.quant.oracle import rounded
from tests.small import new_trainer, relative_error, share, small_config, snapshot

LINEAR_LAYERS = 6


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()
    for name in ("cast_weight", "gemm", "weight_gradient"):

        def counted(*args, name=name, original=getattr(TorchKernels, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(TorchKernels, name, counted)
    return counts


def test_weights_are_quantised_once_a_step(calls):
    network = Network(new_precision())
    network.precision.accumulate_in_place = True
    for step in (1, 2):
        for _ in range(3):
            network.gradients(network.inputs())
        assert calls["cast_weight"] == step * LINEAR_LAYERS
        network.precision.invalidate()
    network.gradients(network.inputs())
    network.precision.release(network.first)
    network.gradients(network.inputs())
    assert calls["cast_weight"] == 3 * LINEAR_LAYERS + 1


def double_by_fused_optimizer(layer):
    layer.weight.grad = -layer.weight.detach()
    torch.optim.SGD([layer.weight], lr=1, fused=True).step()


@pytest.mark.parametrize(
    ("trainer", "double"),
    [
        (True, lambda layer: (layer.weight.data.mul_(2), layer.precision.invalidate())),
        (True, lambda layer: layer.load_state_dict({"weight": 2 * layer.weight})),
        (True, lambda layer: setattr(layer, "weight", torch.nn.Parameter(2 * layer.weight.detach()))),
        (False, lambda layer: layer.weight.data.mul_(2)),
        (False, double_by_fused_optimizer),
    ],
)
def test_a_doubled_weight_doubles_output_and_input_gradient(trainer, double):
    precision = new_precision()
    precision.accumulate_in_place = trainer
    layer, x = new_linear(precision, 20, 10), activations(precision, 5, 20)

    def run():
        x.grad, y = None, layer(x)
        y.sum().backward()
        return y, x.grad

    before = run()
    double(layer)
    assert all(torch.equal(new, 2 * old) for new, old in zip(run(), before, strict=True))


def test_backward_fetches_the_weight_again():
    """As under ZeRO-3, the weight's storage is freed and refilled between forward and backward."""
    network = Network(new_precision())
    inputs = network.inputs()
    expected = network.gradients(inputs)

    def run(*inputs):
        out = network(*inputs)
        network.precision.release(network)
        for layer in (network.first, network.all_down):
            old, layer.weight.data = layer.weight.data, layer.weight.data.clone()
            old.fill_(torch.nan)
        return out

    assert all(map(torch.equal, network.gradients(inputs, run), expected))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_gradients_accumulate_in_place_in_fp32(backend):
    network = Network(new_precision("fp8", backend))
    inputs = network.inputs(6)
    network(*inputs).sum().backward()
    once = [weight.grad.clone() for weight in network.parameters()]
    network.precision.accumulate_in_place = True
    (network(*inputs).sum() * 2.0**-10).backward()  # too little for BF16 to notice
    for weight, first in zip(network.parameters(), once, strict=True):
        assert relative_error(weight.grad, first * (1 + 2.0**-10)) < 1e-6


def test_split_backward_runs_each_gemm_once(calls):
    network = Network(new_precision())
    inputs = network.inputs()
    expected = network.gradients(inputs)
    calls.clear()
    with network.precision.defer_weight_gradients() as jobs:
        early = network.gradients(inputs)
    assert torch.equal(early[1], expected[1])
    assert calls["weight_gradient"] == 0 and network.first.weight.grad is None
    for job in jobs:
        job()
    assert (calls["gemm"], calls["weight_gradient"]) == (2 * LINEAR_LAYERS, LINEAR_LAYERS)
    assert all(map(torch.equal, (weight.grad for weight in network.parameters()), expected[3:]))


def test_frozen_weights_cost_no_gemm(calls):
    network = Network(new_precision())
    inputs = network.inputs()
    expected = network.gradients(inputs)
    calls.clear()
    network.requires_grad_(False).all_down.requires_grad_(True)
    found = network.gradients(inputs)
    assert calls["weight_gradient"] == 1
    assert all(torch.equal(found[i], expected[i]) for i in (0, 1, 2, -1))


def test_a_copy_of_the_model_is_independent():
    network = Network(new_precision())
    inputs = network.inputs()
    before = network(*inputs)
    twin = copy.deepcopy(network)
    assert twin.first.precision is twin.precision is not network.precision
    assert torch.equal(twin(*inputs), before)
    with torch.no_grad():
        twin.first.weight.neg_()
    assert torch.equal(network(*inputs), before) and relative_error(twin(*inputs), before) > 0


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_underflow_is_counted_exactly(backend):
    precision = new_precision("fp8", backend)
    layer = new_linear(precision, 4, 2)
    layer.weight.data = torch.tensor([[1, 1e-9, 0, 0], [1, 1, 0, 0]])  # one of four is lost
    x = torch.tensor([[1, 1e-9, 1e-9, 0]], requires_grad=True)  # two of three
    with precision.watch_underflow() as counts:
        for _ in range(2):  # only the first micro-batch counts
            layer(x).backward(torch.tensor([[1, 1e-9]]).bfloat16())  # one of two
    assert counts["linear"].tolist() == [4, 9]


def test_a_tall_matrix_is_sampled_and_weighs_as_a_whole():
    precision = new_precision("fp8")
    layer = new_linear(precision, 2, 1)
    layer.weight.data.zero_()
    with precision.watch_underflow() as counts:
        layer(torch.tensor([[1, 1e-9], [1, 1]]).repeat(4500, 1))
    assert counts["linear"].tolist() == [4500, 18_000]


def test_watching_underflow_changes_nothing_and_both_back_ends_agree():
    totals = []
    for backend in ("torch", "triton"):
        network = Network(new_precision("fp8", backend))
        for name, layer in network.named_children():
            layer.name = name
        inputs = network.inputs(6)
        with network.precision.watch_underflow() as counts:
            watched = network.gradients(inputs)
        assert all(map(torch.equal, watched, network.gradients(inputs)))
        totals.append({name: count[1].item() for name, count in counts.items()})
    assert len(totals[0]) == LINEAR_LAYERS
    assert totals[0] == pytest.approx(totals[1], abs=2)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("tokens", "d"), [(7, 130), (1, 128), (0, 40)])
def test_rows_travel_as_fp8_codes_and_scales(backend, tokens, d):
    precision = new_precision("fp8", backend)
    x = activations(precision, tokens, d)
    message = precision.kernels.pack(fields_of(precision.kernels, x, FP8_TILES), torch.arange(tokens)[:, None], tokens)
    assert message.data.dtype == torch.uint8 and message.data.shape == (tokens, 16 * -(-d // 16) + 16)
    arrived = precision.kernels.dequantize(QuantizedTensor(*message.fields, FP8_TILES))
    assert torch.equal(arrived, rounded(x, (1, 128)).bfloat16())


def test_experts_cannot_tell_that_their_tokens_came_from_another_rank():
    precision = new_precision()
    network = Network(precision, d=136)
    x, ids, weights = network.inputs()
    layers, grad = (network.all_gate_up, network.all_down), activations(precision, *x.shape).detach()

    def there_and_back(x):
        return precision.kernels.dequantize(QuantizedTensor(*fields_of(precision.kernels, x, FP8_TILES), FP8_TILES))

    results = []
    for send in (lambda x: x, there_and_back):
        y = routed_experts(send(x), ids, weights, *layers)
        results.append((y, *torch.autograd.grad(y, [weights, *(layer.weight for layer in layers)], send(grad))))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_runs_without_reading_any_value(backend, recipe):
    precision = new_precision(recipe, backend)
    with FakeTensorMode():
        network = Network(precision)
        assert [g.shape for g in network.gradients(network.inputs())[3:]] == [p.shape for p in network.parameters()]


@pytest.mark.parametrize(
    ("recipe", "backend", "pinned"), [("fp32", "torch", True), ("fp8", "torch", False), ("fp8", "triton", True)]
)
def test_compiles_to_one_graph_that_sees_new_weights(recipe, backend, pinned):
    network = Network(new_precision(recipe, backend))
    inputs, compiled = network.inputs(6), torch.compile(network, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        if pinned:
            network.precision.pin(network)
        assert all(map(torch.equal, network.gradients(inputs, compiled), network.gradients(inputs)))
        network.first.weight.data.neg_()
        network.precision.invalidate()


@pytest.mark.parametrize(("recipe", "tolerance"), [("fp32", 1e-5), ("fp8", 1e-2)])
def test_a_training_step_through_the_triton_kernels_matches_torch(recipe, tolerance):
    launch = pytest.importorskip("megatrain.kernels.triton.launch")
    shape = "model.num_hidden_layers=2", "model.num_nextn_predict_layers=1", "train.global_batch_size=1"
    results = {}
    for backend in ("torch", "triton"):
        trainer = new_trainer(small_config(*shape, f"precision.recipe={recipe}", f"precision.backend={backend}"))
        with launch.record_launches() as launches:
            outcome = trainer.forward_backward(share(trainer))
        results[backend] = [outcome.losses, *(piece.data for _, piece in snapshot(trainer, grads=True))]
        trainer.update(outcome, skip=torch.tensor(False, device=trainer.world.device))
    unused = set(launch.KERNELS) - MICROSCALING - ON_SEVERAL_RANKS - FOR_OTHER_RUNS - {job.name for job in launches}
    assert unused == {"packed_gemm", *(() if recipe == "fp8" else ("cast_weight", "gather", "split_weight"))}
    for found, expected in zip(results["triton"], results["torch"], strict=True):
        assert relative_error(found, expected) < tolerance
