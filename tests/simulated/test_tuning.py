"""Choosing kernels by measuring, through `train` and `doctor` on a simulated H100. The clock is a pretence."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from megatrain.checkpoint.folder import checkpoint_path, open_checkpoint
from megatrain.checkpoint.logs import read_journal
from tests.precision import stand_in
from tests.simulated.runs import TOY, rows, skip_kernel_checks, succeed
from tests.simulated.test_commands import stop_after_one_step

MODEL = ["tiny", *TOY, "model.num_hidden_layers=1", "model.num_nextn_predict_layers=0"]


def flash_attn_func(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, *, deterministic=False):
    """As in flash-attn-4 4.0.0b43: heads come after tokens, and the result is (output, log-sum-exp or None)."""
    flash_attn_func.calls += 1
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * softmax_scale
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float()).to(q.dtype), None


def install_flash_attention_4(monkeypatch, folder):
    (folder / "flash_attn_4-4.0.0b43.dist-info").mkdir(parents=True)
    (folder / "flash_attn_4-4.0.0b43.dist-info" / "METADATA").write_text("Name: flash-attn-4\nVersion: 4.0.0b43\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=flash_attn_func))
    flash_attn_func.calls = 0


@pytest.mark.simulated
def test_a_run_takes_the_fastest_kernels_and_its_resume_and_branch_keep_them(tmp_path, capsys, monkeypatch):
    from megatrain.kernels.triton.variants import VARIANTS
    from megatrain.precision.tuning import run, tuner

    def scaled_mm(*args, **kwargs):
        library_calls.append(args[0].shape)
        return real_scaled_mm(*args, **kwargs)

    def seconds(call, device):
        """Whatever calls one of the two libraries is twice as fast."""
        before = len(library_calls), flash_attn_func.calls
        call()
        return 2.0 if before == (len(library_calls), flash_attn_func.calls) else 1.0

    def train(folder, *keys):
        library_calls.clear()
        flash_attn_func.calls = 0
        return succeed(capsys, "train", *MODEL, "train.steps=2", "checkpoint.every=1", f"run.dir={folder}", *keys)

    # Each further shape or variant would have to be compiled.
    every_gemm, library_calls, real_scaled_mm = run.gemm_operations, [], F.scaled_mm
    monkeypatch.setattr(run, "gemm_operations", lambda *args: [x for x in every_gemm(*args) if "512x128" in x.name])
    for name in VARIANTS.keys() - {"cublas", "triton", "cublaslt"}:
        monkeypatch.delitem(VARIANTS, name)
    skip_kernel_checks(monkeypatch)
    install_flash_attention_4(monkeypatch, tmp_path / "site")
    stand_in.install(monkeypatch.setitem)
    monkeypatch.setattr("megatrain.precision.choice.layer_checks", lambda *_: iter(()))
    monkeypatch.setattr(F, "scaled_mm", scaled_mm)
    monkeypatch.setattr(tuner, "best_seconds", seconds)
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    monkeypatch.setattr("megatrain.cli.train.LARGEST_SAMPLED_MODEL", 0)
    monkeypatch.setattr("megatrain.train.loop.Loop._step", stop_after_one_step(tmp_path / "run"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MEGATRAIN_TUNING_SECONDS", "1e6")

    log = train(tmp_path / "run")
    assert "as measured: " in log and "passed over" not in log and "WARNING" not in log, log
    record = open_checkpoint(checkpoint_path(tmp_path / "run", 1)).state["kernels"]
    assert record == next(iter(read_journal(tmp_path / "run")))["kernels"]
    chosen = {f"fp8 dense {gemm} 512x128": "cublaslt" for gemm in ("forward", "dgrad", "wgrad")}
    assert record.items() >= {**chosen, "attention": "flash-attn-4", "layer 512x128": "our-kernels"}.items()
    assert "transformer-engine" in record.values()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))
    monkeypatch.setattr(tuner, "best_seconds", lambda call, device: 1.0)  # so that every default would win
    monkeypatch.setattr(tuner, "examine", lambda *_: tuner.Finding())  # so that only the steps call the libraries
    for arguments in ([tmp_path / "branch", f"train.resume_from={tmp_path / 'run'}"], [tmp_path / "run"]):
        log = train(*arguments)
        assert "as recorded: " in log and "timing" not in log and library_calls and flash_attn_func.calls
        assert open_checkpoint(checkpoint_path(arguments[0], 2)).state["kernels"] == record
    assert rows(tmp_path / "run")[-1]["val_loss"] == rows(tmp_path / "branch")[-1]["val_loss"]

    monkeypatch.setattr(tuner, "best_seconds", seconds)
    monkeypatch.setattr("megatrain.parallel.diagnosis._recipes", lambda *_: [])
    assert "*cublaslt" in succeed(capsys, "doctor", *MODEL)
    (tmp_path / "doctor.json").write_text(succeed(capsys, "doctor", *MODEL, "--json"))
    tuning = json.loads((tmp_path / "doctor.json").read_text())["tuning"]
    assert {row["operation"]: row["kernel"] for row in tuning["operations"]} == record
    assert tuning["gemm_tflops"] == pytest.approx(2 * 16 * 512 * 128 / 1e12, abs=0)

    from megatrain.plan.rates import Rates, measured_rates
    from megatrain.recipes import RECIPES

    fp8, bf16 = (
        measured_rates(tmp_path / "doctor.json", Rates(*[7] * 8), RECIPES[name])[0] for name in ("fp8", "bf16")
    )
    assert (fp8.gemm, bf16.gemm) == (pytest.approx(2 * 16 * 512 * 128), 7)
    assert fp8.attention == bf16.attention == pytest.approx(tuning["attention_tflops"] * 1e12)


@pytest.mark.simulated
def test_the_libraries_get_the_layouts_that_they_take_and_only_where_they_suit(tmp_path, monkeypatch):
    from megatrain.kernels.attention import attention_kernels
    from megatrain.kernels.gemm_variant import GemmShape
    from megatrain.precision.tuning.checks import examine
    from megatrain.precision.tuning.operations import GemmOperation
    from tests.precision.layers import new_precision

    device, kernels = torch.device("cuda", 0), new_precision("fp8", "triton", "cuda").kernels
    for gemm in (
        "forward",
        "dgrad",
        "wgrad",
    ):  # with two blocks one way and three the other, and a partial tile of rows
        operation = GemmOperation.of(kernels, device, GemmShape(gemm, False, True, 256, 384), 131, 1)
        assert examine(operation, "cublaslt").problem is None
    assert "cublaslt" not in replace(operation, kernels=replace(kernels, capability=89)).candidates()

    assert attention_kernels(device, compiled=False) == ["cudnn", "flash"]
    install_flash_attention_4(monkeypatch, tmp_path)
    assert attention_kernels(device, compiled=False) == ["cudnn", "flash", "flash-attn-4"]
    assert attention_kernels(device, compiled=True) == ["cudnn", "flash"]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert attention_kernels(device, compiled=False) == ["flash", "flash-attn-4"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    assert attention_kernels(device, compiled=False) == ["flash"]


@pytest.mark.simulated(100)
def test_a_default_gemm_that_fails_the_self_check_gives_way_to_other_code_before_torch(monkeypatch, capsys):
    from megatrain.config import load_config
    from megatrain.kernels.gemm_variant import GemmShape
    from megatrain.precision import choice
    from megatrain.precision.selfcheck import Check

    def checks(precision, shapes):
        tried.append(precision.kernels.variant(GemmShape("wgrad", False, True, 128, 128)).name)
        yield Check("gemm", float(tried[-1] in wrong), 0.5)

    config, device, tried, wrong = load_config(["tiny"]), torch.device("cuda", 0), [], {"triton-scaled"}
    monkeypatch.setattr(choice, "torch_checks", lambda *_: iter(()))
    monkeypatch.setattr(choice, "kernel_checks", checks)
    assert choice.checked_backend(config.precision, config.model, device).backend == "triton"
    assert tried == ["triton-scaled", "triton"] and "with hardware_scales failed" in capsys.readouterr().err
    wrong.add("triton")
    assert choice.checked_backend(config.precision, config.model, device).backend == "torch"
