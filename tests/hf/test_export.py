import json
import resource

import pytest
import torch
import transformers
from filelock import FileLock
from transformers.modeling_layers import MtpModel

import megatrain
from megatrain.checkpoint.tensors import TensorReader
from megatrain.data import load_tokenizer
from megatrain.hf import shards
from megatrain.infer.export import STAGING
from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.removal import make_work_folder
from tests.hf.oracle import IDS, open_stock, tensors_in, theirs, worst_error
from tests.infer.models import command, letters, refusal, result, save_model, write_checkpoint
from tests.ranks import run_ranks
from tests.small import ENGRAM, FRONTIER, LINEAR, SHAPE, SPARSE, small_config

YARN = "model.rope_parameters={rope_type: yarn, factor: 8, original_max_position_embeddings: 16, beta_fast: 4, %s}"
V2 = ["model.scoring_func=softmax", "model.norm_topk_prob=false"]
INDEXED = [*SPARSE.split(), "model.index_n_heads=24"]  # with few heads, scores tie at 0
KIMI = [*LINEAR.split(), "model.mla_use_nope=true", "model.num_nextn_predict_layers=0"]
SETTINGS = {
    "groups": ["model.rms_norm_eps=1e-2", "model.rope_parameters.rope_theta=50"],
    "yarn": [YARN % "mscale: 0.7, mscale_all_dim: 1.3", "model.max_position_embeddings=128"],
    "plain yarn, halves": [YARN % "rope_theta: 100", "model.rope_interleave=false"],
    "yarn without mscale": [YARN % "mscale_all_dim: 1.3"],
    "halves, softmax, no query rank": [*V2, "model.rope_interleave=false", "model.q_lora_rank=null"],
    "halves, sparse": [*INDEXED, "model.rope_interleave=false"],
    "halves, linear": [*KIMI, "model.rope_interleave=false"],
    "tied, no query rank": ["model.tie_word_embeddings=true", "model.q_lora_rank=null", "model.norm_topk_prob=false"],
    "no shared expert, groups of one": ["model.n_shared_experts=0", "model.n_group=8", "model.topk_group=5"],
    "dense": ["model.first_k_dense_replace=9", "model.n_shared_experts=0"],
    "sparse": [*INDEXED, YARN % "mscale: 0.7, mscale_all_dim: 1.3"],
    "linear": KIMI,
    "linear, no query rank or shared expert": [*KIMI, "model.q_lora_rank=null", "model.n_shared_experts=0"],
    "softmax in groups": [*V2, YARN % "mscale: 0.707, mscale_all_dim: 0.707"],
    "softmax": [*V2, "model.n_group=1", "model.topk_group=1", "model.num_nextn_predict_layers=0"],
}
# Whole blocks, but for 192 rows (which transformers misreads) and 320 (which it refuses) in attention.
WIDE = """model.hidden_size=256 model.num_hidden_layers=2 model.intermediate_size=384 model.moe_intermediate_size=128
    model.n_routed_experts=4 model.n_group=1 model.topk_group=1 model.num_experts_per_tok=2 model.q_lora_rank=128
    model.kv_lora_rank=128 model.qk_rope_head_dim=64 model.qk_nope_head_dim=16 model.v_head_dim=48
    model.num_nextn_predict_layers=1 model.initializer_range=0.05 precision.recipe=fp8""".split()  # noqa: SIM905


@pytest.fixture
def export(tmp_path, capsys):
    def run(*overrides, format="fp32", edit=None):
        model = save_model(tmp_path / "run", *overrides, edit=edit)
        result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", format, "--shard-gb", 5e-5)
        return model, tmp_path / "out"

    return run


@pytest.mark.parametrize("name", SETTINGS)
def test_transformers_computes_our_logits_and_we_read_the_folder_back(name, export):
    model, out = export(*SETTINGS[name])
    want = model(IDS)
    assert worst_error(open_stock(out)(IDS).logits, want.logits) < 1e-5
    again = megatrain.load(out)(IDS)
    assert all(map(torch.equal, [again.logits, *again.mtp_logits], [want.logits, *want.mtp_logits]))
    assert len(again.mtp_logits) == len(want.mtp_logits)


def test_transformers_drafts_with_our_mtp_layers(export, tmp_path, capsys):
    model, out = export()
    stock = open_stock(out)
    stock._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\..*", r"model\.layers\.4\..*"]
    chain, hidden = MtpModel.from_pretrained(stock), stock.model(IDS).last_hidden_state
    for k, want in enumerate(model(IDS).mtp_logits, 1):
        positions = torch.arange(k, IDS.shape[1])[None]
        hidden = chain.forward_layer(k - 1, hidden[:, :-1], positions, None, input_ids=IDS[:, k:])
        assert worst_error(stock.lm_head(hidden), want) < 1e-5
    ids = transformers.AutoTokenizer.from_pretrained(out)("hello there", return_tensors="pt").input_ids
    drafted = stock.generate(ids, max_new_tokens=12, do_sample=False, use_mtp=True)[0, ids.shape[1] :]
    ours = result(capsys, "generate", tmp_path / "run", "--prompt", "hello there", "--max-new-tokens", 12)
    assert drafted.tolist() == ours["token_ids"]


def test_the_folder_has_the_published_names_in_shards(export):
    _, out = export(format="bf16")
    tensors, index = tensors_in(out), json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(tensors) and len(set(index["weight_map"].values())) > 1
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    layer = {n: {k.split(".", 3)[3] for k in tensors if k.startswith(f"model.layers.{n}.")} for n in (2, 3, 4)}
    extra = {"enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head", "embed_tokens"}
    assert layer[3] == layer[4] == layer[2] | {f"{name}.weight" for name in extra}
    assert torch.equal(tensors["model.layers.4.shared_head.head.weight"], tensors["lm_head.weight"])
    for name, tensor in tensors.items():
        assert tensor.dtype == (torch.float32 if ".mlp.gate." in name else torch.bfloat16)
    assert megatrain.load(out).precision.config.recipe == "bf16"


@pytest.mark.parametrize("more", [[], ["model.moe_intermediate_size=192", "model.qk_rope_head_dim=128"]])
def test_fp8_loads_in_transformers_with_the_weights_that_training_saw(more, export):
    model, out = export(*{item.partition("=")[0]: item for item in WIDE + more}.values(), format="fp8")
    tensors, stock, again = tensors_in(out), open_stock(out), megatrain.load(out)
    listed = json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and not name.endswith("_scale_inv"):
            unquantised = any(name.startswith(f"{module}.") for module in listed)
            assert unquantised == (tensor.dtype != torch.float8_e4m3fn) == (f"{name}_scale_inv" not in tensors)
    assert tensors["model.layers.0.mlp.up_proj.weight_scale_inv"].shape == (3, 2)
    assert ("model.layers.1.mlp.experts" in listed) == bool(more)
    assert ("model.layers.1.self_attn.kv_a_proj_with_mqa" in listed) != bool(more)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            assert torch.equal(again.get_submodule(name).dequantized(), layer.dequantized()), name
    assert again.precision.recipe.quantized
    exact = Model(model.config, Precision(small_config().precision, "cpu"))
    exact.load_state_dict(again.state_dict())
    assert worst_error(stock(IDS).logits, exact(IDS).logits) < 1e-5


def test_chunks_change_no_byte(export, tmp_path, capsys, monkeypatch):
    _, out = export(*WIDE, format="fp8")
    sizes, read = [], TensorReader.read
    monkeypatch.setattr(shards, "CHUNK_VALUES", 1)
    monkeypatch.setattr(TensorReader, "read", lambda *args: sizes.append(len(args[2])) or read(*args))
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "b", "--format", "fp8", "--shard-gb", 5e-5)
    assert max(sizes) == 128
    assert all(path.read_bytes() == (tmp_path / "b" / path.name).read_bytes() for path in out.iterdir())


def growth_while_exporting(run, out):
    from megatrain.infer.export import export
    from megatrain.infer.saved import open_model

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    export(open_model(run), out, "fp32", 10**9)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def test_memory_stays_far_below_the_models_size(tmp_path):
    shape = ["model.hidden_size=512", "model.moe_intermediate_size=512", "model.n_routed_experts=16"]
    config = small_config(*shape)
    model = Model(config.model, Precision(config.precision, "cpu"))
    for weight in model.state_dict().values():
        weight.zero_()
    write_checkpoint(tmp_path / "run", config, model, letters())
    size = sum(weight.nbytes for weight in model.parameters())
    assert size > 200e6
    assert run_ranks(1, growth_while_exporting, tmp_path / "run", tmp_path / "out")[0] < size / 4


def test_tokenizer_ids_match(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(open(json.decoder.__file__).read() * 3)  # noqa: SIM115
    result(capsys, "prepare", tmp_path / "text.txt", "--out", tmp_path / "data", "--vocab-size", 500, "--workers", 1)
    tokenizer = load_tokenizer(tmp_path / "data")
    save_model(tmp_path / "run", "model.vocab_size=512", tokenizer=tokenizer)
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in ("a   b  ", "\tdef f():\n\t\treturn", " 日本語のテキスト", "🙂👍🏽 ok", "12345.678 1e-9", "x </s> y"):
        assert stock(text).input_ids == tokenizer.encode_document(text)[:-1].tolist()
        assert stock.decode(tokenizer.encode(text)) == text
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert stock.eos_token_id == generation.eos_token_id == tokenizer.eos_id
    assert generation.suppress_tokens == list(range(tokenizer.vocab_size, 512))


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["model.scoring_func=softmax"], "norm_topk_prob"),
        ([*V2, "model.num_attention_heads=5"], "num_attention_heads"),
        (["model.mla_use_nope=true"], "num_nextn_predict_layers"),
        ([*KIMI[:-2], KIMI[-1]], "mla_use_nope"),
        ([*ENGRAM.split(), "model.rope_interleave=false"], "engram_layers"),
        (ENGRAM.split(), "engram_layers"),
        (["model.mtp_style=parallel"], "mtp_style"),
        (FRONTIER.split(), "index_topk"),
        (V2, "bias_update_speed"),
        ([f"model.{key}=1" for key in ("n_routed_experts", "n_group", "topk_group", "num_experts_per_tok")], "experts"),
    ],
)
def test_what_transformers_would_compute_differently_only_we_can_load(overrides, named, tmp_path, capsys):
    model = save_model(
        tmp_path / "run", *overrides, edit=lambda m: m.layers["2"].mlp.gate.e_score_correction_bias[0].fill_(1)
    )
    (note,) = result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp32")["notes"]
    assert "only megatrain" in note and named in note
    assert torch.equal(megatrain.load(tmp_path / "out")(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="megatrain"):
        open_stock(tmp_path / "out")


@pytest.mark.parametrize(
    ("format", "more"),
    [("mxfp4", []), ("fp8", []), ("mxfp4", KIMI), ("mxfp4", INDEXED), ("mxfp4", ["model.moe_intermediate_size=75"])],
)
def test_a_qat_run_exports_the_weights_that_it_trained_with(format, more, tmp_path, capsys):
    def outlier(model):  # it raises the scales of its whole block, which spans gate and up
        model.layers["1"].mlp.experts.gate_up_proj.weight[0, 0] = 2.0**13

    shape = [*WIDE, "model.moe_intermediate_size=64", "precision.recipe=fp4_qat", *more]
    model = save_model(tmp_path / "run", *shape, *["model.index_head_dim=64"] * (more is INDEXED), edit=outlier)
    written = result(capsys, "export", tmp_path / "run", "--out", out := tmp_path / "out", "--format", format)
    again = megatrain.load(out)
    for name, layer in model.named_modules():
        if name.endswith("_proj") and not layer.protected:
            assert torch.equal(again.get_submodule(name).weight, layer.dequantized().float()), name
            assert torch.equal(again.get_submodule(name).dequantized(), layer.dequantized()), name
    assert again.precision.recipe.qat == (format == "mxfp4")
    assert (written["architecture"] == "MegatrainForCausalLM") == (model.config.moe_intermediate_size == 75)
    if model.config.moe_intermediate_size == 64:
        exact = Model(model.config, Precision(small_config().precision, "cpu"))
        exact.load_state_dict(again.state_dict())
        assert worst_error(open_stock(out)(IDS).logits, exact(IDS).logits) < 1e-5
        size = sum(t.nbytes for name, t in tensors_in(out).items() if "layers.1." in name and ".experts." in name)
        assert format == "fp8" or 8 * size == 4.25 * 4 * 3 * 64 * 256


def test_an_mxfp8_run_exports_in_fp8_blocks_and_says_what_that_changes(tmp_path, capsys):
    def outlier(model):  # it pushes the rest of its 128 × 128 block below E4M3's normal range
        model.layers["0"].self_attn.o_proj.weight[0, 0] = 2.0**13

    model = save_model(tmp_path / "run", *WIDE, "precision.recipe=mxfp8", edit=outlier)
    log = command(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "fp8")[1]
    assert "trained in E4M3 in 1 × 32 blocks" in log and "round otherwise" in log
    assert megatrain.load(tmp_path / "run").precision.recipe.name == "mxfp8"
    again = megatrain.load(tmp_path / "out")
    for name, layer in model.named_modules():
        if name.endswith("_proj") and not layer.protected:
            exported, trained = again.get_submodule(name).weight, layer.dequantized().float()
            is_normal = trained.abs() > trained.abs().max() * 2.0**-13
            assert torch.equal(exported[is_normal], trained[is_normal]), name
            assert name != "layers.0.self_attn.o_proj" or not torch.equal(exported, trained)


def test_mxfp4_without_qat_says_so(tmp_path, capsys):
    save_model(tmp_path / "run", "model.hidden_size=32", "model.moe_intermediate_size=32")
    assert (
        "no FP4 training"
        in command(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "mxfp4")[1]
    )
    assert len(result(capsys, "generate", tmp_path / "out", "--prompt", "a", "--max-new-tokens", 4)["token_ids"]) == 4


@pytest.mark.parametrize(
    ("recipe", "format", "element"),
    [
        ("fp8", "mxfp4", None),
        ("fp8 precision.fp8_indexer=true", "fp8", "e4m3"),
        ("fp4_qat", "fp8", "e2m1"),
        ("fp4_qat", "mxfp4", "e2m1"),
    ],
)
def test_an_indexer_stays_in_the_format_that_it_trained_in(tmp_path, capsys, recipe, format, element):
    keys = f"model.hidden_size=32 model.moe_intermediate_size=32 model.index_topk=4 precision.recipe={recipe}"
    save_model(tmp_path / "run", *keys.split())
    command(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", format)
    assert megatrain.load(tmp_path / "out").layers["0"].self_attn.indexer.element == element


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_same_runs_export_is_replaced(export, tmp_path, capsys):
    _, out = export()
    save_model(tmp_path / "other", "run.seed=1")
    before = contents(tmp_path)
    for source, target in (("other", out), ("run", tmp_path / "run"), ("out", out), ("run", out / "config.json")):
        assert str(target) in refusal(capsys, "export", tmp_path / source, "--out", target)
    assert contents(tmp_path) == before
    assert result(capsys, "export", tmp_path / "run", "--out", out)["shards"] == 1
    assert len(list(out.glob("*.safetensors"))) == 1
    (out / "README.md").write_text("mine")
    assert "README.md" in refusal(capsys, "export", tmp_path / "run", "--out", out)


def test_two_projects_with_the_same_settings_do_not_replace_each_other(tmp_path, capsys, monkeypatch):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    keys = [*SHAPE.split(), f"data.path={tmp_path / 'text.txt'}", "model.vocab_size=300", "run.dir=runs/a"]
    keys = {key.partition("=")[0]: key for key in keys}.values()
    for project in ("first", "second"):
        (tmp_path / project).mkdir()
        monkeypatch.chdir(tmp_path / project)
        assert command(capsys, "train", *keys)[0] == 0
    result(capsys, "export", tmp_path / "first/runs/a", "--out", out := tmp_path / "out")
    before = contents(out)
    assert "another model" in refusal(capsys, "export", "runs/a", "--out", out)
    assert contents(out) == before
    result(capsys, "export", (tmp_path / "first").rename(tmp_path / "moved") / "runs/a", "--out", out)


def test_a_folder_that_now_holds_another_model_does_not_replace_its_export(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "out"
    theirs().save_pretrained(source)
    letters().save(source)
    result(capsys, "export", source, "--out", out)
    result(capsys, "export", source, "--out", out, "--format", "fp32")
    theirs(initializer_range=0.3).save_pretrained(source)
    assert "another model" in refusal(capsys, "export", source, "--out", out)


def test_an_export_that_does_not_record_its_files_is_left_alone(export, tmp_path, capsys):
    """Release 0.2 wrote such ones, and an unmarked work folder if it was killed."""
    _, out = export()
    (out / STAGING / "new").mkdir(parents=True)
    (out / STAGING / "new" / "config.json").write_text("{}")
    before = contents(out)
    assert STAGING in refusal(capsys, "export", tmp_path / "run", "--out", out)
    assert contents(out) == before
    index = json.loads((file := out / "model.safetensors.index.json").read_text())
    del index["metadata"]["megatrain_files"]
    file.write_text(json.dumps(index))
    before = contents(out)
    assert "something other than an export" in refusal(capsys, "export", tmp_path / "run", "--out", out)
    assert contents(out) == before


def test_a_file_that_the_user_edited_is_not_replaced(export, tmp_path, capsys):
    _, out = export()
    (out / "generation_config.json").write_text('{"temperature": 0.3}')
    before = contents(out)
    assert "generation_config.json was edited" in refusal(capsys, "export", tmp_path / "run", "--out", out)
    assert contents(out) == before
    (out / "generation_config.json").unlink()
    result(capsys, "export", tmp_path / "run", "--out", out)


@pytest.mark.parametrize("format", ["fp32", "fp8", "mxfp4"])
@pytest.mark.parametrize(
    ("name", "value"), [("layers.1.mlp.experts.down_proj.weight", torch.nan), ("norm.weight", torch.inf)]
)
def test_weights_that_are_not_finite_are_refused(format, name, value, tmp_path, capsys):
    shape = ["model.hidden_size=32", "model.moe_intermediate_size=32"]
    save_model(tmp_path / "run", *shape, edit=lambda model: model.state_dict()[name].view(-1)[-1].fill_(value))
    assert name in refusal(capsys, "export", tmp_path / "run", "--out", tmp_path / "out", "--format", format)
    assert not (tmp_path / "out").exists()


def test_a_failed_or_concurrent_export_leaves_the_last_one(export, tmp_path, capsys):
    _, out = export()
    before = contents(out)
    with FileLock(make_work_folder(out / STAGING) / "lock"):
        assert "another export" in refusal(capsys, "export", tmp_path / "run", "--out", out)
    weights = tmp_path / "run" / "rank-00000.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert weights.name in refusal(capsys, "export", tmp_path / "run", "--out", out)
    assert contents(out) == before
