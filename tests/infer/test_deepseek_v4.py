"""Generating with DeepSeek-V4's cache of windows and entries, against the training pass."""

import torch

from megatrain.infer.frozen import load_frozen
from megatrain.infer.generation import Options
from megatrain.infer.saved import open_model
from megatrain.model import Model
from megatrain.precision import Linear, Precision
from tests.deepseek_v4 import V4
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import save_model
from tests.infer.test_cache import CPU, stepwise_logits
from tests.infer.test_generation import NEW, PROMPTS, VOCAB, run, tokens
from tests.small import small_config


@torch.no_grad()
def test_greedy_output_is_the_same_with_batches_and_rejected_drafts(tmp_path):
    model = save_model(tmp_path / "run", *V4.split(), "model.initializer_range=0.3")
    report = run(open_model(tmp_path / "run"), Options(batch_size=3, draft_depth=2))
    assert 0 < report.acceptance[0] < 1
    for prompt, count, new in zip(PROMPTS, NEW, tokens(report), strict=True):
        assert new == model(torch.tensor([prompt + new])).logits[0, -count - 1 : -1, :VOCAB].argmax(1).tolist()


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
