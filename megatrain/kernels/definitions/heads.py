"""From the outputs of attention's projections to the heads that the attention kernel reads, in two forms.

`assemble_heads` is for latent attention. A head's query and key each have `nope_dim` plain channels and then `rope_dim`
rotary ones. The up-projection of the key-value latent gives each head its plain key and its value, and all heads share
one rotary key.

`split_heads` is for one projection that makes H heads of queries, then G of keys and G of values, all of D channels.
A head's first channels are the rotary ones, and their two halves are paired.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.rotation import Rotation


class HeadNorm(NamedTuple):
    """An RMSNorm of the queries and the keys, of each head by itself unless `mean_squares` is given."""

    gain: Tensor
    """[H + G, D] in FP32."""
    eps: float
    mean_squares: Tensor | None = None
    """[T, 2] in FP32, for a norm over all heads: the mean square of a token's queries, and that of its keys."""
    mean_products: Tensor | None = None
    """[T, 2], for its backward: the same means of the norm's output times the output's gradient."""


class HeadDefinitions(LinearDefinitions):
    """Both passes of `assemble_heads` change the queries in place, since only their rotary third has to move."""

    def assemble_heads(
        self, q: Tensor, kv: Tensor, k_rope: Tensor, rotation: Rotation, v_width: int
    ) -> tuple[Tensor, Tensor]:
        """Rotates the contiguous q [T, H, nope_dim + rope_dim] in place, and returns the keys and the values.

        They come from kv [T, H, nope_dim + v_dim] and k_rope [T, rope_dim]. The keys are shaped like q, and the values
        [T, H, v_width], with zeros after `v_dim`. Neither is a view, which would keep all of kv alive until backward.
        """
        nope_dim = q.shape[2] - k_rope.shape[1]
        q_rope = q[..., nope_dim:]
        rotation.write(q_rope, q_rope)
        shared_key = k_rope.new_empty(k_rope.shape[0], 1, k_rope.shape[1])
        rotation.write(shared_key, k_rope.unsqueeze(1))
        k, v = torch.cat([kv[..., :nope_dim], shared_key.expand_as(q_rope)], 2), kv[..., nope_dim:]
        padding = v_width - v.shape[2]
        return k, F.pad(v, (0, padding)) if padding else v.clone(memory_format=torch.contiguous_format)

    def assemble_heads_backward(
        self, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, rotation: Rotation, v_dim: int
    ) -> tuple[Tensor, Tensor]:
        """Turns the contiguous `q_grad` into that of the unrotated q, and returns the gradients of kv and of k_rope."""
        rope_dim = 2 * rotation.cos.shape[2]
        nope_dim = q_grad.shape[2] - rope_dim
        q_rope_grad = q_grad[..., nope_dim:]
        rotation.write_gradient(q_rope_grad, q_rope_grad)
        k_rope_grad = k_grad.new_empty(k_grad.shape[0], rope_dim)
        rotation.write_gradient(k_rope_grad.unsqueeze(1), k_grad[..., nope_dim:].float().sum(1, keepdim=True))
        return torch.cat([k_grad[..., :nope_dim], v_grad[..., :v_dim]], 2), k_rope_grad

    def split_heads(
        self, qkv: Tensor, heads: int, rotation: Rotation, bias: Tensor | None, norm: HeadNorm | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [T, H, D], keys and values [T, G, D] from qkv [T, H + 2G, D], none of them a view of it.

        In FP32, it adds `bias` [H + 2G, D], and then normalises and rotates the queries and the keys.
        """
        groups, rotated = (qkv.shape[1] - heads) // 2, 2 * rotation.cos.shape[2]
        qk, v = _biased(qkv, bias).split([heads + groups, groups], 1)
        if norm is not None:
            qk = qk * _inverse_rms(qk, heads, norm) * norm.gain
        qk = torch.cat([*rotation(qk[..., :rotated]), qk[..., rotated:]], 2)
        parts = qk[:, :heads], qk[:, heads:], v
        q, k, v = (x.to(qkv.dtype, copy=True, memory_format=torch.contiguous_format) for x in parts)
        return q, k, v

    def split_heads_backward(
        self,
        grads: tuple[Tensor, Tensor, Tensor],
        qkv: Tensor | None,
        rotation: Rotation,
        bias: Tensor | None,
        norm: HeadNorm | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """From the gradients of q, k and v, those of qkv, of the bias and of the gain. Only a norm needs `qkv`."""
        heads, rotated, gain_grad = grads[0].shape[1], 2 * rotation.cos.shape[2], None
        grad = torch.cat(grads, 1).float()
        qk_grad = grad[:, : heads + grads[1].shape[1]]
        rotation.write_gradient(qk_grad[..., :rotated], qk_grad[..., :rotated])
        if norm is not None:
            assert qkv is not None
            qk = _biased(qkv, bias)[:, : qk_grad.shape[1]]
            inverse_rms = _inverse_rms(qk, heads, norm)
            unit = qk * inverse_rms
            gain_grad, unit_grad = (qk_grad * unit).sum(0), qk_grad * norm.gain
            qk_grad.copy_((unit_grad - unit * _means(unit_grad * unit, heads, norm.mean_products)) * inverse_rms)
        return grad.to(grads[0].dtype), None if bias is None else grad.sum(0), gain_grad


def _biased(qkv: Tensor, bias: Tensor | None) -> Tensor:
    return qkv.float() if bias is None else qkv.float() + bias


def _inverse_rms(qk: Tensor, heads: int, norm: HeadNorm) -> Tensor:
    return (_means(qk.square(), heads, norm.mean_squares) + norm.eps).rsqrt()


def _means(x: Tensor, heads: int, given: Tensor | None) -> Tensor:
    """[T, H + G, 1]: the mean of each head of x, or else the `given` mean of all queries or of all keys."""
    if given is None:
        return x.mean(2, keepdim=True)
    return torch.cat([given[:, :1].expand(-1, heads), given[:, 1:].expand(-1, x.shape[1] - heads)], 1).unsqueeze(2)
