"""Every command that computes, through the Triton kernels on a simulated H100, against the same on the CPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

import megatrain
from tests.infer.models import command, result, save_model
from tests.simulated.runs import TOY, check_each_recipe_once, rows, skip_kernel_checks, succeed
from tests.small import relative_error

# `small` with its own heads, ranks, routing and schedule. Only its width, depth, length and counts are cut.
SMALL = """
    small model.hidden_size=128 model.num_hidden_layers=2 model.intermediate_size=128 model.moe_intermediate_size=128
    model.n_routed_experts=8 model.num_attention_heads=1 model.max_position_embeddings=144 data.seq_len=144
    data.vocab_size=512 data.mask_documents=true train.steps=6 train.global_batch_size=1 train.micro_batch_size=1
    train.validation_sequences=1 train.log_every=1 optimizer.warmup_steps=1
""".split()  # noqa: SIM905


def on_the_cpu(*arguments):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SIMULATED", "PYTHONPATH"))}
    done = subprocess.run([sys.executable, "-m", "megatrain", *map(str, arguments)], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.simulated
def test_small_trains_in_fp8_with_mtp_and_masking_and_follows_the_definition(tmp_path, capsys, monkeypatch):
    from tests.simulator.kernels import launches

    monkeypatch.setattr("megatrain.cli.train.LARGEST_SAMPLED_MODEL", 0)
    paragraphs = [part for part in json.__doc__.split("\n\n") + os.__doc__.split("\n\n") if len(part) > 60]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    keys = [*SMALL, f"data.path={tmp_path / 'text.jsonl'}"]
    log = succeed(capsys, "train", *keys, f"run.dir={tmp_path / 'gpu'}")
    assert "fp8 on cuda, Triton back end" in log and "WARNING" not in log
    assert launches["weight_gradient"] and any("flex_attention_backward" in name for name in launches)
    assert "FP8 emulated" in on_the_cpu("train", *keys, f"run.dir={tmp_path / 'cpu'}")
    found, expected = rows(tmp_path / "gpu"), rows(tmp_path / "cpu")
    # Each bound is a small part of what a step changes: the validation loss falls by more than 2%.
    assert expected[-1]["val_loss"] < 0.98 * expected[0]["val_loss"]
    for got, want in zip(found, expected, strict=True):
        for key in {"loss", "mtp_loss", "val_loss"} & want.keys():
            assert got[key] == pytest.approx(want[key], rel=1e-3), (key, want["step"])
        assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=2e-2)


@pytest.mark.simulated
@pytest.mark.parametrize("recipe", ["fp32", "bf16", "fp8", "fp4_qat"])
def test_train_resume_eval_generate_export_and_load(recipe, tmp_path, capsys, monkeypatch):
    from tests.simulator.kernels import launches

    def through_triton(kernel, *arguments):
        launches.clear()
        log = succeed(capsys, *arguments)
        assert launches[kernel] and "WARNING" not in log, log
        return log

    check_each_recipe_once(monkeypatch)
    run, exported, backend = tmp_path / "run", tmp_path / "exported", "triton" if recipe == "fp32" else "auto"
    model = ["tiny-frontier", "model.index_topk=4"] if recipe == "fp4_qat" else ["tiny"]
    train = ["train", *model, *TOY, f"precision.recipe={recipe}", f"precision.backend={backend}", f"run.dir={run}"]
    train += ["train.steps=2", "checkpoint.every=1"]
    monkeypatch.setattr("megatrain.train.loop.Loop._step", stop_after_one_step(run))
    assert f"{recipe} on cuda, Triton back end" in through_triton("weight_gradient", *train)
    log = through_triton("weight_gradient", *train)
    assert "resumed" in log and "sample:" in log and [row["step"] for row in rows(run)] == [1, 2]

    scores = json.loads(through_triton("norm", "eval", run, "--max-sequences", 1, "--backend", backend, "--json"))
    assert scores["loss"] == pytest.approx(rows(run)[-1]["val_loss"], rel=1e-3)
    experts = "packed_gemm" if recipe == "fp4_qat" else "gemm"
    generate = ["--prompt", "a", "--prompt", "import os", "--max-new-tokens", 3, "--ignore-eos", "--backend", backend]
    texts = [
        json.loads(through_triton(experts, "generate", run, *generate, *more, "--json"))["token_ids"]
        for more in (["--no-speculative"], ["--draft-depth", 1], [])
    ]
    assert texts[0] == texts[1]  # how much the third drafts depends on the clock
    assert [len(ids) for text in texts for ids in text] == [3] * 6
    succeed(capsys, "export", run, "--out", exported, "--format", {"fp4_qat": "mxfp4"}.get(recipe, recipe))
    through_triton(experts, "generate", exported, *generate, "--temperature", 0.8, "--top-p", 0.9, "--cache", "fp8")

    ids, logits = torch.arange(12).view(1, 12), []
    for loaded in (megatrain.load(run, "cuda", backend), megatrain.load(run)):
        logits.append(loaded(ids.to(loaded.precision.device)).logits.float().cpu())
        logits[-1].square().mean().backward()
        logits.append(loaded.layers["0"].self_attn.o_proj.weight.grad.cpu())
    bound = {"fp32": 1e-5, "bf16": 2e-2}.get(recipe, 0.15)  # as between a layer and its exact value
    assert relative_error(logits[0], logits[2]) < bound and relative_error(logits[1], logits[3]) < bound


def stop_after_one_step(run):
    from megatrain.train.loop import Loop

    step = Loop._step

    def stop(loop, number):
        if number == 1:
            (run / "STOP").touch()
        return step(loop, number)

    return stop


@pytest.mark.simulated
def test_the_back_end_follows_a_loaded_model_between_devices(tmp_path, monkeypatch):
    from tests.simulator.kernels import launches

    skip_kernel_checks(monkeypatch)
    save_model(tmp_path / "run", "precision.recipe=fp8", "model.num_hidden_layers=1")
    model, ids = megatrain.load(tmp_path / "run"), torch.arange(3)[None]
    before = model(ids).logits
    assert model.cuda().precision.describe() == "fp8 on cuda, Triton back end"
    assert relative_error(model(ids.cuda()).logits.cpu(), before) < 0.15 and launches["gemm"]
    launches.clear()
    assert model.cpu().precision.describe() == "fp8 on cpu, torch back end, FP8 emulated"
    assert torch.equal(model(ids).logits, before) and not launches
    assert "torch back end" in megatrain.load(tmp_path / "run", "cuda", backend="torch").precision.describe()


@pytest.mark.simulated
def test_without_a_c_compiler_every_command_says_so_and_goes_on_in_plain_torch(tmp_path, capsys, monkeypatch):
    def launcher(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(sys.modules["triton"].runtime.driver.active, "launcher_cls", launcher)
    run = tmp_path / "run"
    log = succeed(capsys, "train", *TOY, "train.steps=1", f"run.dir={run}")
    assert "Failed to find C compiler" in log and "sample:" in log and "no sample" not in log
    for arguments in (["eval", run, "--max-sequences", 1], ["generate", run, "--prompt", "a", "--max-new-tokens", 2]):
        assert "Failed to find C compiler" in succeed(capsys, *arguments)
        assert "WARNING" not in succeed(capsys, *arguments, "--backend", "torch")
        code, _, error = command(capsys, *arguments, "--backend", "triton")
        assert code == 2 and "--backend auto" in error
    assert megatrain.load(run, "cuda")(torch.arange(4, device="cuda")[None]).logits.isfinite().all()
    assert "Failed to find C compiler" in capsys.readouterr().err


@pytest.mark.simulated
def test_decoding_compiles_nothing_for_a_new_count_of_rows_and_never_offers_cudnn(tmp_path, capsys, monkeypatch):
    from tests.simulator.kernels import loaded

    skip_kernel_checks(monkeypatch)
    save_model(tmp_path / "run", "precision.recipe=fp8", "model.num_hidden_layers=2", "model.kv_lora_rank=16",
               "model.q_lora_rank=16", "model.num_nextn_predict_layers=0")  # fmt: skip
    offered, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, **kwargs):
        if not kwargs.get("is_causal"):  # as in the self-check
            offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    result(capsys, "generate", tmp_path / "run", "--prompt", "abc", "--max-new-tokens", 1)
    compiled = len(loaded)
    result(capsys, "generate", tmp_path / "run", "--prompt", "a" * 16, "--max-new-tokens", 2, "--ignore-eos")
    assert len(loaded) == compiled and offered and not any(offered)


@pytest.mark.simulated
def test_tf32_is_turned_off_whatever_the_container_sets(tmp_path, capsys):
    torch.backends.cuda.matmul.allow_tf32 = True
    keys = [*TOY, "train.steps=1", "precision.recipe=fp32"]
    succeed(capsys, "train", *keys, f"run.dir={tmp_path / 'gpu'}")
    on_the_cpu("train", *keys, f"run.dir={tmp_path / 'cpu'}")
    assert rows(tmp_path / "gpu")[0]["grad_norm"] == pytest.approx(rows(tmp_path / "cpu")[0]["grad_norm"], rel=1e-5)


@pytest.mark.simulated
def test_a_broken_fla_is_passed_over_with_a_warning(tmp_path, capsys, monkeypatch):
    (tmp_path / "fla.py").write_text("raise OSError('libcuda.so.1 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    keys = ["tiny-frontier", *TOY, "precision.recipe=bf16", "precision.backend=torch", "train.steps=1"]
    log = succeed(capsys, "train", *keys, f"run.dir={tmp_path / 'run'}")
    assert log.count("WARNING") == 1 and "fla-core failed: OSError: libcuda.so.1 is missing" in log


@pytest.mark.simulated
def test_a_checkpoint_pins_no_more_memory_than_it_holds():
    from megatrain.checkpoint.staging import host_buffers
    from megatrain.model.pieces import Piece
    from tests.simulator.runtime import page_locked

    tensors = [torch.ones(129, 1031, device="cuda"), torch.ones(1, 3, device="cuda").bfloat16()] * 2
    buffers = host_buffers([Piece("w", tuple(x.shape), 0, 0, x) for x in tensors])
    for number, buffer in enumerate(buffers):
        buffer.data.fill_(number)
    assert all(buffer.data.eq(number).all() and buffer.data.is_pinned() for number, buffer in enumerate(buffers))
    assert 0 <= sum(page_locked.values()) - sum(x.nbytes for x in tensors) < 64 * len(tensors)
    del buffers, buffer
    assert not page_locked


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_two_ranks_under_torchrun_train_score_and_generate(engine, simulated_gpus, tmp_path):
    def on_two(*arguments):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        words = [sys.executable, *launcher, "-m", "megatrain", *map(str, arguments)]
        done = subprocess.run(words, env=simulated_gpus(90, 2), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run, layout = tmp_path / "run", "parallel.ep=2" if engine == "torch" else "parallel.zero_stage=3"
    keys = [*TOY, "train.global_batch_size=2", "train.steps=2", "precision.recipe=fp32"]
    assert "fp32 on cuda" in on_two("train", *keys, layout, f"parallel.engine={engine}", f"run.dir={run}")
    on_the_cpu("train", *keys, f"run.dir={tmp_path / 'cpu'}")
    assert rows(run)[-1]["val_loss"] == pytest.approx(rows(tmp_path / "cpu")[-1]["val_loss"], rel=1e-5)
    if engine == "torch":
        scores = json.loads(on_two("eval", run, "--stages", 2, "--max-sequences", 1, "--json"))
        assert scores["loss"] == pytest.approx(rows(run)[-1]["val_loss"], rel=1e-5)
        generate = ["generate", run, "--prompt", "import", "--prompt", "a", "--max-new-tokens", 5]
        assert on_two(*generate) == on_the_cpu(*generate)
