"""`megatrain plan`, and the check that `train` makes."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatrain.config import ModelConfig, load_config, with_overrides
from megatrain.config.layout import check_layout, layout_problem, resolve_layout, variations
from megatrain.config.loading import presets
from megatrain.errors import UserError
from megatrain.model import Model
from megatrain.plan import check_memory, peak_flops
from megatrain.plan.devices import find_device
from megatrain.plan.job import Job
from megatrain.plan.memory import fits, fullest_rank
from megatrain.plan.rates import assumed_rates
from megatrain.plan.search import RECOMPUTE, SCHEDULES, Search
from megatrain.plan.speed import step_time
from megatrain.plan.training import with_vocabulary
from megatrain.precision import Precision
from megatrain.recipes import RECIPES
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.model import count_parameters
from tests.plan.commands import run
from tests.plan.layouts import configure
from tests.ranks import run_ranks

RATES = assumed_rates(find_device("h100"), RECIPES["fp8"])
sizes = st.integers(1, 9)


def assert_counts_are_the_built_models(config):
    with torch.device("meta"):
        state = Model(config, Precision(PrecisionConfig(), torch.device("cpu"))).state_dict()
    untrained = "correction_bias", "merged_ids", "tid2eid"
    built = {name: value for name, value in state.items() if not name.endswith(untrained)}
    layers = config.num_hidden_layers
    trunk = {n: p.numel() for n, p in built.items() if not (n.startswith("layers.") and int(n.split(".")[1]) >= layers)}
    routed = sum(size for name, size in trunk.items() if ".experts." in name)
    idle = routed - routed // config.n_routed_experts * config.num_experts_per_tok
    idle += sum(size for name, size in trunk.items() if ".table." in name)
    idle -= len(config.engram_layers) * (config.engram_max_ngram - 1) * config.engram_heads * config.engram_head_dim
    assert count_parameters(config, mtp=True) == sum(p.numel() for p in built.values())
    assert count_parameters(config) == sum(trunk.values())
    assert count_parameters(config, active=True) == sum(trunk.values()) - idle


@pytest.mark.parametrize("preset", presets())
def test_presets_counts(preset):
    assert_counts_are_the_built_models(with_vocabulary(load_config([preset])).model)


@given(
    st.builds(
        ModelConfig,
        **dict.fromkeys(["vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size", "kv_lora_rank"], sizes),
        **dict.fromkeys(["moe_intermediate_size", "num_attention_heads", "qk_nope_head_dim", "v_head_dim"], sizes),
        **dict.fromkeys(["first_k_dense_replace", "n_shared_experts", "num_nextn_predict_layers"], st.integers(0, 3)),
        n_routed_experts=st.integers(2, 9),
        q_lora_rank=st.none() | sizes,
        tie_word_embeddings=st.booleans(),
        mtp_style=st.sampled_from(["chain", "parallel"]),
    )
)
def test_random_configs_counts(config):
    assert_counts_are_the_built_models(config)


@given(
    st.builds(
        ModelConfig,
        **dict.fromkeys(["vocab_size", "index_n_heads", "linear_num_heads", "linear_head_dim", "engram_heads"], sizes),
        **dict.fromkeys(["linear_conv_kernel_dim", "engram_head_dim", "engram_table_size"], sizes),
        index_topk=st.none() | sizes,
        layer_types=st.lists(st.sampled_from(["full_attention", "linear_attention"]), min_size=1, max_size=4),
        engram_layers=st.sets(st.integers(0, 3)),
    )
)
def test_counts_with_sparse_and_delta_attention_and_engram(config):
    assert_counts_are_the_built_models(config)


@pytest.mark.parametrize(("preset", "count"), [("deepseek-v3.2", 671_877_929_216), ("kimi-linear-48b", 49_122_675_072)])
def test_counts_of_transformers_models(preset, count):
    assert count_parameters(load_config([preset]).model) == count


def test_deepseek_v3_without_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))"
    code += "; from megatrain.cli import main; main()"
    line = [sys.executable, "-c", code, "plan", "deepseek-v3", "--gpus", "2048", "--device", "H800", "--json"]
    answer, imported = subprocess.run(line, capture_output=True, text=True, check=True).stdout.splitlines()
    plan = json.loads(answer)
    assert imported == "False"
    assert (plan["parameters"], plan["active_parameters"]) == (671_026_404_352, 37_552_282_624)
    speeds = [layout["tokens_per_s"] for layout in plan["layouts"]]
    assert len(speeds) == 8 and speeds == sorted(speeds, reverse=True)
    for layout in plan["layouts"]:
        words = shlex.split(layout["command"])
        assert words[:2] == ["sbatch", "--nodes=256"] and Path(words[2]).is_file()
        config = load_config(words[3:])
        check_layout(config, 2048)
        needed = sum(fullest_rank(Job.of(config, resolve_layout(config, 2048), per_node=8))[1])
        assert round(needed) == layout["memory_bytes"]["total"] <= 80e9
        assert layout["gpu_hours"] == pytest.approx(plan["tokens"] / layout["tokens_per_s"] * 2048 / 3600, rel=0.05)
        assert layout["days"] == pytest.approx(layout["gpu_hours"] / 2048 / 24)


def _train(words):
    from megatrain.cli import main

    with pytest.raises(SystemExit) as stop:
        main(words)
    return stop.value.code or 0


def test_train_runs_the_printed_command(capsys, tmp_path):
    keys = f"'run.dir={tmp_path}/a run' data.path=tests/fixtures/data-v1 data.seq_len=16 train.steps=1 parallel.pp=2"
    plan = run(capsys, f"plan tiny {keys} train.validate_every=0 --gpus 2 --json")
    words = shlex.split(plan["command"])
    assert words[:2] == ["NPROC_PER_NODE=2", "launch/torchrun.sh"]
    assert run_ranks(2, _train, ["train", *words[2:]]) == [0, 0]
    assert (tmp_path / "a run" / "metrics.jsonl").read_text()
    files = list(tmp_path.glob("a run/checkpoints/step-*/*.safetensors"))
    assert plan["checkpoint_bytes"] == sum(tensor.nbytes for file in files for tensor in load_file(file).values())


def test_the_answer_ends_with_a_command_that_works_from_any_folder(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("four.yaml").write_text("base: h100\nper_node: 4")
    words = shlex.split(
        run(capsys, "plan small --gpus 6 train.global_batch_size=6 --device four.yaml").splitlines()[-1]
    )
    assert words[:5] == ["sbatch", "--nodes=2", "--ntasks=6", "--ntasks-per-node=4", "--gres=gpu:4"]
    assert Path(words[5]).is_file() and words[6] == "small"


@pytest.mark.parametrize("memory", [80e9, 4e9])
def test_search_finds_what_trying_everything_finds(memory):
    config, best = with_vocabulary(load_config(["small", "model.num_hidden_layers=6"])), []
    for other, schedule, zero, overlap in product(variations(config, 4), SCHEDULES, (1, 2, 3), (True, False)):
        other = other.with_keys("parallel", schedule=schedule, zero_stage=zero, overlap=overlap)
        if overlap and not other.parallel.overlaps:
            continue
        for micro, recompute in product((1, 2, 4, 8, 16), RECOMPUTE):
            train = other.train.model_copy(update={"micro_batch_size": micro, "recompute": recompute})
            if not layout_problem(each := other.model_copy(update={"train": train}), 4):
                job = Job.of(each, resolve_layout(each, 4), per_node=RATES.per_node)
                best.append((step_time(job, RATES).seconds, len(best), job))
    fastest = next(seconds for seconds, _, job in sorted(best) if fits(job, memory))
    assert step_time(Search(config, memory, RATES).ranked(4, 8)[0], RATES).seconds == pytest.approx(fastest, rel=0.01)


@pytest.mark.parametrize(("recompute", "passes"), [("none", 2), ("blocks", 3)])
def test_the_scan_of_delta_attention_leaves_a_node_by_each_ranks_own_port(recompute, passes):
    """A ring shares a node's eight ports, so it is no slower if each has an eighth of the links' speed."""
    keys = "model.layer_types=[linear_attention] layers=1 recipe=bf16 cp=32 batch=1 train.micro_batch_size=1"
    config = configure("kimi-linear-48b", f"{keys} train.recompute={recompute} data.mask_documents=false")
    job = Job.of(config, resolve_layout(config, 32))
    rates = replace(RATES, link=8e9, gemm=1e10)  # with quick GEMMs, the step would wait for the weights' gathers alone
    quick, slow = (step_time(job, replace(rates, network=network)).seconds for network in (8e9, 1e9))
    scan = 2 * 32 * 128 * 128 * (4 + 4 + 2)  # for two chunks of 32 heads, two FP32 matrices go out and one comes back
    assert slow - quick == pytest.approx(passes * scan * 24 / 32 * (1 / 1e9 - 1 / 8e9))


def test_fewest_gpus_is_the_first_count_that_fits(capsys):
    plan = run(capsys, "plan deepseek-v2-lite --gpus 1 --json")
    assert plan["layouts"] == [] and plan["command"] is None and plan["leanest"]["memory_bytes"]["total"] > 80e9
    fewest = plan["fewest_gpus"]
    assert run(capsys, f"plan deepseek-v2-lite --gpus {fewest} --json")["layouts"]
    assert f"The fewest GPUs that fit: {fewest}" in run(capsys, f"plan deepseek-v2-lite --gpus {fewest - 1}")


def test_nothing_valid_and_nothing_ever(capsys):
    assert "no layout is valid" in run(capsys, "plan tiny --gpus 97")
    assert "No number" in run(capsys, "plan small data.seq_len=1e8 model.max_position_embeddings=1e8 --gpus 8")


def test_given_keys_are_held(capsys):
    layouts = run(capsys, "plan small --gpus 8 parallel.ep=4 parallel.zero_stage=3 train.recompute=blocks --json")[
        "layouts"
    ]
    assert {(row["ep"], row["zero_stage"], row["recompute"]) for row in layouts} == {(4, 3, "blocks")}
    assert len({(row["tp"], row["pp"]) for row in layouts}) > 1


def test_a_device_without_fp8_gets_bf16(capsys):
    assert "precision.recipe=bf16" in run(capsys, "plan small --gpus 1 --device a100 --json")["command"]


@pytest.mark.parametrize(
    ("device", "key", "peak", "note"),
    [
        ("b200", "recipe=fp8", 4500, None),
        ("b200", "recipe=mxfp8", 4500, None),
        ("b200", "power_of_two_scales=false", 2250, "cannot apply scales"),
        ("b200", "hardware_scales=false", 2250, "get no scales"),
        ("h100", "power_of_two_scales=false", 1979, None),
        ("h100", "recipe=mxfp8", 989, "h100 emulates mxfp8"),
    ],
)
def test_products_are_counted_at_the_rate_of_the_gemm_that_would_run(capsys, device, key, peak, note):
    said = " ".join(run(capsys, f"plan tiny --gpus 1 --device {device} precision.{key} --json")["assumptions"])
    assert f"products {0.65 * peak:,.4g} TFLOP/s" in said
    assert note in said if note else "rate of BF16" not in said


def test_a_measured_rate_is_that_of_the_planned_recipe(capsys, tmp_path):
    (report := tmp_path / "doctor.json").write_text(json.dumps({"matmul_tflops": {"fp8": 10, "mxfp8": 3, "bf16": 5}}))
    for recipe, rate in (("mxfp8", 3), ("fp4_qat", 10)):
        plan = run(capsys, f"plan tiny --gpus 1 --doctor {report} precision.recipe={recipe} --json")
        assert f"products {rate} TFLOP/s (from doctor)" in " ".join(plan["assumptions"])


def test_own_device_and_measured_rates(capsys, tmp_path):
    (device := tmp_path / "half.yaml").write_text("\ufeffbase: H100\r\nmemory_gb: 20\r\n")
    plan = run(capsys, f"plan small --gpus 1 --device {device} --json")
    assert plan["device"]["name"] == "half" and plan["layouts"][0]["memory_bytes"]["total"] < 20e9
    (report := tmp_path / "doctor.json").write_text(json.dumps({"ok": True, "matmul_tflops": {"fp8": 10, "bf16": 5}}))
    slow = run(capsys, f"plan small --gpus 1 --doctor {report} --json")
    assert slow["layouts"][0]["tokens_per_s"] < plan["layouts"][0]["tokens_per_s"] / 10
    assert "products 10 TFLOP/s (from doctor)" in " ".join(slow["assumptions"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpus 0", "--gpus must be from 1"),
        ("--gpus 1000000000", "--gpus must be from 1"),
        ("--gpus 8 --device h1000", "Did you mean h100?"),
        ("--gpus 8 --device wse-3t", "has no bf16_tflops"),
        ("--gpus 8 --device a100 precision.recipe=fp8", "has no fp8_tflops"),
        ("--gpus 8 --device configs/tiny.yaml", "memory_gb is missing"),
        ("--gpus 8 --doctor LICENSE", "megatrain doctor --json"),
        ("--gpus 8 model.num_hidden_layers=4000", "at most 512 layers"),
    ],
)
def test_bad_input(capsys, line, message):
    assert message in run(capsys, f"plan {line}", code=2)


def test_check_memory_suggests_keys_that_pass_it():
    config = with_vocabulary(load_config(["small"]))
    needed = sum(fullest_rank(Job.of(config, resolve_layout(config, 2)))[1])
    check_memory(config, 2, needed / 1.1)  # the model may be a tenth too high
    with pytest.raises(UserError, match="these would fit") as refusal:
        check_memory(config, 2, needed / 2)
    for line in str(refusal.value).splitlines()[1:]:
        check_memory(with_overrides(config, *line.split()), 2, needed / 2 / 1.15)
    with pytest.raises(UserError, match=r"it takes \d+ of these GPUs"):
        check_memory(load_config(["deepseek-v2-lite"]), 1, 80e9)


def test_peak_flops_by_cudas_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA H100 PCIe", "NVIDIA RTX A1000", "NVIDIA GB200"]
    assert list(map(peak_flops, names)) == [989e12, 312e12, None, None, None]


def test_the_vocabulary_is_that_of_the_prepared_data(capsys):
    data = Path(__file__).parents[1] / "fixtures" / "data-v1"
    size = json.loads((data / "manifest.json").read_text())["tokenizer"]["vocab_size"]
    found, told = (
        run(capsys, f"plan {key} --gpus 1 --json") for key in (f"data.path={data}", f"model.vocab_size={size}")
    )
    assert found["parameters"] == told["parameters"] != run(capsys, "plan --gpus 1 --json")["parameters"]
