"""Kimi K3's family. No other program here can load it, so names and shapes are checked against the release's."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatrain
from megatrain.config import load_config
from megatrain.hf.config import read_model_config
from megatrain.spec.families import nearest_family
from megatrain.spec.model import count_parameters
from tests.hf.oracle import IDS
from tests.infer.models import result, save_model
from tests.small import K3

# The release's config.json, without the keys that do not concern the model's shape.
RELEASED = {
    "architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", "vocab_size": 163840, "hidden_size": 7168,
    "num_hidden_layers": 93, "attn_res_block_size": 12, "first_k_dense_replace": 1, "intermediate_size": 33792,
    "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0, "rms_norm_eps": 1e-5,
    "num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2, "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584, "latent_moe_use_norm": True, "moe_renormalize": True, "moe_layer_freq": 1,
    "moe_router_activation_func": "sigmoid", "routed_scaling_factor": 1.0, "topk_method": "noaux_tc",
    "num_attention_heads": 96, "num_key_value_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "mla_use_nope": True, "mla_use_output_gate": True,
    "max_position_embeddings": 1048576, "num_nextn_predict_layers": 0, "tie_word_embeddings": False,
    "linear_attn_config": {
        "full_attn_layers": [*range(4, 93, 4), 93], "kda_layers": [n for n in range(1, 93) if n % 4], "num_heads": 96,
        "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0, "use_full_rank_gate": True,
    },
}  # fmt: skip
WRAPPED = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "text_config": RELEASED}
# The release's tensors of a block with delta attention, and of one with latent attention. Experts are unpacked.
EVERY_BLOCK = """
    input_layernorm:7168 post_attention_layernorm:7168 self_attn.g_proj:12288,7168 self_attn.o_proj:7168,12288
    self_attention_res_norm:7168 self_attention_res_proj:1,7168 mlp_res_norm:7168 mlp_res_proj:1,7168
    MOE.gate:896,7168 MOE.gate.e_score_correction_bias:896 MOE.routed_expert_norm:3584
    MOE.routed_expert_down_proj:3584,7168 MOE.routed_expert_up_proj:7168,3584 MOE.shared_experts.down_proj:7168,6144
    MOE.shared_experts.gate_proj:6144,7168 MOE.shared_experts.up_proj:6144,7168
    MOE.experts.0.w1:3072,3584 MOE.experts.0.w2:3584,3072 MOE.experts.0.w3:3072,3584
""".replace("MOE", "block_sparse_moe")
DELTA = """
    A_log:96 dt_bias:12288 f_a_proj:128,7168 f_b_proj:12288,128 b_proj:96,7168 o_norm:128 q_proj:12288,7168
    k_proj:12288,7168 v_proj:12288,7168 q_conv1d:12288,1,4 k_conv1d:12288,1,4 v_conv1d:12288,1,4
"""
LATENT = """
    q_a_proj:1536,7168 q_a_layernorm:1536 q_b_proj:18432,1536 kv_a_proj_with_mqa:576,7168 kv_a_layernorm:512
    kv_b_proj:24576,512
"""
SMALL = f"{K3} model.num_nextn_predict_layers=0 model.routed_expert_hidden_size=32 model.moe_intermediate_size=32"


@pytest.mark.parametrize("published", [WRAPPED, RELEASED], ids=["wrapped", "alone"])
def test_the_preset_is_the_released_config(published, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published))
    preset = load_config(["kimi-k3"]).model
    assert read_model_config(tmp_path) == preset.replace(initializer_range=0.02)
    assert count_parameters(preset) == 2_779_484_393_568
    assert round((count_parameters(preset, active=True) - 163840 * 7168) / 1e9, 2) == 104.19


def test_names_and_shapes_are_the_releases():
    model = load_config(["kimi-k3"]).model
    family = nearest_family(model.replace(num_hidden_layers=4, layer_types=model.layer_types[:4]))
    assert family.unsupported() == []
    shapes = {each.name: each.stored_shape for stack in family.published_tensors.values() for each in stack}
    assert shapes["language_model.model.output_attn_res_proj.weight"] == (1, 7168)
    assert {"language_model.lm_head.weight", "language_model.model.output_attn_res_norm.weight"} < shapes.keys()
    for block, attention in ((2, DELTA), (3, LATENT)):
        prefix = f"language_model.model.layers.{block}."
        own = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
        found = {f"{name}:{','.join(map(str, shape))}" for name, shape in own.items()}
        found = {entry for entry in found if ".experts." not in entry or ".experts.0." in entry}
        expected = {*EVERY_BLOCK.split(), *(f"self_attn.{entry}" for entry in attention.split())}
        assert {entry.replace(".weight:", ":") for entry in found} == expected


def test_an_export_loads_again_and_so_does_the_releases_form_of_it(tmp_path, capsys):
    model, out = save_model(tmp_path / "run", *SMALL.split()), tmp_path / "hf"
    written = result(capsys, "export", tmp_path / "run", "--out", out, "--format", "fp32")
    assert written["architecture"] == "KimiK3ForConditionalGeneration"
    assert torch.equal(megatrain.load(out)(IDS).logits, model(IDS).logits)

    # The release has a vision tower, padded decay rates, and experts in the MXFP4 of compressed-tensors.
    (file,), values = out.glob("*.safetensors"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors, values, experts = load_file(file), torch.cat([values, -values]), {}
    for name, tensor in list(tensors.items()):
        if name.endswith("A_log"):
            tensors[name] = torch.cat([tensor, torch.full([2], torch.nan)])
        elif ".experts." in name:
            codes, exponents = torch.randint(16, tensors.pop(name).shape), torch.randint(120, 125, (32, 1))
            tensors[f"{name}_packed"] = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
            tensors[f"{name}_scale"], experts[name] = exponents.byte(), values[codes] * 2.0 ** (exponents - 127)
    save_file(tensors | {"vision_tower.patch_embed.proj.weight": torch.ones(2, 3, 1, 1)}, file)
    loaded = megatrain.load(out)
    assert loaded.precision.recipe.name == "bf16"
    for name, tensor in loaded.state_dict().items():
        assert ".experts." in name or torch.equal(tensor, model.state_dict()[name]), name
    expected = experts["language_model.model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    assert torch.equal(loaded.layers["1"].mlp.experts.gate_up_proj.weight.view(8, 2, 32, 32)[2, 1], expected)


def test_place_takes_the_real_shapes(capsys):
    found = result(capsys, "place", "kimi-k3", "--device", "wse-3t", "--weight-bits", 4)
    kinds = [kind for device in found["placement"] for kind in device["kinds"]]
    assert (kinds.count("linear"), kinds.count("dense")) == (69, 24)
    assert sum(device["weight_bytes"] for device in found["placement"]) == pytest.approx(2_779_484_393_568 / 2)
