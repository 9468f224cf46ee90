"""The `mxfp8` recipe against torchao's `to_mx` with `RCEIL`: its codes and scales, and all three GEMMs."""

import math
from dataclasses import replace

import pytest
import torch

from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.kernels.emulation import encode_rows, round_to_fp8, values_of
from megatrain.precision import routed_experts
from megatrain.recipes import MXFP8
from tests.precision.layers import activations, new_linear, new_precision
from tests.precision.recipe_oracle import Mxfp8Recipe, torchao_codes, torchao_values
from tests.small import relative_error

pytest.importorskip("torchao")
BACKENDS = ["torch", "triton"]
GEMMS = [*BACKENDS, "triton on sm_100"]


def precision_on(backend):
    """Triton emulates the GEMMs, unless it is told that the GPU is a Blackwell."""
    precision = new_precision("mxfp8", backend.split()[0])
    if backend.endswith("sm_100"):
        precision.kernels = replace(precision.kernels, capability=100, multiprocessors=2)
    return precision


def blocks_with(*amaxes):
    """A row of 32 for each amax, whose other values reach down through E4M3's subnormals to zero, with both signs."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(len(amaxes), 32, generator=generator) * 2.0 ** -torch.arange(32).mul(0.7).floor()
    shares[:, 1::2] *= -1
    amax = torch.tensor(amaxes, dtype=torch.float64)
    x = (shares * amax.nan_to_num(1, 1e38, 1e38)[:, None]).float()
    x[:, 0] = amax
    return x


def ordinary_blocks():
    """Every scale, each with an amax on, just below and just above its bound; then every tie between two codes."""
    bounds = [448 * 2.0**exponent * step for exponent in range(-122, 120) for step in (1, -1 + 2**-8, 1 + 2**-7)]
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, torch.zeros(14)]).view(5, 28)
    ties = torch.cat([torch.tensor([448.0, -0.0, 0.0, -(2.0**-10)]).expand(5, 4), ties], 1)
    return torch.cat([blocks_with(*bounds, 0.0, 1e-44, 2.0**-126, 448 * 2.0**-127, math.inf, -math.inf), ties, -ties])


def extreme_blocks():
    """Those whose rounded values BF16 cannot hold, since they lie beyond its subnormals or its largest."""
    return blocks_with(449 * 2.0**-127, 448 * 2.0**-126, 300 * 2.0**-124, torch.finfo(torch.float32).max)


def assert_same_bits(found, x):
    scale, codes = torchao_codes(x)
    assert torch.equal(found[0], scale)
    assert torch.equal(found[1].view(torch.uint8), codes.view(torch.uint8))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_codes_and_scales_equal_torchaos_in_both_directions(backend, dtype):
    kernels, x = new_precision("mxfp8", backend).kernels, ordinary_blocks()
    if backend == "triton":
        x = torch.cat([x, extreme_blocks()[:-1]])
    x = torch.cat([x, x.new_zeros(-len(x) % 8, 32)]).view(-1, 256).to(dtype)
    rows = kernels.keep(kernels.cast(x, MXFP8).rows)
    assert_same_bits((rows.scale, rows.data), x)
    columns = kernels.keep(kernels.cast(x.T.contiguous(), MXFP8, False, True).columns)
    assert_same_bits((columns.scale.T, columns.data.T), x)
    torch.testing.assert_close(values_of(rows), torchao_values(x).float(), rtol=0, atol=0)


def test_the_definition_is_exact_at_both_ends_of_fp32():
    x = extreme_blocks()
    rows = encode_rows(x, MXFP8, True)
    assert_same_bits((rows.scale, rows.data), x)
    assert torch.equal(round_to_fp8(x, MXFP8, False, True).data, torchao_values(x).float())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_spoils_its_own_block_and_no_other(backend):
    kernels, x = new_precision("mxfp8", backend).kernels, blocks_with(1.0, math.nan, -math.nan, 1.0).view(1, 128)
    rows, (scale, codes) = kernels.keep(kernels.cast(x, MXFP8).rows), torchao_codes(x)
    assert torch.equal(rows.scale, scale)
    torch.testing.assert_close(rows.data.float(), codes.float(), rtol=0, atol=0, equal_nan=True)
    assert values_of(rows).isnan().view(4, 32).sum(1).tolist() == [0, 32, 32, 0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_amax_one_ulp_above_a_bound_takes_the_next_scale(backend):
    """As the instruction that torchao uses on Blackwell does. Elsewhere its FP32 logarithm can round that ulp away."""
    kernels, exponents = new_precision("mxfp8", backend).kernels, torch.arange(-120, 120)
    amax = (448 * 2.0 ** exponents.double()).float().nextafter(torch.tensor(math.inf))
    scale = kernels.cast(amax[:, None].contiguous(), MXFP8).rows.scale
    assert torch.equal(scale[:, 0].long(), exponents + 128)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_experts_weights_come_from_the_master_in_each_direction(backend):
    kernels = new_precision("mxfp8", backend).kernels
    master = torch.randn(3, 144, 72) * torch.randn(3, 144, 72).mul(4).exp()  # 32 divides neither side
    rows, columns = (kernels.keep(copy) for copy in kernels.cast_weight(master, True, routed=True))
    for expert, weight in enumerate(master):
        assert_same_bits((rows.scale[expert], rows.data[expert]), weight)
        assert_same_bits((columns.scale[expert].T, columns.data[expert].T), weight.T)
    assert not torch.equal(values_of(rows), values_of(columns))


@pytest.mark.parametrize("backend", GEMMS)
def test_a_linear_layer_follows_the_recipe(backend):
    precision = precision_on(backend)
    layer, x = new_linear(precision, 208, 144), activations(precision, 150, 208)
    grad = activations(precision, 150, 144).detach() * 2.0**-40
    y = layer(x)
    y.backward(grad)
    expected = Mxfp8Recipe().linear(x, layer.weight, grad)
    assert relative_error(y, expected[0]) < 2e-4  # a sum in another order tips a few roundings to BF16
    assert relative_error(x.grad, expected[1]) < 2e-4
    assert relative_error(layer.weight.grad, expected[2]) < 1e-6


@pytest.mark.parametrize(("backend", "inner"), [("torch", 72), ("triton", 72), ("triton on sm_100", 128)])
def test_experts_follow_the_recipe_with_blocks_of_their_own(backend, inner):
    precision, d, experts = precision_on(backend), 144, 3
    gate_up, down = (new_linear(precision, *size, experts=experts) for size in [(d, 2 * inner), (inner, d)])
    x, grad = activations(precision, 180, d), activations(precision, 180, d).detach()
    ids = torch.tensor([0] * 140 + [2] * 31 + [-1] * 9)[torch.randperm(180)]
    weights = torch.rand(180, 1, requires_grad=True)
    y = routed_experts(x, ids[:, None], weights, gate_up, down, assignments=171)
    y.backward(grad)
    for expert in (0, 2):
        own, matrices = ids == expert, [layer.weight.chunk(experts)[expert] for layer in (gate_up, down)]
        expected = Mxfp8Recipe().expert(x[own], weights[own, 0], *matrices, grad[own])
        weight_grads = (layer.weight.grad.chunk(experts)[expert] for layer in (gate_up, down))
        for got, want in zip((y[own], x.grad[own], weights.grad[own, 0], *weight_grads), expected, strict=True):
            assert relative_error(got, want) < 1e-3
    assert down.weight.grad.chunk(experts)[1].eq(0).all()


def test_scales_that_are_not_powers_of_two_are_refused():
    with pytest.raises(UserError, match="only scales that are powers of two"):
        load_config(["tiny", "precision.recipe=mxfp8", "precision.power_of_two_scales=false"])


@pytest.mark.parametrize("backend", GEMMS)
def test_compiles_to_one_graph(backend):
    precision = precision_on(backend)
    layer, x = new_linear(precision, 48, 32), activations(precision, 5, 48)

    def results(run):
        y = run(x)
        return y, *torch.autograd.grad(y.sum(), (x, layer.weight))

    assert all(map(torch.equal, results(torch.compile(layer, fullgraph=True, backend="aot_eager")), results(layer)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_underflow_is_counted_in_blocks_of_32(backend):
    precision = new_precision("mxfp8", backend)
    layer, x = new_linear(precision, 64, 32), torch.full((1, 64), 2.0**-30)
    x[0, 0] = 1  # it flushes the 31 others of its own block
    layer.weight.data.fill_(1)
    with precision.watch_underflow() as counts, torch.no_grad():
        layer(x)
    assert counts["linear"].tolist() == [31, 64 + 64 * 32]
