from unittest import mock

import torch

from tests.parallel.equivalence import assert_matches_one_process
from tests.small import record_training


def without_inductor():
    """Dynamo and AOTAutograd are what meet our autograd functions, so Inductor's minutes are left out."""
    compile = torch.compile

    def with_aot_eager(function, options=None, **settings):
        return compile(function, backend="aot_eager", **settings)

    return mock.patch.object(torch, "compile", with_aot_eager)


def traced(config):
    with without_inductor():
        return record_training(config)


def test_compiled_blocks_under_tensor_parallelism_match_eager_ones():
    shared = "model.num_hidden_layers=1 model.num_nextn_predict_layers=1 train.steps=2"
    assert_matches_one_process(4, "tp=2 train.compile=true", shared, traced)
