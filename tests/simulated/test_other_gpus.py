"""The default config and `doctor` on each generation of GPU, and what each is told."""

import json
import sys

import pytest
import torch

from tests.infer.models import command
from tests.precision import stand_in
from tests.simulated.runs import rows, skip_kernel_checks, succeed

ONE_STEP = ["data.seq_len=16", "train.global_batch_size=1", "train.steps=1", "train.validation_sequences=1"]


def each(*capabilities):
    return pytest.mark.parametrize("gpu", [pytest.param(c, marks=pytest.mark.simulated(c)) for c in capabilities])


@each(80, 89, 100, 120)
def test_doctor_passes_and_the_default_config_trains(gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("megatrain.cli.train.LARGEST_SAMPLED_MODEL", 0)
    monkeypatch.setattr("megatrain.train.loop.peak_flops_of", lambda device: 1e15)  # it would time a large product
    monkeypatch.setattr("megatrain.parallel.diagnosis.best_seconds", lambda call, device: 1.0)
    if gpu < 90:
        stand_in.install(monkeypatch.setitem)
    report = json.loads(succeed(capsys, "doctor", "tiny", *ONE_STEP[:2], "--json"))
    assert report["ok"] and ("triton, fp8" in report["backends"]) == (gpu > 80) and "triton, bf16" in report["backends"]
    assert ("Hopper" in report["left_out"].get("transformer_engine, fp8", "")) == (gpu < 90)

    skip_kernel_checks(monkeypatch)  # which doctor has just run, on these shapes
    log = succeed(capsys, "train", *ONE_STEP, "data.vocab_size=512", f"run.dir={tmp_path / 'run'}")
    assert rows(tmp_path / "run")[0]["loss"] == pytest.approx(6.3, abs=0.2)  # ln 512, and a little
    if gpu == 80:
        assert "has no FP8, so its fastest recipe is bf16" in log and "self-check" not in log
        assert "has no FP8" in report["left_out"]["triton, fp8"]
        assert "WARNING" not in succeed(capsys, "generate", tmp_path / "run", "--prompt", "a", "--max-new-tokens", 1)
        code, _, error = command(capsys, "eval", tmp_path / "run", "--backend", "triton")
        assert code == 2 and "has no FP8" in error
    else:
        assert "fp8 on cuda, Triton back end" in log and "WARNING" not in log


@pytest.mark.simulated(100)
def test_gemms_that_misread_their_scales_give_way_to_the_older_ones(capsys, monkeypatch):
    from megatrain.kernels.gemm_variant import GemmShape
    from megatrain.kernels.triton import scaled_variants
    from megatrain.precision import Precision, choice, selfcheck
    from tests.small import small_config

    def first_gemm_only(precision, shapes):
        case = next(case for case in shapes.cases(precision) if case.flops)
        yield selfcheck.Check(case.name, case.error(), case.tolerance)

    def variant():
        settings = choice.checked_backend(config.precision, config.model, torch.device("cuda"))
        return Precision(settings, torch.device("cuda")).kernels.variant(GemmShape("forward", False, True, 32, 32)).name

    sizes = "model.hidden_size=32", "model.moe_intermediate_size=16", "model.max_position_embeddings=16"
    config, real = small_config("precision.recipe=mxfp8", *sizes), scaled_variants._operands
    monkeypatch.setattr(choice, "kernel_checks", first_gemm_only)
    assert variant() == "triton-scaled" and "WARNING" not in capsys.readouterr().err
    monkeypatch.setattr(scaled_variants, "_operands", lambda a, b: real(a._replace(scales=a.scales.flip(1)), b))
    assert variant() == "triton-decoded" and "hardware_scales failed its self-check: gemm" in capsys.readouterr().err


@pytest.mark.simulated(89)
def test_adas_casts_are_exact_only_with_the_sticky_bit():
    from dataclasses import replace

    from megatrain.kernels.cases import cases
    from tests.precision.layers import new_precision

    device, kernels = torch.device("cuda"), new_precision("fp8", "triton", "cuda").kernels
    errors = [
        next(case for case in cases(k, device, 8, 128, 128, 2, 1) if case.name == "cast_weight").error()
        for k in (kernels, replace(kernels, capability=90))
    ]
    assert errors[0] == 0
    assert errors[1] > 0 or tuple(map(int, sys.modules["triton"].__version__.split(".")[:2])) > (3, 8)


@each(80, 90, 100, 120)
def test_attention_offers_cudnn_only_where_it_takes_unequal_heads_and_otherwise_suits_flash(gpu, monkeypatch):
    from megatrain.kernels import attention

    def kernel(q, k, v, **_):
        calls.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled(), v.shape[-1]))
        return v

    calls, (q, v) = [], (torch.zeros(1, 1, 4, size, device="cuda").bfloat16() for size in (192, 128))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    assert attention(q, q, v, 1.0).shape == v.shape
    assert calls == [(True, True, 128) if gpu in (90, 100) else (False, True, 192)]


@pytest.mark.simulated
def test_transformer_engines_adapter_trains_on_cuda_tensors(tmp_path, capsys, monkeypatch):
    from tests.simulated.runs import TOY

    monkeypatch.setattr("megatrain.cli.train.LARGEST_SAMPLED_MODEL", 0)
    stand_in.install(monkeypatch.setitem)
    skip_kernel_checks(monkeypatch)
    log = succeed(capsys, "train", *TOY, "train.steps=1", f"run.dir={tmp_path / 'run'}")
    assert "Transformer Engine runs the dense layers" in log and "WARNING" not in log
