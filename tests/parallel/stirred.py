"""Compares layouts in FP64 from weights that are random where a run starts them at a constant.

Some gradients are zero but for rounding: that of the way in which equal streams are mixed, and that of a key's bias in
a channel that is not rotated. AdamW divides such rounding by its eps of 1e-8, and a tensor that started at 0 has
nothing else to be measured against. Random gates also make the streams differ, so that their mixing counts.
"""

from contextlib import contextmanager
from unittest import mock

from megatrain.spec.connections import hyper_connection
from megatrain.spec.layers import grouped_query_attention
from megatrain.spec.parameters import Normal
from tests.parallel.equivalence import assert_matches_one_process, record_awkward_documents_in_fp64
from tests.parallel.fp64 import record_in_fp64


@contextmanager
def _stirred():
    with (
        mock.patch.object(hyper_connection, "Constant", lambda _: Normal(1.0)),
        mock.patch.object(grouped_query_attention, "Constant", lambda _: Normal(1.0)),
    ):
        yield


@_stirred()
def _record(config):
    return record_in_fp64(config)


@_stirred()
def _record_awkward_documents(config):
    return record_awkward_documents_in_fp64(config)


def assert_stirred_model_matches(ranks, layout, shared):
    """With `cp`, it takes one step on sequences whose documents start at the chunks' edges."""
    record = _record
    if "cp=" in layout:
        record, shared = _record_awkward_documents, f"data.seq_len=24 train.steps=1 train.global_batch_size=4 {shared}"
    assert_matches_one_process(ranks, layout, shared, record, bound=1e-11)
