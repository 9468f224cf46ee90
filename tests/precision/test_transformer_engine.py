"""The adapter's own logic, on the stand-in. The tests marked `gpu` run the same on the real Transformer Engine."""

import copy
import weakref
from functools import partial

import pytest
import torch

from megatrain.precision import Linear, Precision, routed_experts, swiglu_mlp, transformer_engine
from megatrain.precision.selfcheck import Shapes, layer_checks
from megatrain.precision.transformer_engine import TransformerEnginePrecision
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.activation import Activation
from tests import simulator
from tests.parallel.routing import fix_routing
from tests.precision import stand_in
from tests.ranks import run_ranks
from tests.small import assemble, new_trainer, relative_error, share, small_config, snapshot, worst_error

FP8 = PrecisionConfig(backend="torch")
ALIGNED = """
    precision.recipe=fp8 model.hidden_size=128 model.intermediate_size=256 model.moe_intermediate_size=128
    model.num_hidden_layers=2 model.num_nextn_predict_layers=1 model.n_routed_experts=4 model.n_group=1
    model.topk_group=1 model.num_experts_per_tok=2 model.q_lora_rank=128 model.kv_lora_rank=128 model.v_head_dim=64
    model.qk_nope_head_dim=64 model.qk_rope_head_dim=64 model.initializer_range=0.02 train.global_batch_size=4
    train.micro_batch_size=1
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu" or simulator.is_active():
        stand_in.install(monkeypatch.setitem)
    else:
        pytest.importorskip("transformer_engine.pytorch")
    torch.manual_seed(0)
    return torch.device(request.param)


def twin_layers(device, *sizes, experts=1, keeps_weights=True):
    """The same layers on Transformer Engine and on the definition."""
    ours = TransformerEnginePrecision(FP8, device, True, keeps_weights)
    with device:
        layers = [Linear(*size, Precision(FP8, device), experts) for size in sizes]
    for layer in layers:
        torch.nn.init.normal_(layer.weight, std=0.1)
    return copy.deepcopy(layers, {id(layer.precision): ours for layer in layers}), layers


def backward(layer, seed, tokens=130):
    generator = torch.Generator().manual_seed(seed)
    x, grad = (
        torch.randn(tokens, size, generator=generator).to(layer.weight.device) for size in layer.weight.shape[::-1]
    )
    y = layer(x.requires_grad_())
    y.backward(grad.to(y.dtype))
    return y, x.grad


@pytest.mark.parametrize("keeps_weights", [True, False])
def test_layers_pass_the_self_check(device, keeps_weights):
    shapes = Shapes(150, 128, 128, 3, 2, ((128, 256), (128, 72)), (128,), (1, 1, 1))
    precision = TransformerEnginePrecision(FP8, device, True, keeps_weights)
    assert [check for check in layer_checks(precision, shapes) if not check.passed] == []
    assert len(precision.twins) == 5  # the layer of width 72 is left to our kernels


@pytest.mark.parametrize("tokens", [0, 1, 128, 130])
@pytest.mark.parametrize("in_place", [False, True])
def test_gradients_add_up_in_fp32_whatever_the_number_of_tokens(device, tokens, in_place):
    [ours], [theirs] = twin_layers(device, (128, 256))
    ours.precision.accumulate_in_place = in_place
    for seed in range(3):
        for found, expected in zip(backward(ours, seed, tokens), backward(theirs, seed, tokens), strict=True):
            assert found.shape == expected.shape and relative_error(found, expected) < 4e-3
    assert relative_error(ours.weight.grad, theirs.weight.grad) < (1e-6 if device.type == "cpu" else 4e-3)


@pytest.mark.parametrize("activation", [Activation(limit=1.0), Activation(gate_cap=0.5, up_cap=1.0)], ids=str)
@pytest.mark.parametrize("experts", [1, 2])
def test_an_mlp_keeps_its_activation(experts, activation, device):
    x, grad = torch.randn(2, 130, 128, device=device).bfloat16()
    choice = torch.randint(experts, (130, 1), device=device), torch.rand(130, 1, device=device)

    def run(gate_up, down):
        gate_up.activation = activation
        y = swiglu_mlp(x, gate_up, down) if experts == 1 else routed_experts(x, *choice, gate_up, down)
        return y, *torch.autograd.grad(y, [x, gate_up.weight, down.weight], grad)

    x.requires_grad_()
    ours, theirs = twin_layers(device, (128, 256), (128, 128), experts=experts)
    assert max(map(relative_error, run(*ours), run(*theirs))) < 0.08  # the self-check's bound for an MLP
    assert len(ours[0].precision.twins) == 2


def test_the_first_micro_batch_may_go_backward_last(device):
    [ours], [theirs] = twin_layers(device, (128, 128))
    ours.precision.accumulate_in_place = True
    inputs = torch.randn(3, 40, 128, device=device)
    for layer in (ours, theirs):
        for y in reversed([layer(x) for x in inputs]):
            y.backward(torch.ones_like(y))
    assert relative_error(ours.weight.grad, theirs.weight.grad) < 4e-3


def test_split_backward_delays_the_weight_gradient(device):
    [ours], [theirs] = twin_layers(device, (128, 128))
    with ours.precision.defer_weight_gradients() as jobs:
        for seed in range(2):
            assert relative_error(backward(ours, seed)[1], backward(theirs, seed)[1]) < 4e-3
    assert ours.weight.grad is None and len(jobs) == 2
    for job in reversed(jobs):
        job()
    assert relative_error(ours.weight.grad, theirs.weight.grad) < 4e-3


def test_the_weight_is_quantised_once_until_it_changes(device):
    [layer], _ = twin_layers(device, (128, 128))
    before = stand_in.COUNTS["weights quantised"]
    (y, x_grad), _ = backward(layer, 0), backward(layer, 1)
    layer.weight.data.mul_(2)
    layer.precision.invalidate()
    doubled = backward(layer, 0)
    assert torch.equal(doubled[0], 2 * y) and torch.equal(doubled[1], 2 * x_grad)
    assert device.type == "cuda" or stand_in.COUNTS["weights quantised"] - before == 2


@pytest.mark.parametrize("expert", [-1, 1])
def test_experts_without_tokens_get_exact_zeros(device, expert, monkeypatch):
    ours, theirs = twin_layers(device, (128, 256), (128, 128), experts=3)
    monkeypatch.setattr(torch, "empty", lambda *size, **kind: torch.zeros(*size, **kind).fill_(7))
    x, ids = torch.randn(5, 128, device=device), torch.full((5, 1), expert, device=device)
    for layers in (ours, theirs):
        routed_experts(x, ids, torch.ones(5, 1, device=device), *layers).sum().backward()
    for layer, other in zip(ours, theirs, strict=True):
        assert layer.by_expert(layer.weight.grad).flatten(1).any(1).tolist() == [False, expert == 1, False]
        assert relative_error(layer.weight.grad, other.weight.grad) < 8e-2


@pytest.mark.parametrize("experts", [1, 3])
def test_under_zero_3_no_form_of_a_weight_is_held_until_backward(device, experts, monkeypatch):
    layers, _ = twin_layers(device, (128, 256), (128, 128), experts=experts, keeps_weights=False)
    held, derive = [weakref.ref(layer.weight.untyped_storage()) for layer in layers], stand_in._round_weights
    monkeypatch.setattr(stand_in, "_round_weights", lambda *a: (r := derive(*a), held.append(weakref.ref(r)))[0])
    x = torch.randn(5, 128, device=device, requires_grad=True)

    def forward():
        ids, weights = torch.ones(5, 1, dtype=torch.long, device=device), torch.ones(5, 1, device=device)
        return (routed_experts(x, ids, weights, *layers) if experts > 1 else layers[0](x)).sum()

    y = forward()
    for layer in layers:  # as DeepSpeed does: the gathered weight is freed, and later another takes its place
        layer.weight.data = layer.weight.data.clone()
    assert [reference() for reference in held] == [None] * len(held)
    assert torch.equal(*(torch.autograd.grad(out, x)[0] for out in (y, forward())))


def _first_step(*overrides, fixed_routing=False):
    stand_in.install()
    trainer = new_trainer(small_config(*ALIGNED.split(), *overrides))
    if fixed_routing:
        fix_routing(trainer)
    with trainer.model.precision.watch_underflow() as underflow:
        outcome = trainer.forward_backward(share(trainer))
    grads = snapshot(trainer, grads=True)
    trainer.update(outcome, skip=torch.tensor(False))
    return (
        grads,
        trainer.step(share(trainer)).losses,
        set(underflow),
        len(getattr(trainer.model.precision, "twins", ())),
    )


@pytest.fixture(scope="module")
def one_process():
    return run_ranks(1, _first_step, "precision.backend=transformer_engine")[0]


def worst_gradient(results, want):
    return worst_error(assemble(*(result[0] for result in results)), assemble(want[0]))[0]


def test_a_model_trains_as_on_the_definition(one_process):
    """The definition's SwiGLU goes backward from FP8 and this one from BF16. Roundings then differ in every layer.

    Two FP8 runs of this model that round differently are about 0.1 apart; a lost or doubled part is 0.5 or more.
    """
    [want] = run_ranks(1, _first_step)
    assert one_process[3] == 20 and one_process[2] == want[2]
    assert worst_gradient([one_process], want) < 0.15 and relative_error(one_process[1], want[1]) < 1e-2


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.zero_stage=3 train.recompute=projections",
        "parallel.engine=deepspeed parallel.zero_stage=3 train.recompute=blocks",
        "parallel.pp=2 parallel.schedule=zero_bubble",
    ],
)
def test_layouts_match_one_process(one_process, layout):
    results = run_ranks(2, _first_step, "precision.backend=transformer_engine", *layout.split())
    assert all(result[3] for result in results)
    assert worst_gradient(results, one_process) < 1e-5 and relative_error(results[0][1], one_process[1]) < 1e-2


def test_tensor_and_expert_parallelism_match_one_process_but_for_rounding():
    """Partial sums are rounded to BF16, so this is another pair of FP8 runs that round differently."""
    run, keys = (
        partial(_first_step, fixed_routing=True),
        ["precision.backend=transformer_engine", "train.balance_weight=0"],
    )
    [want], results = run_ranks(1, run, *keys), run_ranks(2, run, *keys, "parallel.tp=2", "parallel.ep=2")
    assert all(result[3] for result in results)
    assert worst_gradient(results, want) < 0.15 and relative_error(results[0][1], want[1]) < 1e-2


@pytest.mark.parametrize("keeps_weights", [True, False])
def test_mxfp8_runs_on_its_own_recipe(device, keeps_weights):
    settings = FP8.replace(recipe="mxfp8")
    if reason := transformer_engine.obstacle(device, settings.formats):
        pytest.skip(reason)
    precision = TransformerEnginePrecision(settings, device, True, keeps_weights)
    shapes = Shapes(150, 128, 128, 3, 2, ((128, 256),), (128,), (1, 1, 1))
    assert [check for check in layer_checks(precision, shapes) if not check.passed] == []

    # These weights span more than E4M3 can hold under one scale, so every kind of block gives another result.
    with device:
        layer = Linear(128, 128, precision)
    layer.weight.data.copy_(torch.randn(128, 128).mul(8).exp())
    x, grad = (torch.eye(128, dtype=torch.bfloat16, device=device) for _ in range(2))
    y = layer(x.requires_grad_())
    y.backward(grad)
    oracle = pytest.importorskip("tests.precision.recipe_oracle", reason="needs ml_dtypes", exc_type=ImportError)
    expected = oracle.Mxfp8Recipe().linear(x.cpu(), layer.weight.cpu(), grad.cpu())
    assert torch.equal(y.cpu(), expected[0]) and torch.equal(x.grad.cpu(), expected[1])
