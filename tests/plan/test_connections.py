"""The planner's memory and traffic for a residual state that is wider than the model."""

import pytest

from megatrain.config.layout import resolve_layout
from megatrain.plan.job import Job
from megatrain.plan.traffic import bytes_per_token
from tests.plan.layouts import Case
from tests.wire import count_step, wide_config

manual = pytest.mark.manual
LITE = "layers=4 batch=16 micro=2 pp=2 ep=2 model.vocab_size=1024"
CASES = [
    pytest.param(Case("deepseek-v2-lite", 4, f"{LITE} {kind} recompute={recompute}", rank), marks=marks)
    for kind, recompute, rank, marks in [
        ("model.hc_mult=4", "none", 0, ()),
        ("model.hc_mult=4 model.num_nextn_predict_layers=1", "blocks", 3, manual),
        ("model.attn_res_block_size=2", "none", 0, manual),
        ("model.attn_res_block_size=1 model.mla_use_output_gate=true", "blocks", 3, manual),
    ]
]
CASES += [pytest.param(Case("tiny-k3", 1, "recipe=bf16 micro=4"), marks=manual)]
CASES += [pytest.param(Case("tiny", 1, "layers=2 recipe=bf16 micro=4 model.hc_mult=4"), marks=manual)]
# The whole preset takes a step, on the rank with the embedding and on that with the head.
CASES += [pytest.param(Case("kimi-k3", 4096, "batch=512 pp=32 ep=128", rank), marks=manual) for rank in (0, 4095)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_predicted_memory_is_within_a_tenth(case):
    predicted, allocated, _ = case.measure()
    assert predicted == pytest.approx(allocated, rel=0.1)


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param("model.hc_mult=3 split=[3,2] train.recompute=blocks ep=2", marks=manual),
        pytest.param("model.attn_res_block_size=1 split=[3,2] model.mla_use_output_gate=true tp=2", marks=manual),
    ],
)
def test_predicted_traffic_is_within_two_percent(keys):
    config = wide_config(f"pp=2 precision.recipe=fp32 train.micro_batch_size=2 {keys}")
    predicted = bytes_per_token(Job.of(config, resolve_layout(config, 4)))._asdict()
    assert predicted == pytest.approx(count_step(config, 4)[0], rel=0.02)
