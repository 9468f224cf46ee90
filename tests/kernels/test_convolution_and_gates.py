"""The kernels around the delta rule: against their definitions and formulas, in the layer, and what they compile to."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from megatrain.infer.frozen import load_frozen
from megatrain.infer.saved import open_model
from megatrain.kernels import convolution, gates
from megatrain.kernels.definitions import TorchKernels
from megatrain.kernels.triton.backend import TritonKernels
from megatrain.kernels.triton.launch import record_launches
from megatrain.model.layers.delta_attention import cases
from megatrain.precision.selfcheck import Shapes
from megatrain.recipes import RECIPES
from tests.infer import test_cache
from tests.infer.models import save_model
from tests.kernels.test_triton import compiled, unwritten_memory_is_nan  # noqa: F401
from tests.parallel.equivalence import record_awkward_documents
from tests.ranks import run_ranks
from tests.small import K3, LINEAR, assemble, relative_error, small_config, worst_error

NAMES = {f"{name}{way}" for name in ("convolve_heads", "log_decay", "gated_norm") for way in ("", "_backward")}
CPU, FP32, BF16 = torch.device("cpu"), *(TritonKernels(RECIPES[name]) for name in ("fp32", "bf16"))
manual = partial(pytest.param, marks=pytest.mark.manual)


@pytest.mark.parametrize(
    ("kernels", "tokens", "sizes"),
    [(FP32, 22, (3, 6, 4)), (BF16, 6, (5, 128, 4)), (FP32, 1, (1, 5, 1)), manual(FP32, 134, (5, 100, 7))],
)
@pytest.mark.usefixtures("unwritten_memory_is_nan")
def test_each_kernel_matches_its_definition(kernels, tokens, sizes, monkeypatch):
    if tokens == 22:  # several programs along the tokens, and a last run that is shorter than the filters
        monkeypatch.setattr("megatrain.kernels.triton.convolution.RUN", 5)
        monkeypatch.setattr("megatrain.kernels.triton.gates.TILE_VALUES", 64)
        monkeypatch.setattr("megatrain.kernels.triton.gates.BACKWARD_STEPS", 2)
    with record_launches() as launches:
        for case in cases(kernels, CPU, tokens, sizes):
            assert case.error() <= case.tolerance, case.name
    assert {launch.name for launch in launches} == NAMES


@pytest.mark.parametrize("past", [0, 5])
def test_each_document_is_convolved_as_if_alone_and_rounded_once(past, monkeypatch):
    """The oracle is torch's conv1d in FP64. Document -1 is what lies before a context-parallel rank's first chunk."""
    monkeypatch.setattr("megatrain.kernels.triton.convolution.RUN", 4)
    torch.manual_seed(0)
    lengths = [3, 1, 2, 7, 1]
    documents = torch.arange(-1, 4).repeat_interleave(torch.tensor(lengths))[None]
    x, weight, grad = torch.randn(1, 14, 48).bfloat16(), torch.randn(48, 4), torch.randn(3, 1, 14, 2, 8).bfloat16()

    def textbook(x, weight):
        each = [F.conv1d(F.pad(part.mT, (3, 0)), weight[:, None], groups=48).mT for part in x.split(lengths, 1)]
        q, k, v = F.silu(torch.cat(each, 1)).view(1, 14, 3, 2, 8).unbind(2)
        return [y[:, past:] for y in (F.normalize(q, dim=-1) / 8**0.5, F.normalize(k, dim=-1), v)]

    def ours(x, weight):
        return convolution.convolved_heads(BF16, x[:, past:], weight, documents, 8, x[:, :past] if past else None)

    def both_passes(function, *inputs):
        out = torch.stack(function(*(y.requires_grad_() for y in inputs)))
        return out, *torch.autograd.grad(out, inputs, grad[:, :, past:].to(out.dtype))

    expected = both_passes(textbook, x.double(), weight.double())
    found = both_passes(ours, x, weight)
    for got, want, bound in zip(found, expected, (2**-8, 2**-8, 1e-4), strict=True):
        assert relative_error(got, want) < bound


def test_each_decay_is_exact_however_slow_and_keeps_a_nan():
    x = torch.cat([torch.linspace(-40, 40, 255), torch.tensor([torch.nan])]).view(1, 1, 1, -1)
    found = gates.log_decay(FP32, x, torch.zeros(256), torch.ones(1), None, None, 0)
    torch.testing.assert_close(found.double(), -x.double().exp().log1p(), rtol=1e-6, atol=0, equal_nan=True)


@contextmanager
def only_these_kernels():
    """The rest of the model stays in plain torch, which is much faster than the interpreter."""
    with patch.object(convolution, "Gpu", TorchKernels), patch.object(gates, "Gpu", TorchKernels):
        yield


def _record_with_kernels(config):
    with only_these_kernels(), record_launches() as launches:
        record = record_awkward_documents(config)
    assert {launch.name for launch in launches} == NAMES
    return record


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        pytest.param(LINEAR, 2, "parallel.cp=2", id="cp"),
        manual(K3, 1, "train.recompute=blocks", id="K3"),
        manual(K3, 4, "parallel.cp=2 parallel.tp=2", id="K3, cp and tp"),
        manual(LINEAR, 2, "parallel.tp=2", id="tp"),
        manual(LINEAR, 2, "parallel.cp=2 data.mask_documents=false", id="cp, without documents"),
    ],
)
def test_a_step_with_them_has_the_gradients_of_one_process_without(model, ranks, layout):
    """The larger epsilon keeps the output norm from magnifying FP32's rounding."""
    keys = f"{model} model.num_hidden_layers=2 model.rms_norm_eps=1e-3 data.mask_documents=true data.seq_len=16"
    keys = f"{keys} train.steps=1 train.global_batch_size=2 {layout}".split()
    found = run_ranks(ranks, _record_with_kernels, small_config(*keys))
    alone = small_config(*(key for key in keys if not key.startswith("parallel.")))
    expected = run_ranks(1, record_awkward_documents, alone)
    error, name = worst_error(*(assemble(*(rank["grads"][0] for rank in run)) for run in (found, expected)))
    assert error < 1e-5, name


@pytest.mark.manual
def test_decoding_with_them_gives_the_logits_of_training_without(tmp_path):
    model = save_model(tmp_path / "run", *LINEAR.split(), "model.num_hidden_layers=2")
    with only_these_kernels(), record_launches() as launches:
        _, found = test_cache.stepwise_logits(load_frozen(open_model(tmp_path / "run"), CPU, None), "fp32")
    assert {launch.name for launch in launches} == {name for name in NAMES if "backward" not in name}
    assert test_cache.worst_error(found, model(test_cache.IDS).logits) < 1e-5


def test_the_self_check_runs_them_at_a_ranks_sizes():
    (layer,) = Shapes.of_model(small_config(*LINEAR.split()).model, CPU, 1, 8, tp=2).layers
    assert layer == (f"{cases.__module__}:cases", (2, 6, 4))


@pytest.mark.parametrize("capability", [90, *map(manual, (80, 89, 100, 120))])
def test_they_compile_without_spills(capability, tmp_path):
    kernels = TritonKernels(RECIPES["bf16"], capability=capability)
    results = compiled(kernels, (4096, (96, 128, 4)), tmp_path, NAMES, cases)
    assert [stack for _, _, stack, _ in results] == [0] * 12
