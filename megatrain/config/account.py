"""Parameters, bytes and FLOPs of each unit of the model.

A unit is the smallest thing that a pipeline stage can hold. In order they are: the embedding, each trunk block,
the final norm with the head, and each MTP depth.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from megatrain.schema.model import ModelConfig
from megatrain.spec.layers.engram import EngramSpec


class Weight(NamedTuple):
    rows: int
    columns: int = 1
    cut: Literal["rows", "columns", "experts", "table"] | None = None
    """How tensor or expert parallelism divides it. An Engram table is divided among all ranks of its stage."""
    low_precision: bool = True
    """Whether products use a copy in the recipe's format. Norms and the router stay in FP32."""

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Unit:
    name: str
    weights: tuple[Weight, ...] = ()
    """Not counting the embedding and head, which units share."""
    active_parameters: int = 0
    """The part of `parameters` that one token uses."""
    flops: float = 0
    """One token's forward pass: 2 for each multiply-add of a product, with attention counted causally."""
    attention_flops: float = 0
    """The part of `flops` that involves no weights."""
    attention: Literal["dense", "sparse", "linear"] | None = None
    mlp: Literal["dense", "moe"] | None = None
    """Both are None if the unit has no block."""
    recalled: int = 0
    """Values that a token reads from its Engram table."""
    cache_width: int = 0
    """Values that generation keeps for each token."""
    state_size: int = 0
    """FP32 values that it keeps for a request, however long."""
    embeds: bool = False
    predicts: bool = False

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def expert_parameters(self) -> int:
        return sum(weight.size for weight in self.weights if weight.cut == "experts")

    def cache_bytes(self, tokens: int, bits: float) -> float:
        return self.cache_width * tokens * bits / 8 + 4 * self.state_size


def _norms(*widths: int) -> list[Weight]:
    return [Weight(width, low_precision=False) for width in widths if width]


def _latent_attention(model: ModelConfig, seq_len: int, sparse: bool) -> tuple[list[Weight], float]:
    """Its weights, and the FLOPs of one token's scores and sums."""
    d, heads, q_rank, kv_rank = model.hidden_size, model.num_attention_heads, model.q_lora_rank or 0, model.kv_lora_rank
    weights = [
        Weight(q_rank + kv_rank + model.qk_rope_head_dim, d),
        Weight(heads * model.qk_head_dim, q_rank or d, "rows"),
        Weight(heads * (model.qk_nope_head_dim + model.v_head_dim), kv_rank, "rows"),
        Weight(d, heads * model.v_head_dim, "columns"),
        *_norms(q_rank, kv_rank),
    ]
    if not sparse:
        return weights, heads * (model.qk_head_dim + model.v_head_dim) * (seq_len + 1)
    size, index_heads, top = model.index_head_dim, model.index_n_heads, min(model.index_topk or 0, seq_len)
    weights += [Weight(index_heads * size, q_rank), Weight(size, d), Weight(index_heads, d), *_norms(size, size)]
    selected = top - top * (top - 1) / 2 / seq_len  # on average; they are read in the latent space
    return weights, index_heads * size * (seq_len + 1) + 2 * heads * (2 * kv_rank + model.qk_rope_head_dim) * selected


def _delta_attention(model: ModelConfig) -> tuple[list[Weight], float]:
    d, heads, size = model.hidden_size, model.linear_num_heads, model.linear_head_dim
    weights = [
        Weight(2 * size + heads, d),
        Weight(3 * heads * size, d, "rows"),
        *[Weight(heads * size, size, "rows")] * 2,
        Weight(d, heads * size, "columns"),
        Weight(3 * heads * size, model.linear_conv_kernel_dim, low_precision=False),
        *_norms(heads * size, heads, size),
    ]
    return weights, 6 * heads * size * size  # the state is read by the key, written, and read by the query


def _mlp(model: ModelConfig, moe: bool) -> list[Weight]:
    d, experts, inner = model.hidden_size, model.n_routed_experts, model.moe_intermediate_size
    if not moe:
        return [Weight(2 * model.intermediate_size, d, "rows"), Weight(d, model.intermediate_size, "columns")]
    shared = model.n_shared_experts * inner
    routed = [Weight(experts * 2 * inner, d, "experts"), Weight(experts * d, inner, "experts")]
    router = Weight(experts, d, low_precision=False)
    return [router, *routed, *[Weight(2 * shared, d), Weight(d, shared)] * (shared > 0)]


def _block(model: ModelConfig, index: int, seq_len: int) -> Unit:
    d, kind, depth = model.hidden_size, model.attention_of(index), model.depth_of(index)
    linear, recalled = kind == "linear", 0
    weights, scores = _delta_attention(model) if linear else _latent_attention(model, seq_len, kind == "sparse")
    weights += _mlp(model, model.is_moe(index)) + _norms(d, d)
    chained = depth > 0 and model.mtp_style == "chain"
    weights += [Weight(d, 2 * d), *_norms(d, d)] * chained + _norms(d) * (depth > 0)
    if index in model.engram_layers:
        primes = EngramSpec(model, index).primes
        recalled = len(primes) * model.engram_head_dim
        weights += [Weight(sum(primes), model.engram_head_dim, "table", low_precision=False), Weight(2 * d, recalled)]
        weights += [Weight(d, 4, low_precision=False), *_norms(d, d, d)]
    used = [
        weight.size // model.n_routed_experts * model.num_experts_per_tok if weight.cut == "experts" else weight.size
        for weight in weights
        if weight.cut != "table"
    ]
    vectors = sum(weight.size for weight in weights if weight.columns == 1 and not weight.low_precision)
    channels = model.linear_num_heads * model.linear_head_dim
    cached = model.kv_lora_rank + model.qk_rope_head_dim + model.index_head_dim * (kind == "sparse")
    return Unit(
        f"mtp {depth}" if depth else f"block {index}",
        tuple(weights),
        active_parameters=sum(used) + recalled,
        flops=2 * (sum(used) - vectors) + scores + 2 * d * model.vocab * (depth > 0),
        attention_flops=scores,
        attention=kind,
        mlp="moe" if model.is_moe(index) else "dense",
        recalled=recalled,
        cache_width=0 if linear else cached,
        state_size=channels * (model.linear_head_dim + 3 * (model.linear_conv_kernel_dim - 1)) * linear,
        embeds=chained,
        predicts=depth > 0,
    )


@lru_cache
def units(model: ModelConfig, seq_len: int) -> tuple[Unit, ...]:
    blocks, d = [_block(model, index, seq_len) for index in range(model.n_blocks)], model.hidden_size
    head = Unit("head", tuple(_norms(d)), d, 2 * d * model.vocab, predicts=True)
    return Unit("embedding", embeds=True), *blocks[: model.num_hidden_layers], head, *blocks[model.num_hidden_layers :]


def table(model: ModelConfig) -> Weight:
    """The embedding, or the head."""
    return Weight(model.vocab, model.hidden_size, "rows")


def count_parameters(model: ModelConfig, active: bool = False, mtp: bool = False) -> int:
    counted = units(model, 1)[: None if mtp else model.num_hidden_layers + 2]
    tables = (1 if model.tie_word_embeddings else 2) * table(model).size
    return tables + sum(unit.active_parameters if active else unit.parameters for unit in counted)


def training_flops(model: ModelConfig, seq_len: int) -> float:
    """For one token, forward and backward, without recomputation."""
    return 3 * sum(unit.flops for unit in units(model, seq_len))
