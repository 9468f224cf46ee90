"""QK-clip, from Kimi K2: after each update, it scales back the weights of heads whose attention logits are too large.

Let S be a head's largest input to the softmax over the step's whole batch, and τ be `optimizer.qk_clip`. With
γ = τ / max(S, τ), the head's rows are multiplied so that its logits become γ times what they were. Its parameters'
specs say which rows take which power of γ. The optimizer's state stays as it is.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatrain.model import Model
from megatrain.model.layer import Layer
from megatrain.parallel.shards import Shard
from megatrain.parallel.world import World
from megatrain.spec.layer import LayerSpec


class QKClip:
    """Has the attention layers record their largest logits, and clips by them."""

    def __init__(self, threshold: float, model: Model, world: World) -> None:
        self.threshold, self.world = threshold, world
        self.layers = [layer for layer in model.block_layers() if layer.spec.clipped_heads]
        most_heads = max(layer.clipped_heads for layer in model.spec.layers)
        self.largest = torch.full((model.config.n_blocks, most_heads), -torch.inf, device=world.device)
        """Each block's and head's largest logit in the last step, over all ranks. It is −inf where there is no head."""
        self.exponents: dict[str, tuple[int, int, Tensor]] = {}
        """By the name of a tensor: its block, its number of heads, and the power of γ for each row of one head."""
        for layer in self.layers:
            spec = layer.spec
            layer.largest_logits = self._own_heads(layer).clone()
            for name, by_row in _exponents(spec).items():
                exponents = torch.tensor(by_row, device=world.device)
                self.exponents[f"layers.{spec.block}.{spec.path}.{name}"] = spec.block, spec.clipped_heads, exponents

    def _own_heads(self, layer: Layer) -> Tensor:
        return layer.sequence_parallel.own(self.largest[layer.spec.block, : layer.spec.clipped_heads])

    def step(self, shards: Sequence[Shard], skip: Tensor) -> None:
        """All ranks call this together, after the update. If the boolean `skip` is set, no weight changes."""
        self.largest.fill_(-torch.inf)
        for layer in self.layers:
            assert layer.largest_logits is not None
            self._own_heads(layer).copy_(layer.largest_logits)
            layer.largest_logits.fill_(-torch.inf)
        if self.world.size > 1:  # or the copies of a weight would part
            dist.all_reduce(self.largest, dist.ReduceOp.MAX)
        factors = torch.where((self.largest > self.threshold) & ~skip, self.threshold / self.largest, 1.0)
        for shard in shards:
            if shard.trainable and shard.name in self.exponents:
                block, heads, exponents = self.exponents[shard.name]
                by_row = (factors[block, :heads, None] ** exponents).flatten()
                by_row = F.pad(by_row, (0, shard.placement.shape[0] - len(by_row)), value=1.0)
                for piece in shard.pieces():
                    piece.data.mul_(by_row[piece.row : piece.row + len(piece.data), None])


def _exponents(layer: LayerSpec) -> dict[str, list[float]]:
    """For each of a layer's tensors that the clip scales, the power of γ for each row of one head.

    The heads fill the tensor, or else its first logical matrix, and the other rows stay as they are.
    """
    found = {}
    for parameter in layer.parameters():
        by_row = [part.clip_exponent for part in parameter.head_parts for _ in range(part.rows)]
        if not any(by_row):
            continue
        _, first_matrix = next(parameter.logical_matrices())
        if len(by_row) * layer.clipped_heads not in (parameter.rows, len(first_matrix)):
            raise TypeError(f"the `head_parts` of {parameter.name} do not divide it into {layer.clipped_heads} heads")
        found[parameter.name] = by_row
    if not found:
        raise TypeError(f"{type(layer).__name__} has `clipped_heads`, but none of its `head_parts` has a clip exponent")
    return found
