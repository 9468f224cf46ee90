"""DeepSeek-V4's attention on a GPU: our kernels against their definitions, with no host sync."""

import pytest
import torch

from megatrain.model import Model
from megatrain.precision import Precision
from megatrain.precision.choice import turn_off_tf32
from tests.deepseek_v4 import COMPRESSED
from tests.gpu.needs import skip_unless_native
from tests.small import context_of, small_config, worst_error

pytestmark = pytest.mark.gpu


def results(recipe, backend):
    """Of a compressed sparse layer, on two documents. It selects every entry, so no rounding changes the choice."""
    config = small_config(*COMPRESSED.split(), f"precision.recipe={recipe}", f"precision.backend={backend}")
    torch.manual_seed(0)
    model = Model(config.model, Precision(config.precision, torch.device("cuda")), held=[2])
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.15)
    block, x = model.cuda().layers["1"], torch.randn(9, 24).to("cuda", model.precision.dtype).requires_grad_()
    context = context_of(model, torch.zeros(1, 9, dtype=torch.long).cuda(), (torch.arange(9) > 2)[None].long().cuda())
    grad = torch.randn(9, 24).cuda()
    torch.cuda.set_sync_debug_mode("error" if backend == "triton" else "default")
    try:
        out = block.self_attn(x, block.input_layernorm, context)
        ((out.update * grad).sum() + out.loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gradients = {name: parameter.grad for name, parameter in block.self_attn.named_parameters()}
    return gradients | {"out": out.update, "loss": out.loss, "x": x.grad}


@pytest.mark.parametrize(("recipe", "tolerance"), [pytest.param("fp32", 1e-5, marks=pytest.mark.manual), ("fp8", 0.15)])
def test_the_layer_matches_its_definition_and_the_host_never_waits(recipe, tolerance):
    skip_unless_native(recipe)
    turn_off_tf32()
    error, name = worst_error(results(recipe, "triton"), results(recipe, "torch"))
    assert error < tolerance, name
