"""MXFP4, its exact passage into FP8, and quantisation-aware training."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.kernels.emulation import values_of
from megatrain.kernels.operands import FP8, QuantizedTensor
from megatrain.quant import pack_mxfp4, unpack_mxfp4
from megatrain.recipes import MXFP4
from tests.precision.layers import Network, new_linear, new_precision
from tests.quant.oracle import block_quantize
from tests.small import relative_error


def weights(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) * 0.02


def test_packing_matches_ml_dtypes():
    w = weights(130, 200)
    codes, scales, values = block_quantize(w.numpy(), (1, 32), "e2m1")
    packed, scale = pack_mxfp4(w)
    assert (packed.dtype, scale.dtype) == (torch.int8, torch.float8_e8m0fnu)
    codes = codes.view(np.uint8)
    assert np.array_equal(packed.view(torch.uint8), codes[:, ::2] + 16 * codes[:, 1::2])
    assert np.array_equal(scale.view(torch.uint8), scales.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8))
    assert np.array_equal(unpack_mxfp4(packed, scale), values)


def test_packing_matches_torchao_at_four_and_a_quarter_bits():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    w = weights(256, 256)
    scale, codes = mx.to_mx(w, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode.RCEIL)
    ours = pack_mxfp4(w)
    for found, expected in zip(ours, (codes, scale), strict=True):
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8).view(found.shape))
    assert 8 * sum(part.nbytes for part in ours) / w.numel() == 4.25


@pytest.mark.parametrize(("backend", "examples"), [("torch", 40), ("triton", 10)])
def test_fp8_holds_the_packed_values_exactly_for_any_weights(backend, examples):
    kernels = new_precision("fp4_qat", backend).kernels

    @settings(max_examples=examples)
    @given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 30), st.integers(-60, 30), st.integers(0, 99))
    def check(rows, columns, spread, exponent, seed):
        torch.manual_seed(seed)
        size = 2.0 ** (torch.rand(2, rows, 7) * spread + exponent) * (torch.rand(2, rows, 7) > 0.2)
        w = torch.randn(2, rows, columns) * size.repeat_interleave(32, 2)[..., :columns]
        w[1, :128, :128] *= seed % 2  # a whole block of zeros
        expected = unpack_mxfp4(*pack_mxfp4(w))[..., :columns]
        for tiles in map(kernels.keep, kernels.cast_weight(w, True, routed=True)):
            assert tiles.data.dtype == FP8
            assert torch.equal(values_of(tiles), expected)

    check()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_ties_outliers_and_nan(backend):
    layer = new_linear(new_precision("fp4_qat", backend), 256, 3, experts=1)
    w = layer.weight.data.zero_()
    w[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    w[1, :3] = torch.tensor([0.2, 0.5, 0.8]) * 2.0**-14  # alone, this block would get a finer scale than FP8 can follow
    w[2, 200] = torch.nan
    for values in (layer.dequantized(torch.float32), unpack_mxfp4(*pack_mxfp4(w))):
        assert values[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
        assert (values[1, :3] * 2**14).tolist() == [0, 0.5, 1]
        assert values[2, 200].isnan()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_training_is_fp8_on_rounded_experts_with_gradients_passed_straight_through(backend):
    qat, plain = Network(new_precision("fp4_qat", backend)), Network(new_precision("fp8", backend))
    for layer in (plain.all_gate_up, plain.all_down):
        layer.weight.data = unpack_mxfp4(*pack_mxfp4(layer.by_expert(layer.weight))).flatten(0, 1)
    inputs = qat.inputs(6)
    assert not torch.equal(qat.all_down.weight, plain.all_down.weight)
    assert all(map(torch.equal, qat.gradients(inputs), plain.gradients(inputs)))


def test_fp4_starts_at_the_given_step():
    late = Network(new_precision("fp4_qat", fp4_from_step=3))
    inputs = late.inputs()
    for step, recipe in [(1, "fp8"), (3, "fp4_qat"), (2, "fp8")]:
        late.precision.at_step(step)
        assert late.precision.config.at_step(step).recipe == recipe
        assert torch.equal(late(*inputs), Network(new_precision(recipe))(*inputs))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("recipe", ["fp32", "bf16", "fp8"])
def test_a_gemm_unpacks_the_weights_itself(backend, recipe):
    kernels = new_precision(recipe, backend).kernels
    x, packed = (
        kernels.cast(weights(5, 161, 1).to(kernels.dtype), kernels.recipe.activations).rows,
        pack_mxfp4(weights(70, 161)[None]),
    )
    expected = values_of(x).double() @ unpack_mxfp4(*packed)[0, :, :161].double().T
    assert relative_error(kernels.gemm(x, QuantizedTensor(*packed, MXFP4), None), expected) < (
        1e-6 if recipe == "fp32" else 2**-8
    )


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ("recipe=fp8 fp4_from_step=5", "precision.recipe=fp4_qat"),
        ("recipe=fp4_qat power_of_two_scales=false", "power_of_two_scales=true"),
        ("recipe=fp4_qat backend=transformer_engine", "precision.backend=auto"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(keys, advice):
    with pytest.raises(UserError, match=advice):
        load_config([f"precision.{key}" for key in keys.split()])
