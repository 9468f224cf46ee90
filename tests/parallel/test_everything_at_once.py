"""Overlap, two hops, narrow gathers, merged wgrads, a pipeline, FP8, Muon with QK-clip and lookup tables in one run."""

from unittest import mock

import torch

from megatrain.config import with_overrides
from megatrain.kernels.definitions import TorchKernels
from tests.parallel.fp64 import in_fp64
from tests.ranks import run_ranks
from tests.small import assemble, new_trainer, share, small_config, snapshot, worst_error

MODEL = """
    model.num_hidden_layers=4 model.first_k_dense_replace=0 model.num_nextn_predict_layers=0
    model.engram_layers=[1] model.engram_heads=2 model.engram_head_dim=3 model.engram_table_size=20
    precision.recipe=fp8 optimizer.name=muon optimizer.lr=0.01 optimizer.qk_clip=0.5
    train.micro_batch_size=1 train.global_batch_size=12
"""
# Each rank has 3 micro-batches, which is one fewer than fills the pipeline.
LAYOUT = "parallel.pp=2 parallel.schedule=dualpipev parallel.split=[2,1,1,2] parallel.ep=4 parallel.node_size=2"


def _one_step(config):
    """The gradients and the new weights; then the relays, the quantised gathers and the merged GEMMs that it took."""
    merge = TorchKernels.merged_weight_gradient
    with (
        in_fp64(),
        mock.patch.object(TorchKernels, "merges_weight_gradients", lambda _: True),
        mock.patch.object(TorchKernels, "merged_weight_gradient", autospec=True, side_effect=merge) as merged,
    ):
        trainer = new_trainer(config)
        outcome = trainer.forward_backward(share(trainer))
        gradients = snapshot(trainer, grads=True)
        trainer.update(outcome, skip=torch.tensor(False))
        gathered = sum(bool(getattr(layer, "gathered", None)) for layer in trainer.model.modules())
        return gradients, snapshot(trainer), (trainer.mesh.relays - 1, gathered, merged.call_count)


def _with_and_without_overlap(config):
    return [_one_step(with_overrides(config, f"parallel.overlap={overlap}")) for overlap in ("true", "false")]


def test_it_matches_one_process_and_overlap_changes_no_bit():
    (alone,) = run_ranks(1, _one_step, small_config(*MODEL.split()))
    ranks = run_ranks(8, _with_and_without_overlap, small_config(*MODEL.split(), *LAYOUT.split()))
    overlapped, plain = zip(*ranks, strict=True)
    assert all(all(used) for _, _, used in overlapped)
    for kind in range(2):
        got = assemble(*(rank[kind] for rank in overlapped))
        torch.testing.assert_close(got, assemble(*(rank[kind] for rank in plain)), rtol=0, atol=0)
        error, name = worst_error(got, assemble(alone[kind]))
        assert error < 1e-5, name
