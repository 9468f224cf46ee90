"""From the outputs of latent attention's projections to the heads that the attention kernel reads.

A head's query and key each have `nope_dim` plain channels and then `rope_dim` rotary ones. The up-projection of the
key-value latent gives each head its plain key and its value, and all heads share one rotary key.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.kernels.definitions.linear import LinearDefinitions
from megatrain.kernels.rotation import Rotation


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
