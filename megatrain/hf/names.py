"""Which published tensors each of ours is made of. Ours are always those, stacked along rows."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

from megatrain.config import ModelConfig
from megatrain.hf.config import KIMI, V2
from megatrain.model import Model
from megatrain.model.pieces import whole_pieces
from megatrain.precision import Precision
from megatrain.schema.precision import PrecisionConfig
from megatrain.spec.sizes import TILE

FP8, FP4, FP4_BLOCK = "F8_E4M3", "I8", 32
# What follows the name of a matrix in the name of its scales. For FP4 scales, vLLM reads only the second.
SCALES, VLLM_FP4_SCALES = "_scale_inv", "_scale"
BIAS = "e_score_correction_bias"


class PublishedTensor(NamedTuple):
    name: str  # as published
    row: int  # its first row in our tensor
    shape: tuple[int, ...]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Kimi gives these two some dimensions of size 1."""
        if self.name.endswith("conv1d.weight"):
            return self.shape[0], 1, self.shape[1]
        return (1, 1, *self.shape, 1) if self.name.endswith("A_log") else self.shape

    def layout(self, dtype: str, fp4_scales: str = SCALES) -> list[tuple[str, str, tuple[int, ...]]]:
        """The (name, dtype, shape) on disk of its values, and of their scales if they have any."""
        if dtype == FP8:
            blocks = tuple(math.ceil(size / TILE) for size in self.shape)
            return [(self.name, dtype, self.shape), (self.name + SCALES, "F32", blocks)]
        if dtype == FP4:
            codes, scales = ((self.shape[0], math.ceil(self.shape[1] / n)) for n in (2, FP4_BLOCK))
            return [(self.name, dtype, codes), (self.name + fp4_scales, "F8_E8M0", scales)]
        return [(self.name, dtype, self.stored_shape)]


def skeleton(config: ModelConfig) -> Model:
    with torch.device("meta"):
        return Model(config, Precision(PrecisionConfig(recipe="fp32"), torch.device("meta")))


def model_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    return {piece.name: piece.shape for piece in whole_pieces(model)}


@lru_cache(4)
def parts(name: str, shape: tuple[int, ...], config: ModelConfig, kind: str) -> list[PublishedTensor]:
    """Empty for DeepseekV2's router bias, which it does not have."""
    if name.endswith(BIAS) and kind == V2:
        return []
    published, block = name if name == "lm_head.weight" else f"model.{name}", name.split(".")[1]
    if kind == KIMI and block.isdigit() and config.is_moe(int(block)):
        published = published.replace(".mlp.", ".block_sparse_moe.")
    parent, _, layer = published.removesuffix(".weight").rpartition(".")
    rank, size, names = config.q_lora_rank or 0, config.linear_head_dim, None
    sizes = None  # equal, unless they are given
    if layer == "latent_proj" and config.layer_type_of(int(block)) == "linear_attention":
        names, sizes = ["f_a_proj", "g_a_proj", "b_proj"], [size, size, config.linear_num_heads]
    elif layer == "latent_proj":
        names, sizes = ["q_a_proj", "kv_a_proj_with_mqa"], [rank, shape[0] - rank]
    elif layer in ("qkv_proj", "conv_weight") and parent.endswith("self_attn"):
        names = [f"{each}_{'proj' if layer == 'qkv_proj' else 'conv1d'}" for each in "qkv"]
    elif layer == "q_proj" and rank:
        names = ["q_b_proj"]
    elif layer == "norm" and parent != "model":
        names = ["shared_head.norm"]
    elif parent.endswith(".experts"):
        gate, up, down = ("w1", "w3", "w2") if kind == KIMI else ("gate_proj", "up_proj", "down_proj")
        own = [down] if layer == "down_proj" else [gate, up]
        names = [f"{expert}.{each}" for expert in range(config.n_routed_experts) for each in own]
    elif layer == "gate_up_proj":
        names = ["gate_proj", "up_proj"]
    if names is None:
        return [PublishedTensor(published, 0, shape)]
    sizes = sizes or [shape[0] // len(names)] * len(names)
    places = zip(names, accumulate(sizes, initial=0), sizes, strict=False)
    return [PublishedTensor(f"{parent}.{each}.weight", row, (rows, *shape[1:])) for each, row, rows in places if rows]


def copies(config: ModelConfig) -> Iterator[tuple[str, str]]:
    """(published name, our name) of the embedding and head, which the published form repeats in each MTP layer.

    A tied head is written out as well, because vLLM never ties these models.
    """
    head = "embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
    if config.tie_word_embeddings:
        yield "lm_head.weight", head
    for block in range(config.num_hidden_layers, config.n_blocks):
        yield f"model.layers.{block}.embed_tokens.weight", "embed_tokens.weight"
        yield f"model.layers.{block}.shared_head.head.weight", head


def placeholders(config: ModelConfig, kind: str) -> Iterator[PublishedTensor]:
    """For a model without shared experts, transformers builds one of width 0."""
    mlp = "block_sparse_moe" if kind == KIMI else "mlp"
    for block in range(config.first_k_dense_replace, 0 if config.n_shared_experts else config.n_blocks):
        prefix, d = f"model.layers.{block}.{mlp}.shared_experts", config.hidden_size
        for layer, shape in (("gate_proj", (0, d)), ("up_proj", (0, d)), ("down_proj", (d, 0))):
            yield PublishedTensor(f"{prefix}.{layer}.weight", 0, shape)
