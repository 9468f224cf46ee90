"""A linear layer that runs a few outputs at a time, against the same layer run whole."""

import pytest
import torch

from megatrain.precision.linear_parts import gradient_sum, linear_part, summed_in
from tests.precision.layers import activations, new_linear, new_precision
from tests.small import relative_error


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [("bf16", "torch"), ("fp8", "torch"), ("mxfp8", "torch"), ("fp8", "triton"), ("mxfp8", "triton")],
)
def test_the_parts_multiply_the_whole_layers_operands(recipe, backend):
    """Each block of rows has a scale of its own, so one that is taken from another block shows."""
    precision = new_precision(recipe, backend)
    layer, x = new_linear(precision, 32, 160), activations(precision, 8, 32)
    layer.weight.data *= 2.0 ** (torch.arange(160)[:, None] // 32)
    grad = torch.randn(8, 160).to(precision.dtype)
    total, parts = gradient_sum(x), (slice(0, 128), slice(128, 160))
    outputs = torch.cat([linear_part(layer, summed_in(total, x.detach()), part) for part in parts], 1), layer(x)
    (x_got, weight_got), (x_want, weight_want) = (torch.autograd.grad(y, (x, layer.weight), grad) for y in outputs)
    assert torch.equal(*outputs)
    assert relative_error(weight_got, weight_want) < 1e-6
    assert relative_error(x_got, x_want) < 2**-8  # each part's is rounded to BF16


def test_the_parts_gradients_are_added_in_fp32():
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    total = gradient_sum(x)
    torch.cat([summed_in(total, x.detach()) for _ in range(300)]).sum().backward()
    assert x.grad.item() == 300  # a BF16 sum of ones stops at 256
