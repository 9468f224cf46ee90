"""The comparisons that the other tests rely on must fail when a value is wrong, and above all when it is NaN."""

from functools import partial

import pytest
import torch

from tests.parallel.equivalence import assert_matches_one_process
from tests.small import record_training, relative_error, worst_error

ONE_STEP = "train.steps=1 model.num_hidden_layers=2 model.num_nextn_predict_layers=0"
SPOILT = "layers.1.self_attn.o_proj.weight"


def _record_with_one_gradient_scaled(factor, config):
    """Only the recorded gradient of the parallel run changes, so the norm and the weights cannot give it away."""
    record = record_training(config)
    for _, piece in record["grads"][0]:
        if piece.name == SPOILT and config.parallel.pp > 1:
            piece.data.mul_(factor)
    return record


@pytest.mark.parametrize("factor", [torch.nan, torch.inf, 1.0001])
def test_a_layout_with_one_wrong_gradient_does_not_match_one_process(factor):
    with pytest.raises(AssertionError, match=SPOILT):
        assert_matches_one_process(2, "pp=2", ONE_STEP, partial(_record_with_one_gradient_scaled, factor))


@pytest.mark.parametrize("place", "abc")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_fails_in_any_place_and_on_either_side(place, value):
    good = dict.fromkeys("abc", torch.ones(2))
    bad = good | {place: torch.tensor([1, value])}
    for got, want in ((bad, good), (good, bad), (bad, bad)):
        with pytest.raises(AssertionError, match="not finite"):
            worst_error(got, want)


def test_tensors_of_different_shapes_are_not_compared_by_broadcasting():
    with pytest.raises(AssertionError, match="shapes"):
        relative_error(torch.ones(3, 1), torch.ones(3))
