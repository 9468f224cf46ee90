"""Sparse attention, delta attention and Engram together match one process in each kind of layout."""

import pytest
import torch

from megatrain.config import load_config
from tests.parallel.equivalence import assert_matches_one_process, assert_matches_one_process_in_fp64
from tests.ranks import run_ranks
from tests.small import FRONTIER, new_trainer, relative_error, share


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "tp=2 train.recompute=projections"),
        (4, "ep=2 shard_size=2 zero_stage=3 train.micro_batch_size=1 train.recompute=blocks"),
        (8, "pp=2 tp=2 ep=2 schedule=dualpipev"),
        (2, "engine=deepspeed zero_stage=2 ep=2 train.micro_batch_size=2"),
        (2, "engine=deepspeed zero_stage=3"),
    ],
)
def test_the_sparse_stage(ranks, layout):
    """This model magnifies rounding, so that in FP32 layouts differ by up to 4e-5. FP64 shows that it is no more.

    The square root in Engram's gate has a slope of up to 500 near 0. Delta attention's output at a document's first
    token is (q·k)·v, and where q·k is near 0 the norm after it divides by almost nothing.
    """
    assert_matches_one_process_in_fp64(ranks, layout, FRONTIER)
    assert_matches_one_process(ranks, layout, FRONTIER, bound=2e-4)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, "zero_stage=3"), (8, "pp=2 tp=2 ep=2 schedule=zero_bubble"), (2, "engine=deepspeed zero_stage=3")],
)
def test_the_indexers_warm_up(ranks, layout):
    assert_matches_one_process(ranks, layout, f"{FRONTIER} train.indexer_stage=warmup")


def _losses_of_the_preset(*layout):
    keys = "tiny-frontier model.vocab_size=512 data.seq_len=64 train.global_batch_size=4 train.micro_batch_size=1"
    trainer, losses = new_trainer(load_config([*keys.split(), *layout])), []
    for step in (1, 2):
        trainer.schedule(step)
        losses.append(trainer.step(share(trainer, step)).losses)
    return torch.stack(losses)


def test_the_preset_trains_in_fp4_with_everything_combined():
    """The bound is BF16's resolution, in which tensor and expert parallelism add their partial sums."""
    layout = ("parallel.pp=2", "parallel.tp=2", "parallel.ep=2", "parallel.schedule=dualpipev")
    assert relative_error(run_ranks(4, _losses_of_the_preset, *layout)[0], _losses_of_the_preset()) < 2**-8
