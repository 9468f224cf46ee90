from bisect import bisect

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config import load_config
from megatrain.schema.fields import value_at
from megatrain.schema.training import OptimizerConfig, TrainConfig


def test_cosine():
    optimizer = OptimizerConfig(lr=1e-3, warmup_steps=0)
    assert [optimizer.lr_at(step, 100) for step in (50, 100)] == pytest.approx([5.5e-4, 1e-4])


def test_warm_up_stable_decay():
    optimizer = OptimizerConfig(lr=1.0, warmup_steps=10, schedule="wsd", min_lr_ratio=0)
    assert [optimizer.lr_at(step, 100) for step in (1, 10, 80, 90, 100)] == pytest.approx([0.1, 1, 1, 0.5, 0])


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 4), st.integers(0, 6))
def test_a_ramp_hands_out_each_sample_once(start, increment, every, rises):
    final = start + increment * rises
    train = TrainConfig(global_batch_size=final, batch_ramp={"start": start, "increment": increment, "every": every})
    cursor = 0
    for step in range(1, 40):
        size = min(start + (step - 1) // every * increment, final)
        assert train.samples(step) == range(cursor, cursor + size)
        cursor += size


@pytest.mark.parametrize(
    ("trillions", "batch", "lr", "mtp_weight", "bias_speed"),
    [
        (0.47, 15360, 2.2e-4, 0.3, 1e-3),
        (9.99, 15360, 2.2e-4, 0.3, 1e-3),
        (12.15, 15360, 1.21e-4, 0.1, 1e-3),
        (14.31, 15360, 2.2e-5, 0.1, 0),
        (14.62, 15360, 2.2e-5, 0.1, 0),
        (14.64, 15360, 7.3e-6, 0.1, 0),
    ],
)
def test_deepseek_v3_follows_its_published_schedule(trillions, batch, lr, mtp_weight, bias_speed):
    config = load_config(["deepseek-v3"])
    train = config.train
    assert len(train.samples(1)) == 3072
    assert train.samples(train.steps).stop * 4096 == pytest.approx(14.8e12, rel=1e-5)
    step = bisect(range(1, train.steps), trillions * 1e12 / 4096, key=train.samples_before)
    assert config.optimizer.lr_at(step, train.steps) == pytest.approx(lr, rel=1e-3)
    assert len(train.samples(step)) == batch
    assert (value_at(train.mtp_weight, step), value_at(train.bias_update_speed, step)) == (mtp_weight, bias_speed)


def test_linear_and_constant():
    linear, constant = (OptimizerConfig(lr=1.0, warmup_steps=20, schedule=name) for name in ("linear", "constant"))
    assert [linear.lr_at(step, 100) for step in (10, 20, 40, 100)] == pytest.approx([0.5, 1, 0.775, 0.1])
    assert [constant.lr_at(step, 100) for step in (10, 20, 40, 100)] == [0.5, 1, 1, 1]
