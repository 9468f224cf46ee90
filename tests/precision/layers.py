"""Small layers with random weights."""

import pytest
import torch
import torch.nn.functional as F

from megatrain.precision import Linear, Precision, RMSNorm, routed_experts, swiglu_mlp
from megatrain.schema.precision import PrecisionConfig


def new_precision(recipe="fp8", backend="torch", device="cpu", **more):
    if backend == "triton":
        pytest.importorskip("triton")
    torch.manual_seed(0)
    return Precision(PrecisionConfig(recipe=recipe, backend=backend, **more), torch.device(device))


def new_linear(precision, inputs, outputs, **more):
    layer = Linear(inputs, outputs, precision, **more)
    torch.nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def activations(precision, *shape):
    """Heavy-tailed, so that the tiling changes which values underflow."""
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp() / 8).to(precision.dtype).requires_grad_()


class Network(torch.nn.Module):
    """Each kind of layer once: a norm and linear, a plain linear, a dense MLP and routed experts."""

    def __init__(self, precision, d=40, inner=24, experts=3):
        super().__init__()
        self.precision, self.norm = precision, RMSNorm(d, 1e-6, precision)
        torch.nn.init.normal_(self.norm.weight, 1, 0.2)
        self.first, self.second = new_linear(precision, d, d), new_linear(precision, d, d)
        self.gate_up, self.down = new_linear(precision, d, 2 * inner), new_linear(precision, inner, d)
        self.all_gate_up = new_linear(precision, d, 2 * inner, experts=experts)
        self.all_down = new_linear(precision, inner, d, experts=experts)

    def inputs(self, tokens=20):
        ids = torch.randint(-1, self.all_down.experts, (tokens, 2))
        x = torch.randn(tokens, len(self.norm.weight)).to(self.precision.dtype).requires_grad_()
        return x, ids, torch.rand(tokens, 2, requires_grad=True)

    def forward(self, x, ids, weights):
        x = self.second(self.first(x, self.norm))
        x = x + swiglu_mlp(x, self.gate_up, self.down, self.norm)
        return x + routed_experts(self.norm(x), ids, weights, self.all_gate_up, self.all_down)

    def reference(self, x, ids, weights):
        def norm(x):
            return F.rms_norm(x, x.shape[1:], self.norm.weight.double(), 1e-6)

        def mlp(x, gate_up, down):
            gate, up = (x @ gate_up.double().T).chunk(2, 1)
            return (F.silu(gate) * up) @ down.double().T

        x = norm(x.double()) @ self.first.weight.double().T @ self.second.weight.double().T
        x = x + mlp(norm(x), self.gate_up.weight, self.down.weight)
        experts = zip(*(layer.weight.chunk(layer.experts) for layer in (self.all_gate_up, self.all_down)), strict=True)
        return x + sum((weights * (ids == e)).sum(1, True) * mlp(norm(x), *pair) for e, pair in enumerate(experts))

    def gradients(self, inputs, run=None):
        """The output, then the gradient of each input and weight."""
        leaves = [inputs[0], inputs[2], *self.parameters()]
        for leaf in leaves:
            leaf.grad = None
        out = (self if run is None else run)(*inputs)
        out.backward(torch.arange(out.numel(), device=out.device).cos().view(out.shape).bfloat16().to(out.dtype))
        return [out.detach(), *(leaf.grad for leaf in leaves)]
