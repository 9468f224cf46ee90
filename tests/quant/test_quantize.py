import math
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megatrain
from megatrain.errors import UserError
from megatrain.quant import quantize
from tests.quant.oracle import FORMATS, block_quantize

FLOATING = ["e4m3", "e5m2", "e2m1"]


def every_boundary(format):
    """Each value of the format, each tie between two, and the FP32 numbers next to the ties."""
    grid = np.arange(8 if format == "e2m1" else 128, dtype=np.uint8).view(FORMATS[format]).astype(np.float32)
    grid = grid[np.isfinite(grid)]
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.concatenate([values, -values])


@pytest.mark.parametrize("format", FLOATING)
def test_codes_match_ml_dtypes_at_every_rounding_boundary(format):
    x = every_boundary(format)
    q = quantize(torch.from_numpy(x), format, block=(1, len(x)))
    assert q.scale.tolist() == [1.0]
    assert np.array_equal(q.codes.view(torch.uint8), x.astype(FORMATS[format]).view(np.uint8))


@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 270)),
    block=st.sampled_from([(1, 128), (128, 1), (128, 128), (1, 32), (3, 50)]),
    format=st.sampled_from(FLOATING),
    power_of_two=st.booleans(),
    exponent=st.integers(-80, 60),
    at_once=st.sampled_from([1, 1000, 1 << 19]),
)
def test_any_shape_matches_ml_dtypes_bit_for_bit(shape, block, format, power_of_two, exponent, at_once):
    random = np.random.default_rng(0)
    x = (random.normal(size=shape) * np.exp(3 * random.normal(size=shape)) * 2.0**exponent).astype(np.float32)
    codes, scale, values = block_quantize(x, block, format, power_of_two)
    with patch("megatrain.quant.blocks.ELEMENTS_AT_ONCE", at_once):
        q = quantize(torch.from_numpy(x), format, block, power_of_two)
        assert np.array_equal(q.dequantize(), values)
    assert np.array_equal(q.scale, scale)
    assert np.array_equal(q.codes.view(torch.uint8), codes.view(np.uint8))


def test_int8_has_an_unrounded_scale_by_default():
    assert quantize(torch.tensor([10.8, -7.59]), "int8").codes.tolist() == [127, -89]
    q = megatrain.quantize(torch.tensor([[2.0, 3.0, 500.0]]), format="int8")
    assert q.codes.tolist() == [[1, 1, 127]]
    assert q.dequantize()[0].tolist() == pytest.approx([3.94, 3.94, 500], abs=0.005)
    assert quantize(torch.tensor([500.0]), "int8", power_of_two=True).scale.item() == 4


def test_fp4_ties_go_to_even():
    q = quantize(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]), "e2m1", (1, 32))
    assert q.dequantize().tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_scale_is_rounded_before_the_data():
    q = quantize(torch.ones(128, 128), block=(128, 128))
    assert q.scale.item() == 2**-8
    assert q.dequantize().eq(1).all()


@pytest.mark.parametrize("format", FLOATING)
def test_scale_steps_up_one_ulp_above_the_largest_value(format):
    largest = torch.tensor(float(ml_dtypes.finfo(FORMATS[format]).max))
    assert quantize(largest, format).scale.item() == 1
    assert quantize(largest.nextafter(2 * largest), format).scale.item() == 2


@pytest.mark.parametrize("power_of_two", [True, False])
def test_zero_blocks_have_a_positive_scale(power_of_two):
    x = torch.zeros(256, 256)
    x[200, 3] = 1
    q = quantize(x, block=(128, 128), power_of_two=power_of_two)
    assert (q.scale > 0).all()
    assert torch.equal(q.dequantize(), x)


def test_tiny_values_get_the_same_codes():
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    assert torch.equal(quantize(x).codes.view(torch.uint8), quantize(x * 2.0**-40).codes.view(torch.uint8))


def test_partial_blocks_lie_at_the_far_edge():
    x = torch.ones(576, 256)
    x[120] = 448
    assert quantize(x, block=(128, 128)).scale.tolist() == [[1, 1]] + [[2**-8] * 2] * 4


@pytest.mark.parametrize("format", [*FLOATING, "int8"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_spoil_their_own_block_only(format, bad):
    x = torch.ones(2, 256)
    x[1, 5] = bad
    finite = quantize(x, format).dequantize().isfinite()
    assert not finite[1, 5]
    assert finite[0].all() and finite[1, 128:].all()


@pytest.mark.parametrize(
    ("shape", "scales"), [((), (1,)), ((300,), (3,)), ((2, 3, 130), (2, 3, 2)), ((0, 5), (0, 1)), ((5, 0), (5, 0))]
)
def test_any_number_of_dimensions(shape, scales):
    q = quantize(torch.ones(shape, dtype=torch.bfloat16))
    assert q.scale.shape == scales
    assert torch.equal(q.dequantize(), torch.ones(shape))


def test_takes_lists_and_leaves_its_input_alone():
    assert quantize([1, 2, 3], "E4M3").dequantize().tolist() == [1, 2, 3]
    x = torch.tensor([0.3, 1000.0], requires_grad=True)
    assert not quantize(x).dequantize().requires_grad
    assert torch.equal(x, torch.tensor([0.3, 1000.0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"format": "e4m3fn"}, "Did you mean e4m3"), ({"block": 128}, r"\(1, 128\)"), ({"block": (0, 4)}, "positive")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        quantize(torch.ones(4), **arguments)
