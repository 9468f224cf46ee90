"""The optimizer of a run: AdamW for everything, or Muon for the hidden matrices and AdamW for the rest.

It clips the gradient by its global norm, and can skip a step. Both are decided on the device, so the host never waits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatrain.model.pieces import Piece
from megatrain.optim.adamw import AdamW
from megatrain.optim.muon import Muon
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.shards import Shard
from megatrain.parallel.world import World
from megatrain.schema.training import OptimizerConfig
from megatrain.spec.muon import muon_rows
from megatrain.spec.parameters import ParameterSpec


class Optimizer:
    """Holds the state for this rank's shards. All ranks create one together. `dtype` is that of the activations."""

    def __init__(
        self,
        config: OptimizerConfig,
        parameters: Mapping[str, ParameterSpec],
        shards: Sequence[Shard],
        world: World,
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> None:
        self.config, self.parameters = config, parameters
        for_muon, for_adamw = self._divide(shards)
        self.adamw = AdamW(config, parameters, for_adamw, world.device)
        self.muon = None
        if config.name == "muon":
            self.muon = Muon(config, parameters, for_muon, world, mesh.whole_stage(), dtype)
        self.steps = self.adamw.steps
        """Updates so far. Skipped steps do not count."""

    def _muon_rows(self, shard: Shard) -> int:
        return muon_rows(self.parameters[shard.name], self.config)

    def _divide(self, shards: Sequence[Shard]) -> tuple[list[Shard], list[Shard]]:
        """Muon's and AdamW's parts of the trainable shards. Each value is in exactly one of them."""
        for_muon, for_adamw = [], []
        for shard in (shard for shard in shards if shard.trainable):
            rows = self._muon_rows(shard)
            if rows == 0:
                for_adamw.append(shard)
            elif rows == shard.placement.shape[0]:
                for_muon.append(shard)
            else:
                above, below = shard.split_at(rows)
                for_muon.append(above)
                for_adamw.append(below)
        return for_muon, for_adamw

    def pieces(self, shard: Shard) -> Iterator[Piece]:
        """Views of a shard's state, under their names in a checkpoint.

        Where the two optimizers share a tensor, each one's state counts as a whole tensor of just its own rows.
        """
        for_muon, for_adamw = self._divide([shard])
        rows, *columns = shard.placement.shape
        boundary = self._muon_rows(shard)
        for part in for_adamw:
            for piece in self.adamw.pieces(part):
                yield replace(piece, shape=(rows - boundary, *columns), row=piece.row - boundary)
        for part in for_muon:
            assert self.muon is not None
            for piece in self.muon.pieces(part):
                yield replace(piece, shape=(boundary, *columns))

    def step(self, shards: Sequence[Shard], lr: Tensor, grad_norm: Tensor, skip: Tensor) -> None:
        """Clips the gradients to `optimizer.clip_norm`, and updates. If the boolean `skip` is set, nothing changes."""
        clip_norm = self.config.clip_norm
        grad_divisor = (grad_norm / clip_norm).clamp(min=1).float() if clip_norm else None
        for_muon, for_adamw = self._divide(shards)
        self.adamw.step(for_adamw, lr, grad_divisor, skip)
        if self.muon is not None:
            self.muon.step(for_muon, lr, grad_divisor, skip)
