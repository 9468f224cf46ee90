"""What the FP8 recipe says that the layers compute."""

import torch
import torch.nn.functional as F

from tests.quant.oracle import rounded


class Recipe:
    """The FP8 recipe of docs/precision.md in FP64, on ml_dtypes."""

    def __init__(self, power_of_two=True):
        self.rows, self.columns, self.blocks = (
            lambda x, block=block: rounded(x, block, power_of_two) for block in [(1, 128), (128, 1), (128, 128)]
        )

    def linear(self, x, weight, grad):
        """The output and the gradients of x and the weight."""
        weight = self.blocks(weight)
        y, x_grad = (self.rows(x) @ weight.T).bfloat16(), (self.rows(grad) @ weight).bfloat16()
        return y, x_grad, self.columns(grad).T @ self.columns(x)

    def expert(self, x, weights, gate_up, down, grad):
        """One expert on its own tokens, which arrive in FP8: the output and the gradients of all four inputs."""
        x, grad, gate_up, down = self.rows(x), self.rows(grad), self.blocks(gate_up), self.blocks(down)

        def swiglu(h, weights):
            return F.silu(h.chunk(2, 1)[0]) * h.chunk(2, 1)[1] * weights[:, None]

        h = (x @ gate_up.T).bfloat16().double()
        y = (self.rows(swiglu(h, weights)) @ down.T).bfloat16()
        leaves = self.rows(h).requires_grad_(), weights.detach().double().requires_grad_()
        hidden = swiglu(*leaves)
        h_grad, weights_grad = torch.autograd.grad(hidden, leaves, (grad @ down).bfloat16().double())
        return (
            y,
            (self.rows(h_grad) @ gate_up).bfloat16(),
            weights_grad,
            self.columns(h_grad).T @ self.columns(x),
            self.columns(grad).T @ self.columns(hidden),
        )
