"""Decoding a token at a time, from a cache in each format, against the training pass."""

import pytest
import torch

from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import open_model
from megatrain.infer.stage import InferenceStage, Segment
from megatrain.model import Model
from megatrain.model.kv_cache import Storage
from megatrain.precision import Linear, Precision
from megatrain.quant import quantize
from tests.hf.oracle import IDS, worst_error
from tests.infer.models import save_model
from tests.small import FRONTIER, small_config

CPU = torch.device("cpu")
WIDE = ["model.kv_lora_rank=160", "model.num_hidden_layers=1", "model.num_nextn_predict_layers=0"]


def stepwise_logits(model, format):
    """Ten tokens in one pass, then one at a time, for two sequences."""
    stage = InferenceStage(
        model, range(model.config.num_hidden_layers + 2), Storage(49, 2, 0, format, model.precision.device), 24
    )
    spans = [(0, 10), *((i, i + 1) for i in range(10, 24))]
    passes = [stage.run([Segment(b, 24 * b, i, IDS[b, i:j].tolist()) for b in (0, 1)], None) for i, j in spans]
    return stage, torch.cat([model.head(hidden).view(2, -1, 67) for hidden in passes], 1).cpu()


@pytest.mark.parametrize(
    ("format", "row_bytes", "most"), [("fp32", 4 * 164, 1e-5), ("bf16", 2 * 164, 1e-2), ("fp8", 160 + 8 + 2 * 4, 1e-2)]
)
@torch.no_grad()
def test_the_cache_holds_only_latent_and_rotary_key(format, row_bytes, most, tmp_path):
    rope = "model.rope_parameters={rope_type: yarn, factor: 4, original_max_position_embeddings: 8, mscale_all_dim: 1}"
    model = save_model(tmp_path / "run", *WIDE, rope, "model.rope_interleave=false", "model.q_lora_rank=null")
    if format == "fp8":  # the reference expands a latent that was rounded as the cache's is
        up = model.layers["0"].self_attn.kv_b_proj
        up.forward = lambda latent, norm: quantize(norm(latent)).dequantize() @ up.weight.T
    stage, got = stepwise_logits(load_frozen(open_model(tmp_path / "run"), CPU, None), format)
    assert stage.storage.nbytes == 49 * row_bytes
    assert worst_error(got, model(IDS).logits) < most


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("recipe", "most"), [("bf16", 0.03), ("fp8", 0.25)])
def test_low_precision_decoding_follows_the_trained_model(recipe, most, device, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.infer.frozen.CHUNK_VALUES", 1000)  # three experts at a time
    monkeypatch.setattr("megatrain.precision.choice.first_problem", lambda checks: None)  # it has tests of its own
    experts = ["model.first_k_dense_replace=0", "model.topk_group=4", "model.num_experts_per_tok=8"]  # none is left out
    model = save_model(tmp_path / "run", *WIDE, *experts, f"precision.recipe={recipe}")
    for asked in (None, recipe):
        frozen = load_frozen(open_model(tmp_path / "run"), torch.device(device), asked)
        with torch.no_grad():
            assert worst_error(stepwise_logits(frozen, "bf16")[1], model(IDS).logits) < most
        for name in ("lm_head", "layers.0.mlp.experts.down_proj"):
            ours, trained = (m.get_submodule(name) for m in (frozen, model))
            assert torch.equal(ours.dequantized().float().cpu(), trained.dequantized().float())
            assert ours.weight.data_ptr() == ours.pinned.rows.data.data_ptr()  # held once


@torch.no_grad()
def test_fp4_experts_and_indexer_keys_stay_packed(tmp_path):
    shape = [*FRONTIER.split(), "model.index_head_dim=32", "model.hidden_size=64", "model.moe_intermediate_size=32"]
    model = save_model(tmp_path / "run", *shape, "precision.recipe=fp4_qat", "model.num_nextn_predict_layers=0")
    frozen = load_frozen(open_model(tmp_path / "run"), CPU, None)
    # The same rounded weights and FP4 indexer, in the training pass with FP32 activations.
    exact = Model(model.config, Precision(small_config("precision.fp4_indexer=true").precision, CPU))
    rounded = {f"{name}.weight": m.dequantized() for name, m in model.named_modules() if isinstance(m, Linear)}
    exact.load_state_dict(model.state_dict() | rounded)
    stage, got = stepwise_logits(frozen, "fp32")
    assert worst_error(got, exact(IDS).logits) < 1e-5
    packed = frozen.layers["1"].mlp.experts.down_proj.pinned.rows
    assert 8 * (packed.data.nbytes + packed.scale.nbytes) == 4.25 * 8 * 64 * 32
    keys = stage.states[frozen.layers["1"].self_attn].beside
    assert 8 * sum(pool[0].nbytes for pool in keys.pools) == 4.25 * 32
