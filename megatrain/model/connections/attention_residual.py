"""Kimi K3's attention residuals: a layer's input is a softmax-weighted mean of the sums that earlier layers left.

The blocks form groups. The layers of a group add their outputs to one running sum, which is kept unchanged once the
next group starts; the embedding is the first kept sum. Each site has one learned query, and scores every sum v, the
running one too, by query·RMSNorm(v).
"""

import torch
from torch import Tensor

from megatrain.kernels.streams import pool_streams
from megatrain.model.builder import Builder
from megatrain.model.connection import Connection, Reading
from megatrain.model.residual import add_updates
from megatrain.spec.connections.attention_residual import AttentionResidualSpec


class AttentionResidual(Connection):
    def __init__(self, spec: AttentionResidualSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.starts_group, self.eps = spec.starts_group, build.norm_eps
        self.proj, self.norm = build.tensor("proj"), build.tensor("norm")

    def forward(self, hidden: Tensor, kept: Tensor | None) -> Reading:
        x, hidden, kept = pool_streams(self.precision.plain_kernels, hidden, kept, self.proj * self.norm, self.eps)
        if self.starts_group:
            return Reading(x, None, hidden if kept is None else torch.cat([kept, hidden], 1))
        return Reading(x, hidden, kept)

    def write(self, reading: Reading, updates: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        if reading.hidden is None:
            (update,) = updates  # attention's
            return update, None
        return add_updates(self.precision.plain_kernels, reading.hidden, updates)
