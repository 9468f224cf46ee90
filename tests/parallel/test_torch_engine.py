"""In FP32, gradients, their norm, losses, expert loads and weights after three steps match one process."""

import pytest

from tests.parallel.equivalence import assert_matches_one_process, assert_matches_one_process_in_fp64

SCHEDULES = ["1f1b", "interleaved", "zero_bubble", "dualpipev"]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "train.micro_batch_size=2"),
        (2, "zero_stage=1 train.micro_batch_size=2"),
        (2, "zero_stage=2 train.micro_batch_size=2"),
        (2, "zero_stage=3 train.micro_batch_size=2"),
        (4, "shard_size=2 train.micro_batch_size=1"),
        (4, "shard_size=2 zero_stage=2 train.micro_batch_size=1"),
        (2, "shard_size=1 zero_stage=3 train.micro_batch_size=2"),
        (2, "tp=2"),
        (4, "tp=4 train.micro_batch_size=1"),
        (2, "ep=2"),
        (4, "ep=4"),
        (8, "ep=8"),
        (4, "tp=2"),
        (4, "ep=2 zero_stage=3 train.micro_batch_size=1"),
        (4, "ep=2 shard_size=2"),
        (2, "tp=2 ep=2"),
        (4, "pp=2"),
        (4, "pp=2 zero_stage=2"),
        (4, "pp=2 zero_stage=3 schedule=interleaved"),
        (4, "pp=2 tp=2"),
        (4, "pp=2 ep=2"),
        (4, "pp=4 train.micro_batch_size=4"),
        (8, "tp=2 ep=2 shard_size=2 zero_stage=3 train.recompute=blocks"),
        *[(2, f"pp=2 schedule={schedule}") for schedule in SCHEDULES],
        *[(8, f"pp=2 tp=2 ep=2 schedule={schedule}") for schedule in SCHEDULES],
        (3, "pp=3 schedule=dualpipev"),
        (3, "pp=3 schedule=zero_bubble train.micro_batch_size=4"),
        (4, "pp=2 ep=2 schedule=zero_bubble train.recompute=blocks"),
        (4, "pp=2 tp=2 schedule=dualpipev train.recompute=projections"),
    ],
)
def test_layout_matches_one_process(ranks, layout):
    assert_matches_one_process(ranks, layout)


@pytest.mark.parametrize("tied", ["true", "false"])
def test_embedding_and_head_copies_on_four_stages_stay_equal(tied):
    assert_matches_one_process(8, "pp=4 split=[1,4,1,1]", f"model.tie_word_embeddings={tied}")


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (8, "pp=2 tp=2 ep=2 schedule=dualpipev split=[2,3,1,1]"),
        (8, "pp=4 split=[4,1,1,1] zero_stage=3"),
        (2, "zero_stage=3 train.micro_batch_size=2 train.recompute=blocks"),
        (2, "engine=deepspeed zero_stage=3 train.micro_batch_size=2"),
    ],
)
@pytest.mark.parametrize("frozen", ["false", "true"])
def test_parallel_heads_pass_the_trunks_state_on_and_its_gradient_back(ranks, layout, frozen):
    """One embedding value has a gradient near Adam's epsilon, which magnifies its rounding in later steps."""
    assert_matches_one_process_in_fp64(ranks, layout, f"model.mtp_style=parallel train.freeze_trunk={frozen}")


@pytest.mark.parametrize(
    "shared",
    [
        "model.q_lora_rank=null model.scoring_func=softmax model.n_shared_experts=0 model.tie_word_embeddings=true",
        "model.num_nextn_predict_layers=0 data.mask_documents=false optimizer.clip_norm=0",
        "train.freeze_trunk=true",
        "train.global_batch_size=16 train.batch_ramp.start=8 train.batch_ramp.increment=4 train.batch_ramp.every=1",
    ],
)
def test_other_models_match_with_everything_combined(shared):
    assert_matches_one_process(8, "pp=2 tp=2 ep=2 schedule=dualpipev", shared)
