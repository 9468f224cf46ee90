"""Rotary embeddings in the one form that transformers, vLLM and SGLang all compute as we do."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatrain.config import ModelConfig

Read = Callable[[str, range], Tensor]


def interleaved_order(name: str, rows: int, config: ModelConfig) -> Tensor | None:
    """For a matrix that makes rotary channels in two halves, the order of its rows that puts each pair side by side."""
    layer = name.removesuffix(".weight").partition(".self_attn.")[2]
    if layer not in ("q_proj", "latent_proj") or config.layer_type_of(int(name.split(".")[1])) == "linear_attention":
        return None
    # The rotary channels end each head's query, and end the latent projection.
    order, width = (
        torch.arange(rows).view(-1, config.qk_head_dim if layer == "q_proj" else rows),
        config.qk_rope_head_dim,
    )
    pairs = order[:, -width:].unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
    return torch.cat([order[:, :-width], pairs], 1).flatten()


def read_interleaved(read: Read, shapes: dict[str, tuple[int, ...]], config: ModelConfig) -> Read:
    """Reads a model with `rope_interleave: false` as the same function with `true`, which is all that vLLM computes."""

    def permuted(name: str, rows: range) -> Tensor:
        if (order := interleaved_order(name, shapes[name][0], config)) is None:
            return read(name, rows)
        wanted = order[rows.start : rows.stop]
        first = int(wanted.min())
        return read(name, range(first, int(wanted.max()) + 1))[wanted - first]

    return permuted
