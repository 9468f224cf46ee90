"""What an export makes of a kind of layer that no family has. Only its spec is needed, and no torch module."""

from dataclasses import replace

import pytest
import torch

from megatrain.config import ModelConfig
from megatrain.export_formats import EXPORT_FORMATS
from megatrain.hf.reader import HfReader
from megatrain.hf.writer import write_model
from megatrain.spec.layer import LAYER_KINDS, Slot
from megatrain.spec.layers.latent_attention import LatentAttentionSpec
from megatrain.spec.model import model_spec
from megatrain.spec.parameters import NOT_OPTIMIZED, SCALARS, Constant, Exported, ParameterSpec, linear_weight
from tests.hf.oracle import tensors_in
from tests.small import small_config


class MixerSpec(LatentAttentionSpec):
    layer_type = "mixer"

    def parameters(self):
        rates = ParameterSpec("rates", (3,), Constant(1), SCALARS, exported=Exported.FP32, published_shape=(1, 3))
        counts = ParameterSpec("counts", (3,), Constant(0), NOT_OPTIMIZED)
        return [rates, counts, linear_weight("both", 24, {"left": 5, "right": 7}, self.normal)]


class EveryBlockSpec(MixerSpec):
    """No key asks for it, and its path is that of no other layer."""

    layer_type, slot, path = None, Slot.BEFORE_ATTENTION, "extra"

    @classmethod
    def is_in(cls, model, block):
        return True


class OtherLatentSpec(LatentAttentionSpec):
    """It has the tensors of latent attention, and may compute anything with them."""


class ClashingSpec(MixerSpec):
    def parameters(self):
        *_, both = super().parameters()
        return [both, replace(both, name="again.weight")]


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports random weights of a model with the given kind of layer, which is registered for this test alone."""
    known = list(LAYER_KINDS)
    monkeypatch.setattr(ModelConfig, "known_layer_types", [*ModelConfig.known_layer_types, "mixer"])

    def run(kind, *overrides, format="fp32"):
        LAYER_KINDS.append(kind)
        model_spec.cache_clear()
        config, generator = small_config(*overrides), torch.Generator().manual_seed(0)
        parameters = model_spec(config.model).parameters
        weights = {name: torch.randn(each.shape, generator=generator) for name, each in parameters.items()}

        def read(name, rows):
            return weights[name][rows.start : rows.stop]

        return weights, write_model(tmp_path, config.model, config.precision, read, EXPORT_FORMATS[format], 10**9, {})

    yield run
    LAYER_KINDS[:] = known
    model_spec.cache_clear()


@pytest.mark.parametrize(
    ("kind", "overrides", "lacks"),
    [
        (MixerSpec, ["model.layer_types=[mixer,full_attention]"], 'model.layer_types=["mixer", "full_attention"]'),
        (EveryBlockSpec, [], "the layer EveryBlockSpec"),
        (OtherLatentSpec, [], "the layer OtherLatentSpec"),
    ],
)
def test_a_layer_that_no_family_has_exports_in_our_own_form_and_loads_again(kind, overrides, lacks, export, tmp_path):
    weights, written = export(kind, *overrides)
    assert written.architecture == "MegatrainForCausalLM"
    assert written.notes == [f"only megatrain can load this folder: transformers' DeepseekV3ForCausalLM lacks {lacks}"]
    reader = HfReader(tmp_path)
    assert reader.shapes.keys() == weights.keys()
    assert all(torch.equal(reader.read(name), weight) for name, weight in weights.items())


def test_a_registered_layer_that_the_model_does_not_use_changes_nothing(export):
    assert export(MixerSpec)[1].architecture == "DeepseekV3ForCausalLM"


def test_a_new_layer_is_stored_as_its_spec_says(export, tmp_path):
    export(EveryBlockSpec, format="fp8")
    prefix = "model.layers.0.extra."
    tensors = {name.removeprefix(prefix): t for name, t in tensors_in(tmp_path).items() if name.startswith(prefix)}
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} == {
        "rates": (torch.float32, (1, 3)),
        "counts": (torch.float32, (3,)),
        "left.weight": (torch.float8_e4m3fn, (5, 24)),
        "left.weight_scale_inv": (torch.float32, (1, 1)),
        "right.weight": (torch.float8_e4m3fn, (7, 24)),
        "right.weight_scale_inv": (torch.float32, (1, 1)),
    }
    assert HfReader(tmp_path).read("layers.0.extra.rates").shape == (3,)


def test_two_matrices_cannot_be_published_under_one_name(export):
    with pytest.raises(TypeError, match=r"published as model\.layers\.0\.self_attn\.left\.weight"):
        export(ClashingSpec, "model.layer_types=[mixer]")
