"""`train.compile`: runs each block through `torch.compile`.

Collectives stay eager, as do the layers whose specs ask for it, and experts that have a device mesh of their own.
Under context parallelism, so do all layers that mix tokens.
"""

from typing import Any

import torch
from torch import nn

from megatrain.kernels.torch_private import compile_each_shape
from megatrain.model import Model
from megatrain.model.block import Block
from megatrain.parallel.mesh import Mesh


def compile_blocks(model: Model, mesh: Mesh) -> None:
    if mesh.tp.size > 1:
        _keep_eager(model.sequence_parallel, "gather", "scatter")
    for _, block in model.blocks():
        mixers = block.layers[:-1] if mesh.cp.size > 1 else []
        eager: list[nn.Module] = [layer for layer in block.layers if not layer.spec.compiles or layer in mixers]
        has_experts = any(parameter.experts for parameter in block.spec.parameters)
        if has_experts and mesh.tp.size * mesh.ep.size > 1:
            eager.append(block.mlp)
        if has_experts and block.mlp in eager:
            _keep_eager(block, "experts", "mlp_output")
        for layer in eager:
            _keep_eager(layer, "forward")
        _compile(block, model, [child for child in block.children() if child not in eager])


def _keep_eager(owner: Any, *methods: str) -> None:
    for name in methods:
        setattr(owner, name, torch.compiler.disable(getattr(owner, name)))


def _compile(block: Block, model: Model, compiled_children: list[nn.Module]) -> None:
    def quantise_weights(*_: Any) -> None:
        """A graph cannot fill the cache of quantised weights, so that is done before it runs."""
        for child in compiled_children:
            model.precision.pin(child)

    # Left to itself, Inductor skips the roundings to BF16 inside a fused kernel, and so changes a run's numbers.
    compiled = compile_each_shape(block.compute, options={"emulate_precision_casts": True})
    block.compute = compiled  # type: ignore[method-assign]
    block.register_forward_pre_hook(quantise_weights)
