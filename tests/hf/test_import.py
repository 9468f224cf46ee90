import json
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import megatrain
from megatrain.errors import UserError
from megatrain.hf import read_model_config
from megatrain.hf.reader import HfReader
from megatrain.model.pieces import Piece
from tests.hf.oracle import IDS, edit_config, tensors_in, theirs, worst_error
from tests.infer.models import command, letters, result, save_model
from tests.ranks import run_ranks

YARN = {"rope_type": "yarn", "rope_theta": 80.0, "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"linear_num_heads": 3, "linear_head_dim": 6, "linear_conv_kernel_dim": 3, "num_local_experts": 8}
SETTINGS = {
    "groups": ("DeepseekV3", {}),
    "yarn": (
        "DeepseekV3",
        {"rope_parameters": YARN | {"mscale": 0.6, "mscale_all_dim": 1.2}, "max_position_embeddings": 64},
    ),
    "halves, tied": ("DeepseekV3", {"rope_interleave": False, "tie_word_embeddings": True, "norm_topk_prob": False}),
    "no query rank or shared expert": ("DeepseekV3", {"q_lora_rank": None, "n_shared_experts": 0}),
    "v2, whose groups are unused": ("DeepseekV2", {"rope_parameters": YARN, "max_position_embeddings": 64}),
    "sparse": ("DeepseekV32", {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 12}),
    "linear": ("KimiLinear", LINEAR | {"layer_types": ["linear_attention", "full_attention"], "pad_token_id": None}),
    "v2 in groups": ("DeepseekV2", {"topk_method": "group_limited_greedy"}),
}


@pytest.fixture
def folder(tmp_path):
    theirs().save_pretrained(tmp_path / "stock")
    return tmp_path / "stock"


@pytest.mark.parametrize("name", SETTINGS)
def test_we_compute_transformers_logits(name, tmp_path):
    stock = theirs(SETTINGS[name][0], **SETTINGS[name][1])
    stock.save_pretrained(tmp_path, max_shard_size="20KB")
    model = megatrain.load(tmp_path)
    out = model(IDS)
    assert worst_error(out.logits, stock(IDS).logits) < 1e-5
    assert out.mtp_logits == [] and not model.training


def test_rotary_tables_in_the_folder_are_ignored(folder):
    want = megatrain.load(folder)(IDS).logits
    # The last is in a layer that the config takes for an MTP module.
    tables = {f"model.layers.{i}.self_attn.rotary_emb.inv_freq": torch.ones(4) for i in range(3)}
    save_file(tensors_in(folder) | tables, folder / "model.safetensors")
    assert torch.equal(megatrain.load(folder)(IDS).logits, want)


def test_bf16_loads_as_bf16(tmp_path):
    stock = theirs().bfloat16()
    stock.save_pretrained(tmp_path)
    model = megatrain.load(tmp_path)
    assert model(IDS).logits.dtype == torch.bfloat16
    assert torch.equal(model.lm_head.weight, stock.lm_head.weight.float())


@pytest.mark.parametrize("kind", ["deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_linear"])
def test_a_silent_config_means_what_it_does_to_transformers(kind, tmp_path):
    stated = {"model_type": kind, **({"num_experts_per_tok": 6} if kind == "deepseek_v2" else {})}
    (tmp_path / "config.json").write_text(json.dumps(stated), "utf-8-sig")
    skipped = {"rope_parameters", "layer_types"} if kind == "deepseek_v32" else {"rope_parameters"}
    skipped |= {"head_dim", "num_key_value_heads"}  # transformers derives them, and latent attention reads neither
    stock = transformers.AutoConfig.for_model(**stated)
    for key, value in read_model_config(tmp_path).model_dump(mode="json", exclude=skipped).items():
        assert getattr(stock, key, None) in (value, None), key


def test_the_config_is_read_from_a_file_of_any_name(folder):
    want = read_model_config(folder)
    assert read_model_config((folder / "config.json").rename(folder / "k2.json")) == want


def test_the_config_is_read_without_torch(folder):
    code = "import sys, megatrain.hf as hf; hf.read_model_config(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """As DeepSeek's own FP8 release: partial blocks, unrounded scales, and the scales in a file of their own."""
    folder, generator = tmp_path_factory.mktemp("released"), torch.Generator().manual_seed(0)
    theirs(hidden_size=200, kv_lora_rank=512, qk_rope_head_dim=64, q_lora_rank=130).save_pretrained(folder)
    tensors, scales, values = tensors_in(folder), {}, {}
    for name in [name for name in tensors if "proj" in name]:
        rows, columns = tensors[name].shape
        tensors[name] = (tensors[name] * 300).to(torch.float8_e4m3fn)
        scale = scales[f"{name}_scale_inv"] = torch.rand(-(-rows // 128), -(-columns // 128), generator=generator)
        values[name] = tensors[name].float() * torch.kron(scale, torch.ones(128, 128))[:rows, :columns]
    (folder / "model.safetensors").unlink()
    files = {"a.safetensors": tensors, "b.safetensors": scales}
    for file, content in files.items():
        save_file(content, folder / file)
    weight_map = {name: file for file, content in files.items() for name in content}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    edit_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]})
    attention, mlp = "model.layers.1.self_attn", "model.layers.1.mlp.experts"
    stacks = {
        "layers.1.self_attn.latent_proj.weight": [f"{attention}.q_a_proj", f"{attention}.kv_a_proj_with_mqa"],
        "layers.1.mlp.experts.gate_up_proj.weight": [f"{mlp}.{e}.{p}_proj" for e in range(8) for p in ("gate", "up")],
        "layers.1.mlp.experts.down_proj.weight": [f"{mlp}.{e}.down_proj" for e in range(8)],
    }
    assert scales[f"{attention}.kv_a_proj_with_mqa.weight_scale_inv"].shape == (5, 2)
    return HfReader(folder), {k: torch.cat([values[f"{name}.weight"] for name in names]) for k, names in stacks.items()}


@given(data=st.data())
def test_any_rectangle_of_partial_fp8_blocks_is_read_exactly(released, data):
    reader, wholes = released
    whole = wholes[name := data.draw(st.sampled_from(sorted(wholes)))]
    (top, bottom), (left, right) = (
        sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in whole.shape
    )
    piece = Piece(name, tuple(whole.shape), top, left, torch.full((bottom - top, right - left), torch.nan))
    reader.fill(piece)
    assert torch.equal(piece.data, whole[top:bottom, left:right])
    assert reader.precision.recipe == "fp8" and not reader.precision.power_of_two_scales


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GemmaForCausalLM"], "model_type": "gemma"}, "GemmaForCausalLM"),
        ({"architectures": None, "model_type": "gemma"}, "gemma"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"architectures": ["DeepseekV2ForCausalLM"]}, "norm_topk_prob"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ({"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": "fp8"}, "quantization_config .* must be an object"),
        ({"quantization_config": ["fp8"]}, "quantization_config .* must be an object"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"kv_lora_rank": 12}, "kv_a_proj_with_mqa"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 0}, "no place for, such as model.layers.1"),
        ({"tie_word_embeddings": True}, "lm_head.weight .* differs"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(changes, named, folder):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=named):
        megatrain.load(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.1.mlp.experts.5.up_proj.weight", None),
        ("model.layers.4.enorm.weight", None),
        ("model.layers.0.self_attn.o_proj.bias", torch.zeros(24)),
        ("model.layers.0.mlp.up_proj.weight_scale_inv", torch.ones(1, 1)),
        ("model.layers.0.mlp.up_proj.weight", torch.zeros(40, 24, dtype=torch.float8_e4m3fn)),
        ("model.layers.3.embed_tokens.weight", torch.zeros(67, 24)),
    ],
)
def test_a_missing_or_extra_tensor_is_named(name, value, tmp_path, capsys):
    save_model(tmp_path / "run")
    result(capsys, "export", tmp_path / "run", "--out", out := tmp_path / "out")
    save_file({k: v for k, v in (tensors_in(out) | {name: value}).items() if v is not None}, out / "model.safetensors")
    with pytest.raises(UserError, match=name):
        megatrain.load(out)


@pytest.mark.parametrize("keep", [0, 0.01, 0.999])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(name, keep, folder):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: min(int(len(content) * keep), len(content) - 2)])
    with pytest.raises(UserError, match=f"{name} is .*truncated"):
        megatrain.load(folder)


def train(*arguments):
    from megatrain.cli import main

    with pytest.raises(SystemExit) as stop:
        main(["train", *arguments])
    assert stop.value.code == 0


def test_a_frozen_trunk_gains_a_draft_head(folder, tmp_path, capsys):
    letters().save(folder)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    settings = f"""train.init_from={folder} train.freeze_trunk=true data.path={tmp_path / "text.txt"} data.seq_len=16
        train.steps=30 train.global_batch_size=4 train.log_every=1 optimizer.lr=1e-2 optimizer.warmup_steps=1
        precision.recipe=fp32""".split()
    code, out, err = command(capsys, "train", *settings, f"run.dir={tmp_path / 'run'}")
    assert code == 0 and "no MTP module" in out + err
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["mtp_loss"][0] < rows[0]["mtp_loss"][0] - 0.5
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp32")
    before, after = tensors_in(folder), tensors_in(tmp_path / "out")
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert "model.layers.2.eh_proj.weight" in after
    plain = result(capsys, "generate", folder, "--prompt", "the quick", "--max-new-tokens", 10)
    drafted = result(capsys, "generate", tmp_path / "out", "--prompt", "the quick", "--max-new-tokens", 10)
    assert plain["token_ids"] == drafted["token_ids"] and (plain["drafts"], len(drafted["drafts"])) == ([], 1)


def test_a_continued_deepseek_v2_stays_one(tmp_path, capsys):
    theirs("DeepseekV2").save_pretrained(folder := tmp_path / "v2")
    letters().save(folder)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    settings = f"""train.init_from={folder} data.path={tmp_path / "text.txt"} data.seq_len=16 train.steps=2
        train.global_batch_size=4 precision.recipe=fp32 run.dir={tmp_path / "run"}""".split()
    train(*settings)
    written = result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp32")
    assert written["architecture"] == "DeepseekV2ForCausalLM"


def test_a_sharded_run_reads_its_share_and_exports_it_whole(folder, tmp_path, capsys):
    letters().save(folder)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    settings = f"""train.init_from={folder} train.freeze_trunk=true data.path={tmp_path / "text.txt"} data.seq_len=16
        train.steps=1 train.global_batch_size=4 precision.recipe=fp32 parallel.tp=2 parallel.ep=2
        run.dir={tmp_path / "run"}""".split()
    run_ranks(4, train, *settings)
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp32")
    after = tensors_in(tmp_path / "out")
    assert all(torch.equal(after[name], tensor) for name, tensor in tensors_in(folder).items())
