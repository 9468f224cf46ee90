"""The model's shape, under the field names of transformers' DeepseekV3Config."""

from functools import cache
from itertools import count, islice
from math import isqrt
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatrain.schema.fields import Amount, AnyCase, Count, OptionalSize, Positive, Section, Size, nearest_divisor

_ONLY_VALUES = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": ("false",),
    "attention_dropout": ("0", "0.0"),
    "pretraining_tp": ("1",),
    "output_router_logits": ("false",),
    "use_cache": ("true", "false"),
}


class RopeParameters(Section):
    rope_type: Annotated[Literal["default", "yarn"], AnyCase] = "default"
    """Plain rotary embeddings, or YaRN. The keys after `rope_theta` need `yarn`."""
    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    """Base of the rotary frequencies."""
    factor: Annotated[float, Field(ge=1)] = 1.0
    """How many times longer the context is than the original."""
    original_max_position_embeddings: Size = 4096
    """The context before extension."""
    beta_fast: Positive = 32.0
    """Pairs that turn more often than this over the original context keep their frequency."""
    beta_slow: Positive = 1.0
    """Pairs that turn less often than this are fully interpolated."""
    mscale: Amount = 0.0
    """Temperature of the rotary part, relative to `mscale_all_dim`; counts only if both are set."""
    mscale_all_dim: Amount = 0.0
    """Temperature of the whole softmax."""

    @model_validator(mode="after")
    def _yarn_keys_need_yarn(self) -> Self:
        changed = self.model_dump(exclude_defaults=True, exclude={"rope_theta", "rope_type"})
        if changed and self.rope_type != "yarn":
            raise ValueError(f"{', '.join(changed)} has no effect without model.rope_parameters.rope_type=yarn")
        return self


class ModelConfig(Section):
    vocab_size: OptionalSize = None
    """Rows of the embedding and head. Defaults to the tokenizer's size, and may be larger."""
    hidden_size: Size = 128
    """Width of the residual stream."""
    num_hidden_layers: Annotated[Size, Field(le=4096)] = 4
    """Blocks in the trunk."""
    first_k_dense_replace: Count = 1
    """How many of the first blocks have a dense MLP in place of experts."""
    intermediate_size: Size = 256
    """Width of a dense MLP."""
    moe_intermediate_size: Size = 128
    """Width of one expert."""
    n_routed_experts: Annotated[Size, Field(le=16384)] = 8
    """Routed experts in each MoE layer."""
    n_shared_experts: Count = 1
    """Experts that every token uses."""
    num_experts_per_tok: Size = 2
    """Routed experts that each token chooses."""
    n_group: Size = 1
    """Groups of experts, for group-limited routing."""
    topk_group: Size = 1
    """Groups that a token may choose from."""
    scoring_func: Annotated[Literal["sigmoid", "softmax"], AnyCase] = "sigmoid"
    """Router scores. A group ranks by its two best under `sigmoid` (V3) and by its best under `softmax` (V2)."""
    norm_topk_prob: bool = True
    """Normalise the chosen experts' weights to sum to 1."""
    routed_scaling_factor: Positive = 1.0
    """Factor on the routed experts' output."""
    num_attention_heads: Size = 4
    """Attention heads."""
    q_lora_rank: OptionalSize = 128
    """Rank of the query latent; `null` projects queries directly."""
    kv_lora_rank: Size = 64
    """Rank of the key-value latent."""
    qk_nope_head_dim: Size = 64
    """Query and key channels per head that are not rotated."""
    qk_rope_head_dim: Size = 64
    """Rotated channels per head."""
    v_head_dim: Size = 64
    """Value channels per head."""
    max_position_embeddings: Size = 4096
    """Longest sequence, in training and generation."""
    rope_parameters: RopeParameters = Field(default_factory=RopeParameters)
    rope_interleave: bool = True
    """Rotate adjacent pairs of channels, as DeepSeek does; otherwise pair the two halves."""
    rms_norm_eps: Positive = 1e-6
    """Epsilon of the norms. The two latent norms always use 1e-6, as in transformers."""
    num_nextn_predict_layers: Annotated[Count, Field(le=64)] = 1
    """Depth of the MTP chain; 0 is off."""
    mtp_style: Annotated[Literal["chain", "parallel"], AnyCase] = "chain"
    """In DeepSeek's `chain`, a depth reads the one before it and the next token. `parallel` heads read the trunk."""
    tie_word_embeddings: bool = False
    """Use the embedding as the output head."""
    initializer_range: Positive = 0.02
    """Standard deviation of the initial weights."""
    mla_use_nope: bool = False
    """Keep the rotary channels but never rotate them, as Kimi-Linear does."""
    index_topk: OptionalSize = None
    """Sparse attention: the keys that the lightning indexer selects for each query. `null` is dense attention."""
    index_n_heads: Size = 4
    """Heads of the indexer."""
    index_head_dim: Size = 64
    """Channels of an indexer head. The first `qk_rope_head_dim` are rotated."""
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] = ("full_attention",)
    """Each trunk block's attention: latent, or Kimi's delta attention. A short list repeats. MTP blocks are latent."""
    linear_num_heads: Size = 4
    """Heads of delta attention."""
    linear_head_dim: Size = 64
    """Key and value channels of each."""
    linear_conv_kernel_dim: Annotated[Size, Field(le=64)] = 4
    """Width of delta attention's causal convolution."""
    engram_layers: tuple[Count, ...] = ()
    """The trunk blocks, from 0, that read an Engram table before their attention."""
    engram_max_ngram: Annotated[Size, Field(ge=2, le=16)] = 3
    """Engram looks up the n-grams of length 2 up to this that end at each token."""
    engram_heads: Annotated[Size, Field(le=256)] = 4
    """Hashes of each n-gram."""
    engram_head_dim: Size = 16
    """Channels of a table row."""
    engram_table_size: Annotated[Size, Field(le=2**31)] = 4096
    """Rows for each hash, at least: each gets a prime of its own from here up."""

    @model_validator(mode="before")
    @classmethod
    def _other_fields_of_transformers(cls, given: Any) -> Any:
        """Its older spellings, and its settings of which only one value exists here."""
        if not isinstance(given, dict):
            return given
        fields = dict(given)
        heads = fields.get("num_attention_heads", cls.model_fields["num_attention_heads"].default)
        for key, values in {**_ONLY_VALUES, "num_key_value_heads": (str(heads), "none")}.items():
            if str(value := fields.pop(key, values[0])).lower() not in values:
                raise ValueError(f"{key}={value} is not supported; leave it out, or try model.{key}={values[0]}")
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            if fields.pop(key, None) is not None:
                raise ValueError(f"{key} comes from the tokenizer; leave it out")
        if "num_mtp_layers" in fields:
            fields["num_nextn_predict_layers"] = fields.pop("num_mtp_layers")
        old = fields.pop("rope_scaling", None) or {}
        if not isinstance(old, dict):
            raise ValueError("rope_scaling needs keys under it, such as type and factor")
        old = old | ({"rope_theta": fields.pop("rope_theta")} if "rope_theta" in fields else {})
        if old and isinstance(rope := fields.get("rope_parameters") or {}, dict):
            fields["rope_parameters"] = rope | {"rope_type" if key == "type" else key: old[key] for key in old}
        return fields

    @property
    def vocab(self) -> int:
        """`vocab_size`, once the tokenizer has settled it."""
        assert self.vocab_size is not None
        return self.vocab_size

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def n_blocks(self) -> int:
        """Trunk blocks, then one for each MTP depth."""
        return self.num_hidden_layers + self.num_nextn_predict_layers

    def is_moe(self, block: int) -> bool:
        return block >= self.first_k_dense_replace

    def depth_of(self, block: int) -> int:
        return max(0, block - self.num_hidden_layers + 1)

    def attention_of(self, block: int) -> Literal["dense", "sparse", "linear"]:
        if block < self.num_hidden_layers and self.layer_types[block % len(self.layer_types)] == "linear_attention":
            return "linear"
        return "sparse" if self.index_topk else "dense"

    def engram_primes(self, block: int) -> tuple[int, ...]:
        """The rows of each hash of this block's table, by n-gram length and then head. No prime is used twice."""
        hashes, place = (self.engram_max_ngram - 1) * self.engram_heads, sorted(self.engram_layers).index(block)
        return _primes(self.engram_table_size, hashes * (place + 1))[-hashes:]

    @model_validator(mode="after")
    def _optional_parts_are_possible(self) -> Self:
        layers = self.num_hidden_layers
        if not 1 <= len(self.layer_types) <= layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries; give 1 to num_hidden_layers={layers}")
        if len(set(self.engram_layers) & set(range(layers))) != len(self.engram_layers):
            raise ValueError(
                f"engram_layers={list(self.engram_layers)} must be different blocks from 0 to {layers - 1}"
            )
        if self.mla_use_nope and self.rope_parameters.rope_type == "yarn":
            raise ValueError("mla_use_nope leaves YaRN nothing to stretch; try model.rope_parameters.rope_type=default")
        if self.index_topk and not self.q_lora_rank:
            raise ValueError("index_topk needs the query latent, which the indexer reads; try model.q_lora_rank=128")
        if self.index_topk and self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(f"index_head_dim is less than qk_rope_head_dim; try {self.qk_rope_head_dim} or more")
        if self.index_topk and all(self.attention_of(block) == "linear" for block in range(self.n_blocks)):
            raise ValueError("index_topk has no effect, as every block has linear attention; try model.index_topk=null")
        return self

    @model_validator(mode="after")
    def _shape_is_possible(self) -> Self:
        experts, groups, chosen = self.n_routed_experts, self.n_group, self.num_experts_per_tok
        if self.qk_rope_head_dim % 2:
            raise ValueError(
                f"qk_rope_head_dim must be even, as channels turn in pairs; try {self.qk_rope_head_dim + 1}"
            )
        if experts % groups:
            raise ValueError(
                f"n_group={groups} does not divide n_routed_experts={experts}; "
                f"try model.n_group={nearest_divisor(experts, groups)}"
            )
        if self.topk_group > groups:
            raise ValueError(
                f"topk_group={self.topk_group} is more than n_group={groups}; try model.topk_group={groups}"
            )
        if chosen > (within_reach := experts // groups * self.topk_group):
            raise ValueError(
                f"num_experts_per_tok={chosen}, but a token reaches only {within_reach} of n_routed_experts={experts} "
                f"(topk_group={self.topk_group} of n_group={groups}); try model.num_experts_per_tok={within_reach}"
            )
        return self


@cache
def _primes(start: int, number: int) -> tuple[int, ...]:
    return tuple(islice((n for n in count(max(start, 2)) if all(n % d for d in range(2, isqrt(n) + 1))), number))
