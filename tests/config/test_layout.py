from itertools import accumulate, combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config import load_config, with_overrides
from megatrain.config.balance import balanced_split
from megatrain.config.layout import check_layout, layout_problem, resolve_layout
from megatrain.errors import UserError
from megatrain.spec.model import model_spec


@pytest.mark.parametrize(
    ("ranks", "keys", "message"),
    [
        (1, "parallel.tp=2", "does not divide the 1 rank"),
        (4, "parallel.pp=3", "does not divide the 4 ranks"),
        (4, "parallel.ep=8", "parallel.ep=8 does not divide the 4 ranks"),
        (3, "parallel.ep=3 train.global_batch_size=9", "model.n_routed_experts=8"),
        (8, "parallel.tp=8", "model.num_attention_heads=4"),
        (4, "parallel.tp=4", "cuts through an FP8 block"),
        (2, "parallel.tp=2 model.intermediate_size=384", "model.intermediate_size is 384"),
        (8, "parallel.pp=8", "model.num_hidden_layers=4"),
        (4, "parallel.pp=4 train.micro_batch_size=8 parallel.schedule=interleaved", "makes 8 stages"),
        (2, "parallel.pp=2 parallel.schedule=interleaved train.global_batch_size=5 train.micro_batch_size=1", "rounds"),
        (2, "parallel.pp=2 parallel.schedule=zero_bubble parallel.zero_stage=3", "parallel.zero_stage=1"),
        (4, "train.global_batch_size=6", "train.global_batch_size=6 is not a multiple"),
        (2, "parallel.tp=2 data.seq_len=7 train.micro_batch_size=1", "data.seq_len=8"),
        (2, "parallel.engine=deepspeed parallel.tp=2", "cannot do parallel.tp=2"),
        (2, "parallel.engine=deepspeed parallel.ep=2 parallel.zero_stage=3", "zero_stage=2"),
    ],
)
def test_a_bad_layout_is_refused_with_ones_that_work(ranks, keys, message):
    config = load_config(keys.split())
    with pytest.raises(UserError, match=message) as refusal:
        check_layout(config, ranks)
    offered = str(refusal.value).split("\n  ")[1:]
    assert offered
    for line in offered:
        check_layout(with_overrides(config, *line.split()), ranks)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("model.linear_num_heads=6", "does not divide model.linear_num_heads=6"),
        ("model.linear_num_heads=6 model.num_attention_heads=6", "does not divide model.num_attention_heads=6"),
        ("model.intermediate_size=6", "does not divide model.intermediate_size, 6"),
        ("model.intermediate_size=6 model.first_k_dense_replace=0", None),
        ("model.num_attention_heads=6 model.layer_types=[linear_attention] model.num_nextn_predict_layers=0", None),
        ("model.vocab_size=1001", None),
        ("model.vocab_size=3", "is more than model.vocab_size=3"),
    ],
)
def test_tp_must_divide_what_the_models_own_layers_cut(keys, problem):
    layers = "model.layer_types=[linear_attention,full_attention] model.engram_layers=[1]"
    config = with_overrides(load_config(f"{layers} parallel.tp=4 precision.recipe=bf16".split()), *keys.split())
    assert layout_problem(config, 4) == (problem and f"parallel.tp=4 {problem}")


def test_compiled_blocks_are_refused_under_zero_3():
    with pytest.raises(UserError, match="zero_stage=2"):
        check_layout(load_config(["train.compile=true", "parallel.zero_stage=3"]), 2)


def test_a_users_split_is_checked_and_kept():
    config = load_config(["model.vocab_size=100", "parallel.pp=2", "parallel.split=[6,1]"])
    assert resolve_layout(config, 2).stages == (range(6), range(6, 7))
    with pytest.raises(UserError, match=r"as in parallel.split=\[4, 3\]"):
        check_layout(with_overrides(config, "parallel.split=[2,2]"), 2)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 9))
def test_no_split_has_a_cheaper_dearest_stage(costs, parts):
    parts = min(parts, len(costs))

    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in pairwise([0, *cuts, len(costs)]))

    sizes = balanced_split(tuple(costs), parts)
    assert len(sizes) == parts and sum(sizes) == len(costs) and min(sizes) > 0
    assert dearest(list(accumulate(sizes))[:-1]) == min(map(dearest, combinations(range(1, len(costs)), parts - 1)))


def test_head_and_mtp_count_in_the_balance():
    config = load_config(["deepseek-v3", "parallel.pp=16", "parallel.ep=64"])
    layout, every = resolve_layout(config, 2048), model_spec(config.model).units
    blocks = [sum(every[u].name.startswith("block") for u in stage) for stage in layout.stages]
    assert (layout.dp, sum(blocks)) == (128, 61)
    assert blocks[-1] == 1 and set(blocks[:-1]) == {4}  # the head twice and an MTP block cost about three blocks
