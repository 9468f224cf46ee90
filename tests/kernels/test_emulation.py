"""The quick ways to round and to decode, in torch and in Triton, against ml_dtypes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.definitions import linear as definitions
from megatrain.kernels.emulation import values_of
from megatrain.kernels.groups import sort_by_expert
from megatrain.kernels.operands import FP8
from megatrain.recipes import FP8_TILES, RECIPES
from tests.quant.oracle import rounded
from tests.quant.test_quantize import every_boundary


@pytest.fixture(params=["torch", "triton"])
def make(request):
    if request.param == "torch":
        return TorchKernels
    return pytest.importorskip("megatrain.kernels.triton.backend").TritonKernels


def check_all_tilings(kernels, x):
    operand, weight = kernels.cast(x, FP8_TILES, True, True), kernels.cast_weight(x[None], True)
    for tiles, block in zip([*operand, *weight], [(1, 128), (128, 1), (128, 128), (128, 128)], strict=True):
        expected = rounded(x, block, kernels.power_of_two)
        assert torch.equal(values_of(tiles).flatten(0, -2)[: len(x)].double(), expected)
    for tiles in operand:
        kept = kernels.keep(tiles)
        assert kept.data.dtype == FP8
        assert torch.equal(values_of(kept), values_of(tiles).float())


@pytest.mark.parametrize("exponent", [0, -60, 40])
def test_every_rounding_boundary(make, exponent):
    values = torch.from_numpy(every_boundary("e4m3"))
    x = torch.zeros(12, 128)
    x[1:, 1:].copy_(torch.nn.functional.pad(values, (0, 11 * 127 - len(values))).view(11, 127))
    x[0], x[:, 0] = 448, 448
    check_all_tilings(make(RECIPES["fp8"]), x * 2.0**exponent)


@given(st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_any_shape_in_any_number_of_chunks(m, k, power_of_two):
    normal = torch.randn(2, m, k, generator=torch.Generator().manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(definitions, "ELEMENTS_AT_ONCE", 5000)
        check_all_tilings(TorchKernels(RECIPES["fp8"], power_of_two), normal[0] * (4 * normal[1]).exp())


@pytest.mark.parametrize("power_of_two", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_infinity_survive_and_zero_stays_zero(make, power_of_two, bad):
    kernels, x = make(RECIPES["fp8"], power_of_two), torch.zeros(3, 130)
    x[1, 2] = bad
    for tiles in [
        *map(kernels.keep, kernels.cast(x, FP8_TILES, True, True)),
        *kernels.cast_weight(x[None], True),
    ]:
        values = values_of(tiles).flatten(0, -2)
        assert not values[1, 2].isfinite()
        assert values[:3, 128:].eq(0).all()


@given(st.integers(0, 200), st.integers(1, 4), st.integers(1, 9), st.sampled_from([1, 128]))
def test_sorting_by_expert_is_a_padded_permutation(tokens, top_k, experts, align):
    ids = torch.randint(-1, experts, (tokens, top_k), generator=torch.Generator().manual_seed(tokens))
    real = int((ids >= 0).sum())
    groups = sort_by_expert(ids, experts, real, align)
    expected, starts = [], [0]
    for expert in range(experts):
        slots = (ids.flatten() == expert).nonzero()[:, 0].tolist()
        expected += slots + [-1] * (-len(slots) % align)
        starts.append(len(expected))
    assert groups.slot_of_row.tolist() == expected
    assert groups.starts.tolist() == starts
    assert groups.row_of_slot.flatten().tolist() == [
        expected.index(slot) if slot in expected else -1 for slot in range(ids.numel())
    ]
    assert len(sort_by_expert(ids.to("meta"), experts, real, align).slot_of_row) >= len(expected)
