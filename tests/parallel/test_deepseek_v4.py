"""DeepSeek-V4 in each kind of layout has the gradients of one process.

The whole model is compared in FP64, since the gradients of the streams' gates are sums that nearly cancel, and reach
1.3e-5 in FP32. Its attention, without the streams, holds 1e-5 in FP32.
"""

import pytest
import torch

from megatrain.config import load_config
from megatrain.config.layout import layout_problem
from tests.deepseek_v4 import COMPRESSED, V4
from tests.parallel.equivalence import assert_matches_under_cp
from tests.parallel.stirred import assert_stirred_model_matches
from tests.ranks import run_ranks
from tests.small import new_trainer, relative_error, share, small_config

ONE_STEP = f"{V4} train.steps=1 model.num_nextn_predict_layers=1"
WARM_UP = "train.indexer_stage=warmup"


def manual(*values):
    return pytest.param(*values, marks=pytest.mark.manual)


@pytest.mark.parametrize(
    ("cp", "ranks", "layout", "keys"),
    [
        (2, 4, "tp=2 ep=2 train.recompute=projections", ""),
        manual(4, 4, "zero_stage=3 train.recompute=blocks", "model.sliding_window=9"),  # a window spans three chunks
        manual(2, 4, "tp=2", WARM_UP),
        manual(2, 2, "", "data.mask_documents=false model.index_topk=null model.num_nextn_predict_layers=2"),
    ],
)
def test_context_parallelism(cp, ranks, layout, keys):
    """Chunks must hold whole groups, of 2 and of 3 tokens."""
    assert_stirred_model_matches(ranks, f"cp={cp} {layout}", f"{ONE_STEP} data.seq_len={12 * cp} {keys}")


@pytest.mark.manual
@pytest.mark.parametrize(("tp", "keys"), [(2, ""), (1, "data.mask_documents=false model.index_topk=null")])
def test_its_attention_in_fp32(tp, keys):
    assert_matches_under_cp(f"{COMPRESSED} {keys}", 2, f"tp={tp}", 2 * tp)


@pytest.mark.parametrize(
    ("ranks", "layout", "keys"),
    [
        manual(4, "pp=2 ep=2 schedule=dualpipev", ""),
        manual(4, "ep=2 shard_size=2 zero_stage=3 train.micro_batch_size=1 train.recompute=blocks", ""),
        manual(2, "engine=deepspeed zero_stage=3", ""),
        manual(2, "engine=deepspeed zero_stage=2 ep=2", WARM_UP),
        manual(4, "pp=2 tp=2 schedule=zero_bubble", WARM_UP),
    ],
)
def test_the_other_layouts(ranks, layout, keys):
    assert_stirred_model_matches(ranks, layout, f"{ONE_STEP} {keys}")


def _losses_of_the_preset(*keys):
    shape = "tiny-v4 model.vocab_size=512 data.seq_len=64 train.global_batch_size=4 train.micro_batch_size=1"
    trainer, losses = new_trainer(load_config([*shape.split(), "optimizer.warmup_steps=0", *keys])), []
    for step in (1, 2):
        trainer.schedule(step)
        losses.append(trainer.step(share(trainer, 1)).losses)
    return torch.stack(losses)


@pytest.mark.parametrize("recipe", [manual("bf16"), manual("fp8"), manual("mxfp8"), manual("fp4_qat")])
def test_the_preset_learns_with_muon_in_each_recipe_and_layout(recipe):
    """The bound is BF16's resolution, in which tensor and expert parallelism add their partial sums."""
    key = f"precision.recipe={recipe}"
    alone = _losses_of_the_preset(key)
    assert (alone[1] < alone[0] - 0.1).all()
    shared = run_ranks(4, _losses_of_the_preset, key, "parallel.tp=2", "parallel.ep=2", "parallel.zero_stage=3")[0]
    assert relative_error(shared, alone) < 2**-8


@pytest.mark.parametrize(
    ("keys", "reason"),
    [("parallel.tp=4", "does not divide model.o_groups=2"), ("parallel.cp=2 data.seq_len=16", "data.seq_len=24")],
)
def test_a_layout_that_would_cut_a_group_is_refused(keys, reason):
    assert reason in layout_problem(small_config(*V4.split(), *keys.split()), 4)
