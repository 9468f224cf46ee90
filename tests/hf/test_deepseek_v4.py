"""DeepSeek-V4 to and from transformers, which has its trunk but not its MTP module."""

import json
import re
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import save_file

import megatrain
from megatrain.config import load_config
from megatrain.errors import UserError
from megatrain.export_formats import EXPORT_FORMATS
from megatrain.hf.config import read_model_config
from megatrain.hf.reader import HfReader
from megatrain.hf.writer import write_model
from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.spec.families.deepseek_v4 import DeepseekV4
from megatrain.spec.model import count_parameters
from tests.deepseek_v4 import V4
from tests.hf.oracle import IDS, assert_exports, assert_imports, open_stock, tensors_in, worst_error
from tests.infer.models import save_model
from tests.parallel.fp64 import in_fp64
from tests.ranks import run_ranks
from tests.small import relative_error, small_config

YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}
OUR_YARN = "model.rope_parameters={rope_type: yarn, factor: 16, original_max_position_embeddings: 64}"
# With fewer heads in the indexer ReLU makes scores tie at 0, and transformers breaks ties otherwise.
SHAPE = {
    **{"vocab_size": 67, "hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 8},
    **{"qk_rope_head_dim": 4, "q_lora_rank": 14, "o_groups": 2, "o_lora_rank": 5, "sliding_window": 4},
    **{"compress_ratios": [0, 4, 128, 0], "compress_rate_hca": 5, "index_topk": 3, "index_n_heads": 24},
    **{"index_head_dim": 8, "rope_theta": 100, "compress_rope_theta": 300, "rope_scaling": YARN, "hc_mult": 3},
    **{"moe_intermediate_size": 12, "n_routed_experts": 8, "num_experts_per_tok": 3, "num_hash_layers": 1},
    **{"swiglu_limit": 0.8, "initializer_range": 0.15, "rms_norm_eps": 1e-2},
}
# The keys of DeepSeek-V4-Flash's released config.json that differ from transformers' defaults, or have another form.
FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32},
    **{"rope_theta": 10000, "qk_rope_head_dim": 64, "num_hash_layers": 3, "topk_method": "noaux_tc"},
}
PRO = FLASH | {
    **{"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16},
    **{"index_topk": 1024, "n_routed_experts": 384, "moe_intermediate_size": 3072, "routed_scaling_factor": 2.5},
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
}


def read(settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    return read_model_config(folder)


def write(model, folder, format="fp32"):
    tensors = model.state_dict()
    folder.mkdir()

    def read_rows(name, rows):
        return tensors[name][rows.start : rows.stop]

    return write_model(folder, model.config, model.precision.config, read_rows, EXPORT_FORMATS[format], 10**9, {})


def stir(model):
    """At their initial values the position biases do nothing, and the streams stay nearly equal.

    How equal streams are weighted before a norm hardly matters, so that gradient would be mostly rounding.
    """
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith(("position_bias", "base", "scale")):
            tensor.normal_(std=2 if name.endswith("_hc.base") else 0.5)


def ours(folder, *keys):
    return save_model(folder / "run", *V4.split(), "model.index_n_heads=24", *keys, edit=stir)


def theirs():
    torch.manual_seed(0)
    stock = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**deepcopy(SHAPE))).eval()
    for name, tensor in stock.state_dict().items():
        if name.endswith("tid2eid"):  # it starts as zeros
            tensor.copy_(torch.rand(67, 8).argsort()[:, :3])
        elif tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    stir(stock)
    return stock


def test_a_model_of_transformers_has_its_logits_and_gradients_here(tmp_path):
    assert assert_imports(theirs(), tmp_path).config.num_nextn_predict_layers == 0


def _gradients_of_the_connections(model):
    model.requires_grad_()
    torch.nn.functional.cross_entropy(model(IDS).logits[:, :-1].mT, IDS[:, 1:]).backward()
    found = {name.removeprefix("model."): each.grad for name, each in model.named_parameters() if "hc" in name}
    return {name: grad for name, grad in found.items() if grad is not None}  # MTP's have none


@in_fp64()
def _both_in_fp64(config, weights, stock_config, stock_weights):
    model = Model(config, Precision(small_config().precision, torch.device("cpu")))
    stock = transformers.DeepseekV4ForCausalLM(stock_config)
    stock.set_experts_implementation("eager")  # the others have no FP64
    model.load_state_dict(weights)
    stock.load_state_dict(stock_weights)
    return _gradients_of_the_connections(model), _gradients_of_the_connections(stock)


@pytest.mark.parametrize("direction", ["import", "export"])
def test_each_gradient_of_the_hyper_connections_matches_in_fp64(direction, tmp_path):
    """With -s it also prints how far each side's FP32 is from transformers' FP64."""
    if direction == "import":
        stock = theirs()
        stock.save_pretrained(tmp_path)
        model = megatrain.load(tmp_path)
    else:
        model = ours(tmp_path, OUR_YARN)
        write(model, tmp_path / "ours")
        stock = open_stock(tmp_path / "ours")
    ((found, exact),) = run_ranks(1, _both_in_fp64, model.config, model.state_dict(), stock.config, stock.state_dict())
    assert len(exact) == 21 and max(relative_error(found[name], exact[name]) for name in exact) < 1e-11
    for side, each in (("megatrain", model), ("transformers", stock)):
        grads = _gradients_of_the_connections(each)
        print(side, "in FP32: {:.1e} in {}".format(*max((relative_error(grads[n], exact[n]), n) for n in exact)))


@pytest.mark.parametrize(
    "keys",
    [
        [OUR_YARN],
        ["model.layer_types=[heavily_compressed_attention]", "model.index_topk=null", "model.tie_word_embeddings=true"],
    ],
    ids=["YaRN", "tied, without an indexer"],
)
def test_our_model_has_its_logits_and_gradients_in_transformers_and_returns_with_its_mtp(keys, tmp_path):
    model = ours(tmp_path, *keys)
    assert_exports(model, tmp_path, "DeepseekV4ForCausalLM")
    again = megatrain.load(tmp_path / "ours")
    assert all(map(torch.equal, again(IDS).mtp_logits, model(IDS).mtp_logits))
    assert again.config.num_nextn_predict_layers == 2


def test_a_quantised_export_loads_in_transformers_and_in_the_releases_form_here(tmp_path):
    shape = ["model.hidden_size=32", "model.moe_intermediate_size=32", "model.num_nextn_predict_layers=1"]
    write(ours(tmp_path, *shape), tmp_path / "fp4", "mxfp4")
    reader, tensors = HfReader(tmp_path / "fp4"), tensors_in(tmp_path / "fp4")
    assert tensors["layers.1.attn.compressor.wgate.weight"].dtype == torch.bfloat16
    assert tensors["mtp.0.attn.wo_a.weight"].dtype == torch.float8_e4m3fn
    weights = {name: reader.read(name) for name in reader.shapes}
    model = ours(tmp_path / "again", *shape)
    model.load_state_dict(weights)
    assert worst_error(model(IDS).logits, open_stock(tmp_path / "fp4")(IDS).logits) < 1e-5

    released = {name.replace("weight_scale_inv", "scale"): tensor for name, tensor in tensors.items()}
    released |= {name: x.to(torch.float8_e8m0fnu) for name, x in released.items() if name.endswith(".scale")}
    save_file(released, tmp_path / "fp4" / "model.safetensors")
    assert all(torch.equal(HfReader(tmp_path / "fp4").read(name), weights[name]) for name in weights if "attn" in name)


@pytest.mark.parametrize(
    ("preset", "released", "count"),
    [("deepseek-v4-flash", FLASH, 284_332_230_231), ("deepseek-v4-pro", PRO, 1_572_997_179_491)],
)
def test_a_preset_is_the_released_model(preset, released, count, tmp_path):
    model = load_config([preset]).model
    assert read(released, tmp_path) == model == read(DeepseekV4(model).write_config(), tmp_path)
    with torch.device("meta"):
        stock = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**deepcopy(released)))
    assert count_parameters(model) == count == sum(parameter.numel() for parameter in stock.parameters())
    assert read(stock.config.to_dict(), tmp_path) == model


def test_the_mtp_module_has_the_names_of_the_release():
    family = DeepseekV4(load_config(["deepseek-v4-flash", "model.n_routed_experts=6"]).model)
    names = {tensor.name for stack in family.published_tensors.values() for tensor in stack}
    in_mtp = {re.sub(r"^mtp\.0\.|\.weight$", "", name) for name in names if name.startswith("mtp.")}
    assert {name for name in in_mtp if "experts" not in name} == {
        *("enorm", "hnorm", "e_proj", "h_proj", "norm", "attn_norm", "ffn_norm", "ffn.gate", "ffn.gate.bias"),
        *(f"attn.{name}" for name in ("attn_sink", "kv_norm", "q_norm", "wkv", "wo_a", "wo_b", "wq_a", "wq_b")),
        *(f"hc_{site}_{name}" for site in ("attn", "ffn", "head") for name in ("fn", "base", "scale")),
    }


@pytest.mark.parametrize(
    "key",
    [
        "hc_mult=null",
        "swiglu_limit=null",
        "index_topk=null",
        "n_shared_experts=2",
        "first_k_dense_replace=1",
        "n_group=2",
    ],
)
def test_what_transformers_would_compute_otherwise_is_not_exported_as_its_model(key):
    assert f"model.{key}" in DeepseekV4(load_config(["tiny-v4", f"model.{key}"]).model).unsupported()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"compress_ratios": [0, 8] * 22}, "compress_ratios=8 is not supported"),
        ({"compress_ratios": [4] * 44}, "0 for each of MTP"),
        ({"rope_scaling": YARN | {"attention_factor": 1.3}}, "attention_factor=1.3"),
        ({"norm_topk_prob": False}, "norm_topk_prob=false"),
    ],
)
def test_a_config_that_we_would_compute_otherwise_is_refused(change, reason, tmp_path):
    with pytest.raises(UserError, match=reason):
        read(FLASH | change, tmp_path)
