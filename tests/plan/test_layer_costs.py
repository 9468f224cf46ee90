"""What a new kind of layer can build its costs from, and the errors for costs that it leaves out."""

import pytest
import torch

from megatrain.config import load_config
from megatrain.precision import Linear, Precision
from megatrain.spec.costs import Workload
from megatrain.spec.layer import Collective, LayerSpec
from megatrain.spec.parameters import FILTERS, Cut, ParameterSpec, linear_weight, norm_weight

CONFIG = load_config(["model.hidden_size=128", "precision.recipe=bf16"])


class WithoutFootprint(LayerSpec):
    def parameters(self):
        return [
            linear_weight("latent", 128, 24, self.normal),
            norm_weight("norm", 24),
            linear_weight("up", 24, 256, self.normal, Cut.COLUMN_PARALLEL),
            ParameterSpec("conv.weight", (256, 4), self.normal, FILTERS),
            linear_weight("down", 256, 128, self.normal, Cut.ROW_PARALLEL),
        ]

    def collectives(self):
        return []

    def mixing_flops(self, seq_len):
        return 0


class Mixer(WithoutFootprint):
    def footprint(self, work):
        return self.norm_and_linear_footprint(work)


def workload(config, tokens, tp=1):
    return Workload(tokens, tokens, config.precision.formats, tp, ep=1, recompute="none", gpu=False)


@pytest.mark.parametrize("recipe", ["fp32", "bf16", "fp8"])
def test_a_linear_layer_saves_what_the_building_block_says(recipe):
    config, saved = load_config([f"precision.recipe={recipe}"]), []
    precision = Precision(config.precision, torch.device("cpu"))
    layer = Linear(256, 128, precision)
    torch.nn.init.ones_(layer.weight)
    x = torch.ones(384, 256, dtype=precision.dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        layer(x)
    assert workload(config, 384).linear(384, 256, 128).saved == sum(saved)


def test_a_cut_linear_layer_sees_all_tokens_and_a_whole_one_the_ranks_own():
    footprint = Mixer(CONFIG.model, 0).footprint(workload(CONFIG, 64, tp=2))
    norm, latent, up, down = 32 * 128, 32 * 128, 64 * 24, 64 * 128  # the values of each one's input
    output_gradients = 32 * 24 + 64 * 128 + 64 * 128
    assert footprint.saved == 2 * (norm + latent + up + down) < footprint.peak
    assert footprint.delayed == 2 * (latent + up + down + output_gradients)


def test_the_width_of_a_collective_is_read_off_its_submodule():
    width = Mixer(CONFIG.model, 0).exchanged_width
    assert (width("up", Collective.GATHER_INPUT), width("up", Collective.GATHER_OUTPUT)) == (24, 256)
    assert (width("norm", Collective.GATHER_INPUT), width("", Collective.SCATTER_OUTPUT)) == (24, 128)


def test_a_cost_that_cannot_be_derived_is_an_error():
    with pytest.raises(TypeError, match="footprint"):
        WithoutFootprint(CONFIG.model, 0)
    with pytest.raises(TypeError, match="override exchanged_width"):
        Mixer(CONFIG.model, 0).exchanged_width("conv", Collective.GATHER_INPUT)
    with pytest.raises(TypeError, match="override expert_exchange"):
        Mixer(CONFIG.model, 0).expert_exchange(workload(CONFIG, 64))
