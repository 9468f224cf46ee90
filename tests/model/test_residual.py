"""The fused sums of the residual stream give the very bits that plain additions give."""

import pytest
import torch

from megatrain.model import residual
from megatrain.model.layer import LayerOutput
from megatrain.precision import RMSNorm, routed_experts, swiglu_mlp
from megatrain.precision.shared_norm import norm_for_readers
from tests.precision.layers import Network, new_linear, new_precision

WIDTH = 48


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("use", ["linear", "mlp", "norm", "detached", "none"])
def test_the_stream_keeps_its_gradient_however_a_layer_uses_the_norm(backend, use):
    precision = new_precision("bf16", backend)
    norm, square = RMSNorm(WIDTH, 1e-6, precision), new_linear(precision, WIDTH, WIDTH)
    gate_up = new_linear(precision, WIDTH, 2 * WIDTH)
    x, grad = torch.randn(5, WIDTH).bfloat16().requires_grad_(), torch.randn(5, WIDTH).bfloat16()
    update = {
        "linear": square,
        "mlp": lambda x, norm: swiglu_mlp(x, gate_up, square, norm),
        "norm": lambda x, norm: norm(x).sin(),
        "detached": lambda x, norm: norm(x).detach(),
        "none": lambda x, norm: x.sin(),
    }[use]
    stream, out = residual.run_branch(lambda x, norm, _: LayerOutput(update(x, norm)), x, norm, None)
    assert (stream is x) == (use == "none") and norm.stream is None
    (found,) = torch.autograd.grad(stream + out.update, x, grad)
    assert torch.equal(found, torch.autograd.grad(x + update(x, norm), x, grad)[0])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_two_updates_are_added_as_torch_adds_them_and_the_partial_sums_show_one_nan(backend):
    kernels = new_precision("bf16", backend).plain_kernels
    x, *updates = (torch.randn(100, WIDTH).bfloat16().requires_grad_() for _ in range(3))
    total, sums = residual.add_updates(kernels, x, updates)
    assert torch.equal(total, x + (updates[0] + updates[1]))
    assert sums.sum().item() == pytest.approx(total.float().sum().item(), rel=2**-8)
    assert all(grad.eq(1).all() for grad in torch.autograd.grad(total.sum(), [x, *updates]))
    x.data[-1, -1] = torch.nan
    assert residual.add_updates(kernels, x, updates)[1].sum().isnan()


@pytest.mark.parametrize("change", ["hook on the shared", "hook on the routed", "frozen shared", "frozen routed"])
def test_two_mlps_share_their_gradients_tiles_only_where_that_changes_nothing(change):
    net = Network(new_precision("fp8"))
    x, ids, weights = net.inputs()
    net.down.requires_grad_(change != "frozen shared")
    net.all_down.requires_grad_(change != "frozen routed")
    leaves, grad = [x, net.gate_up.weight, net.all_gate_up.weight], torch.randn_like(x)
    leaves += [layer.weight for layer in (net.down, net.all_down) if layer.weight.requires_grad]

    def gradients(add):
        updates = [swiglu_mlp(x, net.gate_up, net.down), routed_experts(x, ids, weights, net.all_gate_up, net.all_down)]
        if change.startswith("hook"):
            updates[change.endswith("routed")].register_hook(lambda grad: 3 * grad)
        return torch.autograd.grad(add(updates), leaves, grad)

    found = gradients(lambda updates: residual.add_updates(net.precision.plain_kernels, x, updates)[0])
    assert all(map(torch.equal, found, gradients(lambda updates: x + (updates[0] + updates[1]))))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_norm_that_comes_with_the_sum_is_not_computed_again_and_changes_no_bit(backend):
    norm = RMSNorm(WIDTH, 1e-6, new_precision("fp8", backend))
    torch.nn.init.normal_(norm.weight, 1, 0.2)
    x, update, grad = (torch.randn(5, WIDTH).bfloat16().requires_grad_() for _ in range(3))
    total, normed = residual.add_and_norm(x, update, norm)
    stream, out = residual.run_branch(
        lambda x, norm, _: LayerOutput(*norm_for_readers(norm, x, 1)), total, norm, None, normed
    )
    assert out.update.data_ptr() == normed[0].data_ptr()
    plain, leaves = x + update, [x, update, norm.weight]
    found, want = stream + out.update, plain + norm(plain)
    assert torch.equal(found, want)
    assert all(map(torch.equal, torch.autograd.grad(found, leaves, grad), torch.autograd.grad(want, leaves, grad)))
