"""The families beyond DeepSeek's and Kimi's, against transformers: logits and every gradient, in both directions."""

import json

import pytest
import torch
import transformers

import megatrain
from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.hf import read_model_config
from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.spec.families import nearest_family
from megatrain.spec.model import count_parameters
from tests.hf.oracle import (
    IDS,
    assert_exports,
    assert_imports,
    edit_config,
    open_stock,
    tensors_in,
    theirs,
    worst_error,
)
from tests.infer.models import result, save_model
from tests.small import GROUPED, LINEAR, SPARSE, small_config

STRETCHED = {"rope_theta": 80.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 3.0}
HEADS = {"num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 128}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1}
THEIRS = {
    "Llama": HEADS | {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "Qwen3": HEADS | {"num_key_value_heads": 1, "rope_parameters": STRETCHED | {"rope_type": "yarn"}},
    "Qwen3Moe": HEADS | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "Glm4Moe": HEADS | {"attention_bias": True, "use_qk_norm": True},
    "MiniMaxM2": HEADS | TOKENS | {"num_local_experts": 8, "rotary_dim": 4},
    "Glm4MoeLite": {},
    "GlmMoeDsa": {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 12},
}
DENSE = "model.first_k_dense_replace=9"
PLAIN = "model.n_shared_experts=0 model.n_group=1 model.topk_group=1 model.routed_scaling_factor=1"
OURS = {
    "Llama": f"{GROUPED} {DENSE} model.head_dim=null model.num_key_value_heads=4",
    "Qwen3": f"{GROUPED} {DENSE} model.qk_norm=per_head model.tie_word_embeddings=true",
    "Qwen3Moe": f"{GROUPED} {PLAIN} model.qk_norm=per_head model.scoring_func=softmax model.norm_topk_prob=false",
    "Glm4Moe": f"{GROUPED} model.attention_bias=true model.partial_rotary_factor=0.5 model.n_shared_experts=0",
    "MiniMaxM2": f"{GROUPED} {PLAIN} model.qk_norm=all_heads model.first_k_dense_replace=0",
    "Glm4MoeLite": "model.export_as=glm4_moe_lite model.first_k_dense_replace=2 model.rope_interleave=false",
    "GlmMoeDsa": f"{SPARSE} model.index_n_heads=24 model.indexer_rope_interleave=true",
}


@pytest.mark.parametrize("family", THEIRS)
def test_an_import_has_transformers_logits_and_gradients(family, tmp_path):
    model = assert_imports(theirs(family, **THEIRS[family]), tmp_path)
    nearest = nearest_family(model.config)
    assert (nearest.architecture, nearest.unsupported()) == (f"{family}ForCausalLM", [])


@pytest.mark.parametrize("family", OURS)
def test_an_export_has_our_logits_and_gradients_and_keeps_its_mtp_chain(family, tmp_path):
    """transformers builds the first MTP layer like block 0, so its chain is run where the two have one kind of MLP."""
    model = save_model(tmp_path / "run", *OURS[family].split())
    assert_exports(model, tmp_path, f"{family}ForCausalLM", mtp=family in ("Llama", "Glm4Moe", "MiniMaxM2"))
    want, again = model(IDS), megatrain.load(tmp_path / "ours")(IDS)
    assert len(again.mtp_logits) == 2
    torch.testing.assert_close([again.logits, *again.mtp_logits], [want.logits, *want.mtp_logits])


@pytest.mark.parametrize(
    ("keys", "lacks"),
    [
        (f"{DENSE} model.hidden_size=26", "model.num_attention_heads=4"),
        (f"{PLAIN} model.scoring_func=softmax", "model.qk_norm=null"),
        (f"{OURS['Qwen3Moe']} model.n_shared_experts=1", "model.n_shared_experts=1"),
        (f"{OURS['Qwen3Moe']} model.partial_rotary_factor=0.5", "model.partial_rotary_factor=0.5"),
        (f"{OURS['MiniMaxM2']} model.attention_bias=true", "model.attention_bias=true"),
        (f"{OURS['MiniMaxM2']} model.norm_topk_prob=false", "model.norm_topk_prob=false"),
        (f"{OURS['MiniMaxM2']} {DENSE}", "model.first_k_dense_replace=9"),
        ("model.mla_use_nope=true", "model.mla_use_nope=true"),
        (LINEAR.split()[0], 'model.layer_types=["linear_attention", "full_attention"]'),
    ],
)
def test_a_model_that_its_family_would_compute_differently_does_not_belong_to_it(keys, lacks):
    assert nearest_family(small_config(*f"{GROUPED} {keys}".split()).model).unsupported() == [lacks]


@pytest.mark.parametrize("family", ["Glm4Moe", "MiniMaxM2"])
def test_an_fp8_export_has_the_weights_that_training_saw_here_and_in_transformers(family, tmp_path, capsys):
    """The three projections are one tensor here, and each has scales of its own there."""
    wide = """model.hidden_size=128 model.head_dim=128 model.intermediate_size=128 model.moe_intermediate_size=128
        model.num_hidden_layers=1 model.num_nextn_predict_layers=0 model.n_shared_experts=0 precision.recipe=fp8"""
    model, out = save_model(tmp_path / "run", *f"{OURS[family]} {wide}".split()), tmp_path / "out"
    result(capsys, "export", tmp_path / "run", "--out", out, "--format", "fp8")
    assert tensors_in(out)["model.layers.0.self_attn.k_proj.weight_scale_inv"].shape == (2, 1)
    stock = open_stock(out)
    stated = json.loads((out / "config.json").read_text())["quantization_config"]
    edit_config(out, quantization_config=stated | {"fmt": "float8_e4m3fn"})  # as MiniMax spells it
    again = megatrain.load(out)
    assert torch.equal(*(each.layers["0"].self_attn.qkv_proj.dequantized() for each in (again, model)))
    exact = Model(again.config, Precision(small_config().precision, torch.device("cpu")))
    exact.load_state_dict(again.state_dict())
    assert worst_error(stock(IDS).logits, exact(IDS).logits) < 1e-5


def config_in(folder, **stated):
    (folder / "config.json").write_text(json.dumps(stated))
    return read_model_config(folder)


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "qwen3_moe", "glm4_moe", "minimax_m2", "glm4_moe_lite", "glm_moe_dsa"]
)
def test_a_silent_config_means_what_it_does_to_transformers(kind, tmp_path):
    stated = {"model_type": kind, **({"head_dim": 128} if kind == "glm4_moe" else {})}  # its default cannot be halved
    model, stock = config_in(tmp_path, **stated), transformers.AutoConfig.for_model(**stated)
    family = nearest_family(model)
    for key, value in family.write_config().items():
        if key != "architectures":
            assert stock.rope_parameters.get(key, getattr(stock, key, None)) in (value, None) or value is None, key
    assert model.partial_rotary_factor == stock.rope_parameters.get("partial_rotary_factor", 1)


def test_an_original_context_beside_the_rotary_settings_counts_as_it_does_in_transformers(tmp_path):
    theirs("Llama", **THEIRS["Llama"]).save_pretrained(tmp_path)
    edit_config(tmp_path, original_max_position_embeddings=16)
    assert worst_error(open_stock(tmp_path)(IDS).logits, megatrain.load(tmp_path)(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
        ("llama", "rope_scaling", {"rope_type": "dynamic", "factor": 2}),
        ("qwen3", "is_causal", False),
        ("qwen3", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3_moe", "mlp_only_layers", [1]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("glm_moe_dsa", "indexer_types", ["full", "shared"]),
        ("glm_moe_dsa", "index_topk_freq", 4),
    ],
)
def test_a_setting_that_we_would_compute_differently_is_refused(kind, key, value, tmp_path):
    with pytest.raises(UserError, match=next(iter(value)) if key.startswith("rope") else key):
        config_in(tmp_path, model_type=kind, **{key: value})


@pytest.mark.parametrize(
    ("preset", "architecture", "total"),
    [
        ("kimi-k2", "DeepseekV3", 1_026_408_209_408),
        ("glm-4.5-air", "Glm4Moe", 106_852_245_504),
        ("glm-4.7-flash", "Glm4MoeLite", 29_943_390_976),
        ("glm-5", "GlmMoeDsa", 743_911_199_232),
        ("qwen3-30b-a3b", "Qwen3Moe", 30_532_122_624),
    ],
)
def test_a_preset_has_as_many_parameters_as_transformers_builds(preset, architecture, total):
    model = load_config([preset]).model
    family = nearest_family(model)
    assert (family.architecture, family.unsupported()) == (f"{architecture}ForCausalLM", [])
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**family.write_config())
        )
    assert count_parameters(model) == sum(parameter.numel() for parameter in stock.parameters()) == total
