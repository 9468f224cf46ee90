"""The lightning indexer, which scores keys cheaply so that attention can read only the best."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from megatrain.config import ModelConfig
from megatrain.model.context import Context
from megatrain.precision import Linear, Precision
from megatrain.quant import mxfp4, quantize


class Indexer(nn.Module):
    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        super().__init__()
        self.heads, self.head_dim, self.rope_dim = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim
        self.precision = precision
        self.wq_b = Linear(config.q_lora_rank or 0, self.heads * self.head_dim, precision)
        self.wk = Linear(config.hidden_size, self.head_dim, precision)
        self.k_norm = nn.LayerNorm(self.head_dim, eps=1e-6)
        self.weights_proj = Linear(config.hidden_size, self.heads, precision, protected=True)

    def forward(self, x: Tensor, q_latent: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """From normed inputs: queries [T, H, D], keys [T, D], and FP32 head weights [T, H] that hold the 1/√(H·D)."""
        q = self.wq_b(q_latent).view(*context.shape, self.heads, -1)
        key = self.k_norm(self.wk(x).float()).to(q.dtype).view(*context.shape, 1, -1)
        both = torch.cat([q, key], 2)
        rotate = replace(context.rotate, interleaved=False)  # unlike latent attention, it pairs the two halves
        both = torch.cat([*rotate(both[..., : self.rope_dim]), both[..., self.rope_dim :]], -1).flatten(0, 1)
        if self.precision.fp4_indexer:
            both = _through_fp4(hadamard(both.float())).to(q.dtype)
        return both[:, :-1], both[:, -1], self.weights_proj(x).float() * (self.heads * self.head_dim) ** -0.5


def hadamard(x: Tensor) -> Tensor:
    """An orthonormal rotation of the last dimension. It keeps every q·k, and spreads outliers over the channels."""
    size = x.shape[-1]
    for level in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * size**-0.5


def _through_fp4(x: Tensor) -> Tensor:
    """MXFP4's values, with a straight-through gradient."""
    rounded = quantize(x.detach().flatten(0, -2), "e2m1", mxfp4.BLOCK).dequantize().view(x.shape)
    return rounded + (x - x.detach())
