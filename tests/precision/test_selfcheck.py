"""Back ends are broken on purpose, in the ways that real ones break, and the self-check has to notice."""

import sys
from dataclasses import dataclass

import pytest
import torch

from megatrain.config import load_config, with_overrides
from megatrain.errors import UserError
from megatrain.kernels.definitions import TorchKernels
from megatrain.model import Model
from megatrain.precision import Linear, Precision, choice, selfcheck, state
from megatrain.precision.choice import checked_precision
from megatrain.precision.selfcheck import Shapes
from megatrain.precision.transformer_engine import TransformerEnginePrecision
from megatrain.precision.tuning.table import LAYER, OURS, TRANSFORMER_ENGINE, Decision, layer_name
from tests.precision import stand_in
from tests.precision.test_transformer_engine import ALIGNED
from tests.small import FRONTIER, small_config

CPU = torch.device("cpu")


def alone(value):
    return [value]


def check(*overrides, gather=alone, device=CPU):
    return checked_precision(with_overrides(small_config(*ALIGNED.split()), *overrides), 2, device, gather)


@dataclass(frozen=True)
class Forgetful(TorchKernels):
    def weight_gradient(self, out, grad, x, groups, accumulate):
        super().weight_gradient(out, grad, x, groups, False)


@dataclass(frozen=True)
class Leaky(TorchKernels):
    def combine(self, y, groups):
        return super().combine(y, groups).index_fill(0, torch.tensor([0]), torch.nan)


@dataclass(frozen=True)
class ShortSighted(TorchKernels):
    def softmax_stats(self, logits, targets):
        logits[:, 2048:] = -torch.inf
        return super().softmax_stats(logits, targets)


@dataclass(frozen=True)
class Uncompilable(TorchKernels):
    def norm(self, x, gain, eps):
        raise RuntimeError("ptxas fatal")


def in_place_of_triton(monkeypatch, kind):
    def choose(config, device, recipe, reserved=0):
        return (kind if config.backend == "triton" else TorchKernels)(recipe)

    monkeypatch.setattr(state, "choose_kernels", choose)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`auto` then tries the fast back ends on the CPU."""
    monkeypatch.setattr(choice, "accelerates", lambda device: True)
    in_place_of_triton(monkeypatch, TorchKernels)
    monkeypatch.setitem(sys.modules, "transformer_engine", None)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_definition_on_a_cpu_is_not_checked_against_itself(backend):
    assert type(check(f"precision.backend={backend}", gather=None).kernels) is TorchKernels


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(Forgetful, "weight_gradient, accumulated is off"), (Leaky, "combine .* inf"), (Uncompilable, "ptxas fatal")],
)
def test_a_named_back_end_that_fails_stops_the_run(monkeypatch, kind, cause):
    in_place_of_triton(monkeypatch, kind)
    with pytest.raises(UserError, match=f"triton failed its self-check: .*{cause}.*precision.backend=auto"):
        check("precision.backend=triton")


def test_auto_passes_over_a_failing_back_end_and_says_why(as_on_a_gpu, monkeypatch):
    assert check().config.backend == "triton" and "WARNING" not in check().describe()
    in_place_of_triton(monkeypatch, Forgetful)
    precision = check()
    assert type(precision.kernels) is TorchKernels
    assert "WARNING" in precision.describe() and "weight_gradient, accumulated" in precision.describe()


def test_a_failure_on_another_rank_counts_here(as_on_a_gpu):
    theirs = iter([None, None, "a bad GPU", False])  # torch; Triton's obstacle and check; Transformer Engine
    precision = check(gather=lambda value: [value, next(theirs)])
    assert precision.config.backend == "torch" and "1 of 2 ranks, first on rank 1: a bad GPU" in precision.describe()


def test_wrong_attention_stops_any_run(as_on_a_gpu, monkeypatch):
    not_causal = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(selfcheck, "attention", lambda *qkv, scale, mask: not_causal(*qkv, scale=scale))
    with pytest.raises(UserError, match="torch failed its self-check: attention"):
        check()


def test_the_loss_is_checked_on_the_runs_own_vocabulary(monkeypatch):
    in_place_of_triton(monkeypatch, ShortSighted)
    with pytest.raises(UserError, match="triton failed its self-check: cross_entropy"):
        check("precision.backend=triton", "model.vocab_size=4096")


def test_auto_gives_transformer_engine_the_dense_layers_only(as_on_a_gpu, monkeypatch):
    stand_in.install(monkeypatch.setitem)
    precision = check()
    assert isinstance(precision, TransformerEnginePrecision) and not precision.layers.takes_experts
    assert precision.config.backend == "triton" and "our kernels run linear 128 → 320" in precision.describe()
    for override in ("train.compile=true", "precision.recipe=bf16"):
        assert type(check(override)) is Precision


@pytest.mark.parametrize("kernel", [OURS, TRANSFORMER_ENGINE])
def test_transformer_engine_counts_as_used_only_if_tuning_leaves_it_a_layer(kernel, monkeypatch):
    stand_in.install(monkeypatch.setitem)
    precision = TransformerEnginePrecision(small_config("precision.recipe=fp8").precision, CPU, False, True)
    precision.adopt([Decision(layer_name([(128, 128)]), LAYER, 1, 1, kernel, "measured")])
    Linear(128, 128, precision)(torch.zeros(2, 128))
    assert precision.uses_transformer_engine == (kernel == TRANSFORMER_ENGINE)


def test_a_stale_weight_cache_in_transformer_engine_is_found(as_on_a_gpu, monkeypatch):
    stand_in.install(monkeypatch.setitem)
    monkeypatch.setattr(stand_in.Linear, "forward", lambda self, x, is_first_microbatch: self._run(x, [len(x)], False))
    precision = check()
    assert type(precision) is Precision and "transformer_engine failed its self-check: linear" in precision.describe()


def test_transformer_engine_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    with pytest.raises(UserError, match=r"not installed.*megatrain\[transformer-engine\]"):
        check("precision.backend=transformer_engine")
    with pytest.raises(UserError, match="multiples of 128"):
        checked_precision(small_config("precision.recipe=fp8", "precision.backend=transformer_engine"), 1, CPU, alone)
    with pytest.raises(UserError, match=r"only precision\.recipe=fp8"):
        load_config(["precision.backend=transformer_engine", "precision.recipe=bf16"])


@pytest.mark.parametrize("overrides", [[], ["model.q_lora_rank=null", "model.n_shared_experts=0"], FRONTIER.split()])
def test_the_shapes_are_those_of_the_model(overrides):
    config = small_config(*overrides)
    shapes, model = Shapes.of(config, 1, CPU), Model(config.model, Precision(config.precision, CPU))
    layers = [layer for layer in model.modules() if isinstance(layer, Linear) and not layer.protected]
    d, widths = shapes.hidden, (*shapes.mlp_widths, shapes.expert_width)
    checked = {*shapes.linears, *((d, 2 * width) for width in widths), *((width, d) for width in widths)}
    assert checked == {tuple(layer.by_expert(layer.weight).shape[:0:-1]) for layer in layers}


@pytest.mark.manual
def test_the_real_triton_kernels_pass_under_the_interpreter():
    config = small_config("precision.recipe=fp8", "precision.backend=triton")
    assert "Triton" in checked_precision(config, 1, CPU, alone).describe()
