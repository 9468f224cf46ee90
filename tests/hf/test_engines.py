"""Exports against the rules of vLLM 0.36 and SGLang 1.0, as their source has them. Neither engine is run."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import save_file

import megatrain
from megatrain.config import load_config
from megatrain.model.rope import rotation, softmax_scale
from tests.hf.oracle import IDS, tensors_in
from tests.hf.test_export import INDEXED, KIMI, V2, WIDE, YARN
from tests.infer.models import result, save_model

FP8 = torch.float8_e4m3fn
WHOLE = [*WIDE, "model.qk_nope_head_dim=64", "model.v_head_dim=64"]
WHOLE_KIMI = [*WHOLE, *KIMI, "model.linear_head_dim=128", "model.linear_num_heads=2", "model.q_lora_rank=null"]
# For each engine, the module into which it loads a published matrix, where that has another name.
SHARED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
STACKS = {
    "vllm": SHARED | dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "fused_qkv_a_proj"),
    "sglang": SHARED | dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "fused_qkv_a_proj_with_mqa"),
}
DELTA_STACKS = {
    "vllm": dict.fromkeys(["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"], "in_proj_qkvgfab"),
    "sglang": dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj"),
}


@pytest.fixture
def export(tmp_path, capsys):
    def run(*overrides, format="fp32"):
        model = save_model(tmp_path / format / "run", *overrides)
        out = tmp_path / format / "out"
        notes = result(capsys, "export", tmp_path / format / "run", "--out", out, "--format", format)["notes"]
        return model, json.loads((out / "config.json").read_text()), out, "\n".join(notes)

    return run


def modules_of(engine, tensors, config):
    """The engine's quantisable modules by name, each with the published matrices that it stacks."""
    modules = {}
    for name, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*)\.(\w+_proj(?:_with_mqa)?|w[123k]|wq_b)\.weight", name)):
            continue
        parent, layer = found.groups()
        if layer in ("eh_proj", "weights_proj"):  # never quantised
            continue
        stacks = DELTA_STACKS[engine] if f"{parent}.A_log" in tensors else STACKS[engine]
        if layer == "kv_a_proj_with_mqa" and not config["q_lora_rank"]:
            stacks = {}
        module = parent.rpartition(".")[0] if ".experts." in parent else f"{parent}.{stacks.get(layer, layer)}"
        if engine == "sglang":
            module = module.replace("block_sparse_moe", "mlp").replace(
                f"layers.{config['num_hidden_layers']}.", "decoder."
            )
        modules.setdefault(module, {})[name] = tensor
    return modules


@pytest.mark.parametrize(
    "shape",
    [
        WHOLE,
        [*WHOLE, "model.qk_rope_head_dim=128", "model.qk_nope_head_dim=128"],
        [*WHOLE, "model.moe_intermediate_size=64", "model.q_lora_rank=64", "model.kv_lora_rank=64"],
        [*WHOLE, *INDEXED, "model.index_head_dim=128"],
        WHOLE_KIMI,
        [*WHOLE_KIMI, "model.moe_intermediate_size=192"],
    ],
)
def test_each_module_of_an_engine_is_wholly_fp8_or_is_listed_by_the_engines_name(shape, export):
    _, config, out, _ = export(*shape, format="fp8")
    tensors, listed = tensors_in(out), config["quantization_config"]["modules_to_not_convert"]
    assert any(tensor.dtype == FP8 for tensor in tensors.values())
    for engine in STACKS:
        for module, matrices in modules_of(engine, tensors, config).items():
            assert {matrix.dtype for matrix in matrices.values()} == {torch.bfloat16 if module in listed else FP8}, (
                module
            )
            for name, matrix in matrices.items() if module not in listed else ():
                may_end_in_a_part = len(matrices) == 1 or "kv_a_proj" in name
                assert matrix.shape[1] % 128 == 0 and (may_end_in_a_part or matrix.shape[0] % 128 == 0), name
                # SGLang's Kimi-Linear splits this matrix without looking at its block scales.
                assert not (config["model_type"] == "kimi_linear" and "kv_b_proj" in name)


@pytest.mark.parametrize(
    "keys", ["rope_theta: 100", "mscale: 0.7", "mscale_all_dim: 1.3", "mscale: 0.7, mscale_all_dim: 1.3"]
)
def test_yarn_has_our_temperatures_by_the_engines_formula(keys, export):
    model, config, _, _ = export(YARN % keys)
    stated = config["rope_scaling"]
    rotary, whole = (
        1 + 0.1 * stated.get(key, default) * math.log(stated["factor"])
        for key, default in (("mscale", 1), ("mscale_all_dim", 0))
    )
    assert rotation(model.config, torch.zeros(1)).cos.max().item() == pytest.approx(rotary / whole, rel=1e-6)
    assert softmax_scale(model.config) == pytest.approx(model.config.qk_head_dim**-0.5 * whole**2)


def test_a_tied_head_is_written_and_rotary_pairs_are_interleaved(export):
    _, config, out, _ = export("model.tie_word_embeddings=true", "model.rope_interleave=false", format="fp8")
    tensors = tensors_in(out)
    assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"])
    assert config["rope_interleave"] and config["tie_word_embeddings"]


def test_permuted_fp8_rows_hold_the_values_that_training_saw(export, monkeypatch):
    monkeypatch.setattr("megatrain.hf.shards.CHUNK_VALUES", 1)  # with heads of 96, chunks then end inside rotary rows
    model, _, out, _ = export(*WIDE, "model.qk_nope_head_dim=32", "model.rope_interleave=false", format="fp8")
    heads = model.layers["0"].self_attn.q_proj.dequantized().float().view(4, 96, -1)
    got = megatrain.load(out).layers["0"].self_attn.q_proj.weight.view(4, 96, -1)
    assert torch.equal(got[:, :32], heads[:, :32])
    assert torch.equal(got[:, 32::2], heads[:, 32:64]) and torch.equal(got[:, 33::2], heads[:, 64:])


def test_fp4_experts_have_each_engines_names_and_read_back_under_all_of_them(export):
    shape, name = [*WHOLE, "precision.recipe=fp4_qat"], "model.layers.1.mlp.experts.0.up_proj.weight"
    (_, usual, out, said), (_, vllm, vllm_out, vllm_said) = (export(*shape, format=f) for f in ("mxfp4", "mxfp4-vllm"))
    assert usual["quantization_config"]["routed_experts_quant_method"] == "mxfp4"
    assert vllm["quantization_config"]["store_dtype"] == "mxfp4"
    # With both keys, one engine would load the codes and pass over their scales.
    assert "store_dtype" not in usual["quantization_config"]
    assert "routed_experts_quant_method" not in vllm["quantization_config"]
    assert "vLLM loads only --format mxfp4-vllm" in said and "SGLang load only --format mxfp4" in vllm_said
    tensors, want = tensors_in(out), megatrain.load(out)(IDS).logits
    assert tensors[f"{name}_scale_inv"].shape == tensors_in(vllm_out)[f"{name}_scale"].shape == (128, 8)
    assert torch.equal(megatrain.load(vllm_out)(IDS).logits, want)
    # DeepSeek-V4's name, which release 0.2 wrote.
    renamed = {re.sub(r"(experts\.\d+\.\w+)\.weight_scale_inv", r"\1.scale", key): t for key, t in tensors.items()}
    save_file(renamed, out / "model.safetensors")
    assert torch.equal(megatrain.load(out)(IDS).logits, want)


SERVED = ["model.kv_lora_rank=256", "model.qk_rope_head_dim=64", "model.num_nextn_predict_layers=1"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ([], ""),
        (["model.num_nextn_predict_layers=2"], "SGLang drafts at depth 1 only"),
        (["model.kv_lora_rank=64"], "320, 512 or 576, and this model's is 128"),
        (["model.rms_norm_eps=1e-5"], "latent norms"),
        (V2, "do not draft"),
        ([*KIMI, "model.q_lora_rank=null"], "output norm"),
        ([YARN % "mscale: 1"], "--max-model-len 128"),
    ],
)
def test_a_limit_of_the_engines_is_stated_when_it_applies(keys, said, export):
    notes = export(*SERVED, *keys)[3]
    assert said in notes and len(notes.splitlines()) == bool(said)


def test_the_moonlight_preset_has_its_published_constants():
    model = load_config(["moonlight-16b"]).model
    assert (model.rope_parameters.rope_theta, model.rms_norm_eps) == (50000, 1e-5)
