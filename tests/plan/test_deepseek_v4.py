"""DeepSeek-V4 takes a step on the fake back end, in the memory that the planner predicts."""

import pytest

from tests.plan.layouts import Case

TWO_BLOCKS = "layers=2 model.layer_types=[heavily_compressed_attention,compressed_sparse_attention]"
SHORT = f"{TWO_BLOCKS} model.num_hash_layers=1 model.vocab_size=1024 model.n_routed_experts=8 batch=1"
MANUAL = [
    Case("tiny-v4", 1, "recipe=bf16 micro=4"),
    Case("deepseek-v4-flash", 8, f"{SHORT} tp=2 cp=4 recompute=projections", 0),
    Case("deepseek-v4-flash", 1, f"{SHORT} data.seq_len=16384 model.index_topk=null", 0),
    Case("deepseek-v4-flash", 256, "batch=8 pp=8 cp=8 ep=32", 0),
    Case("deepseek-v4-pro", 1024, "batch=8 pp=16 cp=16 ep=64", 1023),
]
CASES = [Case("deepseek-v4-flash", 1, f"{SHORT} data.seq_len=8192 recompute=none model.num_nextn_predict_layers=0", 0)]


@pytest.mark.parametrize("case", CASES + [pytest.param(case, marks=pytest.mark.manual) for case in MANUAL], ids=str)
def test_prediction_is_within_a_tenth(case):
    predicted, allocated, _ = case.measure()
    assert predicted == pytest.approx(allocated, rel=0.1)
