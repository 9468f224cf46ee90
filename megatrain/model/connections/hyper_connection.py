"""DeepSeek-V4's manifold-constrained hyper-connections (mHC): n residual streams X in place of one.

A projection of all the streams gives each token three sorts of gate. `pre` weights the streams in the layer's input,
`post` weights the layer's output in each stream, and the doubly stochastic matrix C mixes the streams:

    X ← Cᵀ·X + post ⊗ layer(pre·X)

The first block starts every stream as a copy of the embedding. Before the head there is only a `pre`.
"""

import torch
from torch import Tensor

from megatrain.kernels.streams import GateRule, add_to_streams, gate_streams
from megatrain.model.builder import Builder
from megatrain.model.connection import Connection, Reading
from megatrain.precision.fused import quantize_gradient_once
from megatrain.spec.connections.hyper_connection import HyperConnectionSpec


class HyperConnection(Connection):
    def __init__(self, spec: HyperConnectionSpec, build: Builder) -> None:
        super().__init__(spec, build)
        self.rule = GateRule(spec.streams, spec.keys.hc_sinkhorn_iters, spec.keys.hc_eps, build.norm_eps)
        self.copies, self.names = spec.streams // spec.state.streams, spec.names
        for name in self.names:
            setattr(self, name, build.tensor(name))

    def forward(self, hidden: Tensor, kept: Tensor | None) -> Reading:
        if self.copies > 1:
            hidden = hidden.repeat(1, self.copies)
        weight, base, scale = [getattr(self, name) for name in self.names]
        x, mixed, post = gate_streams(self.precision.plain_kernels, hidden, weight, base, scale, self.rule)
        return Reading(x, mixed, gates=post)

    def write(self, reading: Reading, updates: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        assert reading.hidden is not None and reading.gates is not None
        if len(updates) > 1 and not torch.compiler.is_compiling():
            quantize_gradient_once(*updates)  # the shared experts' output, and the routed ones'
        return add_to_streams(self.precision.plain_kernels, reading.hidden, reading.gates, *updates)
