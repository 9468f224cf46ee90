"""Predicted memory against the tensors that the real trainer holds."""

import pytest
import torch

from tests.fake_cluster import LiveBytes
from tests.plan.layouts import AS_ON_GPU, ON_CPU, V3_DUALPIPEV, V3_FIRST_STEP, V3_SHORT


def test_live_bytes_follows_views_frees_and_resizes():
    with LiveBytes() as memory:
        x = torch.empty(1000)
        view, y = x[:10], torch.empty(500)
        del x, y
        assert (memory.now, memory.peak) == (4000, 6000)
        view.untyped_storage().resize_(0)
        assert memory.now == 0


@pytest.mark.parametrize("case", ON_CPU + AS_ON_GPU, ids=str)
def test_prediction_is_within_a_tenth(case):
    predicted, allocated, _ = case.measure()
    assert predicted == pytest.approx(allocated, rel=0.1)


# DualPipeV is full with 32 micro-batches on 16 ranks. Its rank 0 holds both the first stage and the last.
SLOW = [pytest.param(case, marks=pytest.mark.manual) for case in V3_DUALPIPEV[1:] + V3_FIRST_STEP]


@pytest.mark.parametrize("case", V3_SHORT + V3_DUALPIPEV[:1] + SLOW, ids=str)
def test_a_rank_of_deepseek_v3_takes_a_step_in_2_gb(case):
    predicted, allocated, host = case.measure()
    assert host < 2e9 < allocated
    assert predicted == pytest.approx(allocated, rel=0.1)
