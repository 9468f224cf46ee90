"""Generating with DeepSeek-V4's cache of windows and entries, against the training pass."""

import random

import torch

from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import open_model
from megatrain.infer.stage import InferenceStage, Segment
from megatrain.model import Model
from megatrain.model.kv_cache import Storage
from megatrain.precision import Linear, Precision
from tests.deepseek_v4 import V4
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import save_model
from tests.infer.test_cache import CPU, stepwise_logits
from tests.small import small_config


@torch.no_grad()
def test_rejected_drafts_leave_no_trace_in_sequences_of_unequal_length(tmp_path):
    """Each pass has one to three true tokens of each sequence, and then up to two wrong ones."""
    model = save_model(tmp_path / "run", *V4.split(), "model.num_nextn_predict_layers=0")
    frozen, want, done = load_frozen(open_model(tmp_path / "run"), CPU, None), model(IDS).logits, [0, 0]
    stage, choose = InferenceStage(frozen, range(5), Storage(54, 2, 2, "fp32", CPU), 26), random.Random(0)
    while unfinished := [b for b in (0, 1) if done[b] < 24]:
        true = [IDS[b, done[b] : done[b] + choose.randint(1, 3)].tolist() for b in unfinished]
        wrong = [[66] * choose.randint(0, 2) for _ in unfinished]
        segments = [
            Segment(b, 27 * b, done[b], ids + more) for b, ids, more in zip(unfinished, true, wrong, strict=True)
        ]
        logits = frozen.head(stage.run(segments, None)).view(len(segments), -1, 67)
        for b, ids, got in zip(unfinished, true, logits, strict=True):
            assert worst_error(got[: len(ids)], want[b, done[b] : done[b] + len(ids)]) < 1e-5
            done[b] += len(ids)


@torch.no_grad()
def test_entries_are_cached_in_each_format_and_the_indexers_keys_in_fp4(tmp_path):
    shape = [*V4.split(), "model.index_head_dim=32", "model.head_dim=36", "model.num_nextn_predict_layers=0"]
    model = save_model(tmp_path / "run", *shape, "precision.recipe=fp4_qat")
    frozen = load_frozen(open_model(tmp_path / "run"), CPU, None)
    # The same rounded weights and FP4 indexer, in the training pass with FP32 activations.
    exact = Model(model.config, Precision(small_config("precision.fp4_indexer=true").precision, CPU))
    rounded = {f"{name}.weight": m.dequantized() for name, m in model.named_modules() if isinstance(m, Linear)}
    exact.load_state_dict(model.state_dict() | rounded)
    want = exact(IDS).logits
    assert worst_error(stepwise_logits(frozen, "fp32")[1], want) < 1e-5

    stage, got = stepwise_logits(frozen, "fp8")
    assert 1e-5 < ((got - want).norm(dim=2) / want.norm(dim=2)).median() < 0.05  # rounding may change an expert
    layer = frozen.layers["1"].self_attn
    for compressor, row_bytes in (layer.compressor, 32 + 4 + 2 * 4), (layer.indexer.compressor, 32 * 4.25 / 8):
        pools = [pool for cache in stage.states[layer][compressor].entries for pool in cache.pools]
        assert sum(pool.nbytes for pool in pools) == (49 // 2 + 2) * row_bytes
