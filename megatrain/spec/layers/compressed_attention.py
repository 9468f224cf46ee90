"""The specs of DeepSeek-V4's attention: a sliding window of tokens, and compressed entries for all that came before.

One vector for each token is both key and value for all heads. A layer reads the last `sliding_window` of them. Most
layers also pool each group of tokens into one *entry*: heavily compressed attention (HCA) reads all entries of large
groups, and compressed sparse attention (CSA) those of small groups that a lightning indexer selects.

Under tensor parallelism a rank projects its own tokens, gathers the narrow results, and runs its groups of heads on all
tokens. The compressors and the indexer are whole on each rank.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from megatrain.schema.config import Config
from megatrain.schema.fields import Size, nearest_divisor
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import FULL_ATTENTION, ModelConfig, RopeParameters
from megatrain.spec.costs import FP32_BYTES, NO_FOOTPRINT, ContextTraffic, Footprint, Workload
from megatrain.spec.layer import Collective, LayerCases, LayerSpec
from megatrain.spec.layers.sparse_attention import SPARSE_RUN_ON_CPU, SPARSE_RUN_ON_GPU, IndexedAttentionSpec
from megatrain.spec.parameters import (
    SCALARS,
    ComputeFormat,
    Constant,
    Cut,
    Exported,
    HeadPart,
    ParameterSpec,
    linear_weight,
    norm_weight,
)

MOST_LISTED = 1 << 27
"""Queries attend in runs, if the lists of the entries that they read would have more items than this."""


class CompressionKeys(LayerKeys):
    extends = ModelConfig

    sliding_window: Size = 128
    """DeepSeek-V4's attention: the latest tokens that a query reads uncompressed, its own included."""
    compress_rate_csa: Size = 4
    """Tokens for each entry in `compressed_sparse_attention`."""
    compress_rate_hca: Size = 128
    """Tokens for each entry in `heavily_compressed_attention`."""
    compress_rope_theta: Annotated[float, Field(gt=1)] = 160000.0
    """`rope_theta` of those two kinds of layer. Only they use YaRN, and `sliding_attention` does not."""
    o_groups: Size = 2
    """Groups of heads, each of which is projected by itself before the output projection."""
    o_lora_rank: Size = 128
    """Width to which each of those groups is projected."""


class SlidingAttentionSpec(LayerSpec):
    """The window alone. The subclasses add entries."""

    module = "megatrain.model.layers.compressed_attention:CompressedAttention"
    layer_type = mtp_layer_type = "sliding_attention"
    config_keys: ClassVar[tuple[type[LayerKeys], ...]] = (CompressionKeys,)
    compiles = False
    recomputed_projections = ("q_b_proj",)

    rate = 0
    """Tokens for each entry, or 0 if the layer has no entries."""
    pooled_groups = 1
    """The groups of tokens that an entry pools: its own, and perhaps the one before."""

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        self.keys = CompressionKeys.of(model)
        self.head_dim, self.q_rank = model.head_dim or model.qk_head_dim, model.q_lora_rank or 0

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        if not any(cls.is_in(model, block) for block in range(model.n_blocks)):
            return
        kind, heads, groups = cls.layer_type, model.num_attention_heads, CompressionKeys.of(model).o_groups
        head_dim, rope = model.head_dim or model.qk_head_dim, model.rope_parameters
        if any(model.layer_type_of(block) == FULL_ATTENTION for block in range(model.n_blocks)):
            raise ValueError(
                f"{kind} cannot share a model with {FULL_ATTENTION}, whose heads and RoPE have the same keys; "
                f"leave that out of layer_types, and end them with {kind} for the MTP blocks to follow"
            )
        if not model.q_lora_rank:
            raise ValueError(f"{kind} projects its queries from a latent; try model.q_lora_rank=128")
        if heads % groups:
            raise ValueError(
                f"o_groups={groups} does not divide num_attention_heads={heads}; "
                f"try model.o_groups={nearest_divisor(heads, groups)}"
            )
        if head_dim % 2 or head_dim < model.qk_rope_head_dim:
            raise ValueError(
                f"{kind} needs an even head_dim of at least qk_rope_head_dim={model.qk_rope_head_dim}, not {head_dim}"
            )
        if model.mla_use_nope or not model.rope_interleave:
            raise ValueError(f"{kind} always rotates adjacent channels; leave out mla_use_nope and rope_interleave")
        if rope.mscale or rope.mscale_all_dim:
            raise ValueError(f"{kind} uses YaRN without a temperature; leave out mscale and mscale_all_dim")

    @property
    def rope(self) -> RopeParameters:
        """Of this layer's queries, keys and entries."""
        given = self.model.rope_parameters
        if not self.rate:
            return RopeParameters(rope_theta=given.rope_theta)
        return given.replace(rope_theta=self.keys.compress_rope_theta)

    def parameters(self) -> Sequence[ParameterSpec]:
        width, heads, normal = self.model.hidden_size, self.model.num_attention_heads, self.normal
        groups, rank, size = self.keys.o_groups, self.keys.o_lora_rank, self.head_dim
        q_side = "the queries (num_attention_heads × head_dim)"
        o_side = "the projected groups of heads (o_groups × o_lora_rank)"
        q_b_proj = linear_weight("q_b_proj", self.q_rank, heads * size, normal, Cut.COLUMN_PARALLEL, q_side)
        o_a_proj = linear_weight("o_a_proj", heads // groups * size, groups * rank, normal, Cut.COLUMN_PARALLEL, o_side)
        return [
            ParameterSpec("sinks", (heads,), Constant(0), SCALARS, exported=Exported.FP32),
            linear_weight("latent_proj", width, {"q_a_proj": self.q_rank, "kv_proj": size}, normal),
            norm_weight("q_a_norm", self.q_rank),
            replace(q_b_proj, head_parts=(HeadPart(size),)),
            norm_weight("kv_norm", size),
            replace(o_a_proj, unpublished_parts=(rank,) * groups),
            linear_weight("o_b_proj", groups * rank, width, normal, Cut.ROW_PARALLEL, o_side),
            *(self.compressor_parameters(size) if self.rate else ()),
        ]

    def compressor_parameters(self, size: int) -> list[ParameterSpec]:
        """Of a compressor whose entries have this size. As in DeepSeek's release, it is never quantised."""
        width = self.pooled_groups * size
        outputs, unquantised = {"kv_proj": width, "gate_proj": width}, ComputeFormat.UNQUANTISED
        parameters = [
            ParameterSpec("position_bias", (self.rate, width), Constant(0), SCALARS, exported=Exported.FP32),
            linear_weight("kv_gate_proj", self.model.hidden_size, outputs, self.normal, compute=unquantised),
            norm_weight("kv_norm", size),
        ]
        return [parameter.under("compressor") for parameter in parameters]

    @property
    def entry_width(self) -> int:
        """The values that its compressors make of each group of tokens."""
        return self.head_dim if self.rate else 0

    @property
    def pooled_width(self) -> int:
        """The values and gates that its compressors take from each token."""
        return 2 * self.pooled_groups * self.entry_width

    def entries_read(self, length: int) -> int:
        """By the last of so many tokens."""
        return length // self.rate if self.rate else 0

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        gathered = ["latent_proj", "compressor.kv_gate_proj"] if self.rate else ["latent_proj"]
        return [*((path, Collective.GATHER_OUTPUT) for path in gathered), ("o_b_proj", Collective.SCATTER_OUTPUT)]

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        return {"model.o_groups": self.keys.o_groups}

    @property
    def chunk_multiple(self) -> int:
        return self.rate or 1

    @property
    def shortest_chunk(self) -> int:
        """The window before each chunk is gathered, which at this length is an eighth of the tokens."""
        return 8 * self.keys.sliding_window

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """A rank fetches the window and the unfinished groups before its chunks, and gathers all entries."""
        traffic = work.context_look_back(self.keys.sliding_window - 1, self.head_dim)
        if not self.rate:
            return traffic
        traffic = traffic.plus(work.context_look_back(self.pooled_groups * self.rate - 1, self.pooled_width))
        return traffic.plus(work.context_gather(work.tokens // self.rate * self.entry_width))

    def kernel_cases(self, tp: int) -> LayerCases:
        """The lists are those of a sequence of 8,192 tokens. Longer ones run the same kernels."""
        slots = self.keys.sliding_window + self.entries_read(8192)
        sizes = self.model.qk_rope_head_dim, self.model.num_attention_heads // tp, self.head_dim, self.head_dim, slots
        return LayerCases("megatrain.model.layers.compressed_attention:cases", (*sizes, True, *self.index_sizes))

    @property
    def index_sizes(self) -> tuple[int, int, int]:
        """The indexer's heads, their size and its k, which are 0 without one."""
        return 0, 0, 0

    def mixing_flops(self, seq_len: int) -> float:
        """A head spends 2 FLOPs on each channel of what it reads, as a key and again as a value."""
        tokens = _mean_count(seq_len, 1, min(self.keys.sliding_window, seq_len))
        entries = _mean_count(seq_len, self.rate, self.entries_read(seq_len))
        return 4 * self.model.num_attention_heads * self.head_dim * (tokens + entries)

    def decoding_flops(self, context: int) -> float:
        read = min(self.keys.sliding_window, context) + self.entries_read(context)
        return 4 * self.model.num_attention_heads * self.head_dim * read

    @property
    def cache_width(self) -> float:
        return self.entry_width / self.rate if self.rate else 0

    @property
    def state_size(self) -> int:
        """The window, and the tokens that are not pooled yet. They are BF16, so two count as one."""
        return (self.keys.sliding_window * self.head_dim + self.pooled_groups * self.rate * self.pooled_width) // 2

    def footprint(self, work: Workload) -> Footprint:
        model, tokens, value = self.model, work.tokens, work.value_bytes
        width, size, groups = model.hidden_size, self.head_dim, self.keys.o_groups // work.tp
        head_width, projected = model.num_attention_heads // work.tp * size, groups * self.keys.o_lora_rank
        entries = tokens * work.cp // self.rate if self.rate else 0
        listed = self.keys.sliding_window + self.entries_read(work.seq_len)

        latents = work.activations(work.own_tokens, width).then(work.linear(work.own_tokens, width, self.q_rank + size))
        if self.rate and work.quantized:  # the compressors keep the norm's output unquantised too
            latents = latents.then(work.activations(work.own_tokens, width))
        latents = latents.then(work.activations(tokens, self.q_rank + size))
        pooled = tokens * self.pooled_width * FP32_BYTES  # the values, and the softmax of the gates
        compressors = Footprint(pooled, 3 * pooled, 0)

        heads = tokens * head_width * value  # the queries, the output, or the gradient of either
        keys = (tokens + entries) * size * value
        lists = 4 * min(tokens * listed, MOST_LISTED)  # 32-bit rows
        kept_queries = 0 if work.recompute == "projections" else heads
        saved = kept_queries + heads + keys + lists
        q_operands = tokens * (self.q_rank + head_width) * work.operand_bytes
        # The kernels take a run of queries at a time, and hold the gradient of each row that the run reads.
        run = min(tokens, (2 * SPARSE_RUN_ON_GPU if work.gpu else SPARSE_RUN_ON_CPU) / (listed * size))
        scratch = run * (listed * (size + 2 * head_width / size) + 2 * head_width) * (work.widened_bytes or value)
        in_backward = 4 * heads + keys * (1 + FP32_BYTES / value) + lists + scratch
        attention = Footprint(saved, in_backward + work.widened(tokens, self.q_rank, head_width), q_operands)

        grouped = work.linear(tokens, head_width, projected)
        grouped = grouped._replace(peak=grouped.saved + 2 * heads)  # its input's gradient, in parts and joined
        total = NO_FOOTPRINT
        for part in latents, compressors, attention, grouped, work.linear(tokens, projected, width):
            total = total.then(part)
        return total

    def plan_notes(self, config: Config) -> Sequence[str]:
        return ["Compressed attention is given dense attention's rate, which overstates it, as it gathers its keys."]

    def cost_key(self) -> Hashable:
        return super().cost_key(), self.rate


class HeavilyCompressedAttentionSpec(SlidingAttentionSpec):
    layer_type = "heavily_compressed_attention"

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        self.rate = self.keys.compress_rate_hca


class CompressedSparseAttentionSpec(SlidingAttentionSpec):
    """Without `model.index_topk` it reads every entry, as DeepSeek-V4 did early in its training."""

    layer_type = "compressed_sparse_attention"
    pooled_groups = 2

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        self.rate = self.keys.compress_rate_csa


class IndexedCompressedAttentionSpec(IndexedAttentionSpec, CompressedSparseAttentionSpec):
    """With `model.index_topk`. The indexer's keys come from a narrower compressor of its own."""

    config_keys = (CompressionKeys, *IndexedAttentionSpec.config_keys)

    def parameters(self) -> Sequence[ParameterSpec]:
        heads, size, normal = self.index_heads, self.index_head_dim, self.normal
        indexer = [
            replace(linear_weight("q_b_proj", self.q_rank, heads * size, normal), head_parts=(HeadPart(size),)),
            linear_weight("weights_proj", self.model.hidden_size, heads, normal, compute=ComputeFormat.UNQUANTISED),
            *self.compressor_parameters(size),
        ]
        return [*super().parameters(), *(parameter.under("indexer") for parameter in indexer)]

    @property
    def entry_width(self) -> int:
        return self.head_dim + self.index_head_dim

    @property
    def index_sizes(self) -> tuple[int, int, int]:
        return self.index_heads, self.index_head_dim, self.topk

    def entries_read(self, length: int) -> int:
        return min(self.topk, length // self.rate)

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        gathered = ["indexer.weights_proj", "indexer.compressor.kv_gate_proj"]
        return [*super().collectives(), *((path, Collective.GATHER_OUTPUT) for path in gathered)]

    def mixing_flops(self, seq_len: int) -> float:
        """The indexer scores every finished entry."""
        scored = _mean_count(seq_len, self.rate, seq_len // self.rate)
        return super().mixing_flops(seq_len) + 2 * self.index_heads * self.index_head_dim * scored

    def decoding_flops(self, context: int) -> float:
        return super().decoding_flops(context) + 2 * self.index_heads * self.index_head_dim * (context // self.rate)

    def footprint(self, work: Workload) -> Footprint:
        """The indexer keeps its queries' gradient, which its loss forms in forward, in place of the queries."""
        index_width = self.index_heads * self.index_head_dim
        indexer = work.linear(work.tokens, self.q_rank, index_width).then(work.activations(work.tokens, index_width))
        return indexer.then(super().footprint(work))

    def extra_tensor_bytes(self, work: Workload) -> float:
        """The indexer's target is the attention of all heads, so the ranks gather their FP32 sums for each entry."""
        return (work.tp - 1) * FP32_BYTES * work.tokens * self.entries_read(work.seq_len)


COMPRESSED_ATTENTION_KINDS = (
    SlidingAttentionSpec,
    HeavilyCompressedAttentionSpec,
    CompressedSparseAttentionSpec,
    IndexedCompressedAttentionSpec,
)


def _mean_count(length: int, rate: int, most: int) -> float:
    """Over a sequence, the mean of min(most, finished groups of `rate` tokens). The last token must see `most`."""
    return most * (length + 1 - rate * (most + 1) / 2) / length
