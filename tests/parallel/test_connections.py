"""A residual state that is wider than the model gives one process's result in each kind of layout."""

import pytest

from tests.parallel.equivalence import assert_matches_one_process
from tests.parallel.fp64 import record_in_fp64
from tests.small import HYPER, K3

MODELS = {"hyper-connections": HYPER, "Kimi K3": K3}
# With seven units, four stages have one boundary at the head or inside MTP, and six have nearly every boundary.
LAYOUTS = [
    (4, "pp=2 ep=2 schedule=dualpipev split=[2,2,1,2] train.recompute=blocks"),
    *(
        pytest.param(ranks, layout, marks=pytest.mark.manual)
        for ranks, layout in [
            (3, "pp=3 schedule=interleaved split=[1,2,1,1,1,1]"),
            (4, "pp=2 tp=2 schedule=zero_bubble train.recompute=projections"),
            (4, "pp=2 zero_stage=3 schedule=1f1b"),
            (2, "ep=2 train.micro_batch_size=1"),
            (2, "engine=deepspeed zero_stage=2 ep=2"),
            (2, "engine=deepspeed zero_stage=3 train.recompute=blocks"),
        ]
    ),
]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
@pytest.mark.parametrize("keys", MODELS.values(), ids=MODELS)
def test_a_layout_matches_one_process(keys, ranks, layout):
    """In FP64. While the streams are still alike, mixing them has almost no gradient, and AdamW magnifies its noise."""
    assert_matches_one_process(ranks, layout, f"{keys} train.steps=2", record_in_fp64, bound=1e-9)
