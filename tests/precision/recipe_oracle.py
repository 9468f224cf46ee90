"""What the FP8 recipes say that the layers compute."""

import torch
import torch.nn.functional as F

from tests.quant.oracle import rounded


class Recipe:
    """The FP8 recipe of docs/precision.md in FP64, on ml_dtypes."""

    def __init__(self, power_of_two=True):
        self.rows, self.columns, self.blocks = (
            lambda x, block=block: rounded(x, block, power_of_two) for block in [(1, 128), (128, 1), (128, 128)]
        )
        self.dgrad_blocks = self.blocks

    def linear(self, x, weight, grad):
        """The output and the gradients of x and the weight."""
        y = (self.rows(x) @ self.blocks(weight).T).bfloat16()
        x_grad = (self.rows(grad) @ self.dgrad_blocks(weight)).bfloat16()
        return y, x_grad, self.columns(grad).T @ self.columns(x)

    def expert(self, x, weights, gate_up, down, grad):
        """One expert on its own tokens, which arrive in FP8: the output and the gradients of all four inputs."""
        x, grad = self.rows(x), self.rows(grad)

        def swiglu(h, weights):
            return F.silu(h.chunk(2, 1)[0]) * h.chunk(2, 1)[1] * weights[:, None]

        h = (x @ self.blocks(gate_up).T).bfloat16().double()
        y = (self.rows(swiglu(h, weights)) @ self.blocks(down).T).bfloat16()
        leaves = self.rows(h).requires_grad_(), weights.detach().double().requires_grad_()
        hidden = swiglu(*leaves)
        h_grad, weights_grad = torch.autograd.grad(hidden, leaves, (grad @ self.dgrad_blocks(down)).bfloat16().double())
        return (
            y,
            (self.rows(h_grad) @ self.dgrad_blocks(gate_up)).bfloat16(),
            weights_grad,
            self.columns(h_grad).T @ self.columns(x),
            self.columns(grad).T @ self.columns(hidden),
        )


def torchao_codes(x):
    """torchao's MXFP8 scale bytes and codes of a matrix's rows. It takes only whole blocks, so zeros fill the last."""
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    padded = F.pad(x.detach(), (0, -x.shape[1] % 32)).contiguous()
    scale, codes = to_mx(padded, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    return scale.view(torch.uint8), codes[:, : x.shape[1]]


def torchao_values(x):
    """What those stand for, in FP64."""
    scale, codes = torchao_codes(x.float())
    return codes.double() * (2.0 ** (scale.double() - 127)).repeat_interleave(32, 1)[:, : x.shape[1]]


class Mxfp8Recipe(Recipe):
    """The same for `mxfp8`, on torchao: every operand has blocks of 32 along its GEMM's sum."""

    def __init__(self):
        self.rows = self.blocks = torchao_values
        self.columns = self.dgrad_blocks = lambda x: torchao_values(x.T).T
