"""The `model` section: the model's shape, under the field names of transformers' DeepseekV3Config.

These are the keys of DeepSeek-V3 itself. Other kinds of layer add theirs from `megatrain.spec.layers`.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from megatrain.errors import did_you_mean
from megatrain.schema.fields import Amount, AnyCase, Count, NoneAsText, OptionalSize, Positive, Section, Size
from megatrain.schema.layer_keys import ExtensibleSection

FULL_ATTENTION = "full_attention"
# Settings of transformers that a pasted config may hold, and the values of them that megatrain computes.
_ONLY_VALUES = {
    "attention_dropout": ("0", "0.0"),
    "pretraining_tp": ("1",),
    "output_router_logits": ("false",),
    "use_cache": ("true", "false"),
}

ROPE_KEYS = {
    "default": (),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "llama3": ("factor", "original_max_position_embeddings", "high_freq_factor", "low_freq_factor"),
}
"""The keys that each `rope_type` reads, besides `rope_theta`."""


class RopeParameters(Section):
    rope_type: Annotated[Literal["default", "yarn", "llama3"], AnyCase] = "default"
    """Plain rotary embeddings, or a way to stretch them for a longer context: YaRN, or Llama 3's."""
    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    """Base of the rotary frequencies."""
    factor: Annotated[float, Field(ge=1)] = 1.0
    """How many times longer the context is than the original."""
    original_max_position_embeddings: Size = 4096
    """The context before extension."""
    beta_fast: Positive = 32.0
    """YaRN: pairs that turn more often than this over the original context keep their frequency."""
    beta_slow: Positive = 1.0
    """YaRN: pairs that turn less often than this are fully interpolated."""
    mscale: Amount = 0.0
    """YaRN: temperature of the rotary part, relative to `mscale_all_dim`; counts only if both are set."""
    mscale_all_dim: Amount = 0.0
    """YaRN: temperature of the whole softmax."""
    high_freq_factor: Positive = 4.0
    """Under `llama3`, what `beta_fast` is to YaRN."""
    low_freq_factor: Positive = 1.0
    """Under `llama3`, what `beta_slow` is to YaRN."""

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        unused = self.model_dump(exclude_defaults=True, exclude={"rope_theta", "rope_type", *ROPE_KEYS[self.rope_type]})
        if unused:
            needed = next(name for name, keys in ROPE_KEYS.items() if next(iter(unused)) in keys)
            raise ValueError(f"{', '.join(unused)} has no effect without model.rope_parameters.rope_type={needed}")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor; Llama 3 has 1 and 4")
        return self


class ModelConfig(ExtensibleSection):
    # `megatrain.spec.layer.register_layer` adds to these three.
    known_layer_types: ClassVar[list[str]] = []
    mtp_layer_types: ClassVar[dict[str, str]] = {}
    layer_checks: ClassVar[list[Callable[["ModelConfig"], None]]] = []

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
    scoring_func: Annotated[Literal["sigmoid", "softmax", "sqrtsoftplus"], AnyCase] = "sigmoid"
    """Router scores: V3's, V2's or V4's. A group ranks by its two best, or under `softmax` by its best."""
    norm_topk_prob: bool = True
    """Normalise the chosen experts' weights to sum to 1."""
    routed_scaling_factor: Positive = 1.0
    """Factor on the routed experts' output."""
    num_attention_heads: Size = 4
    """Attention heads."""
    head_dim: OptionalSize = None
    """Channels of a head, in kinds of attention with one size for queries, keys and values. `null` is their default."""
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
    """In latent attention, rotate adjacent pairs of channels, as DeepSeek does; otherwise pair the two halves."""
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
    mla_use_output_gate: bool = False
    """Multiply each channel of latent attention's heads by a sigmoid of the layer's input, as Kimi K3 does."""
    layer_types: tuple[str, ...] = (FULL_ATTENTION,)
    """Each trunk block's [kind of attention](layers.md). A short list repeats."""
    export_as: Annotated[Literal["glm4_moe_lite"] | None, NoneAsText] = None
    """`glm4_moe_lite` exports a model of DeepSeek-V3's kind under GLM-4.7-Flash's name. The two compute the same."""

    @field_validator("layer_types")
    @classmethod
    def _layer_types_are_known(cls, layer_types: tuple[str, ...]) -> tuple[str, ...]:
        for name in layer_types:
            if name not in cls.known_layer_types:
                raise ValueError(f"no kind of layer is named {name}. {did_you_mean(name, cls.known_layer_types)}")
        return layer_types

    @model_validator(mode="before")
    @classmethod
    def _other_fields_of_transformers(cls, given: Any) -> Any:
        """Accepts transformers' older spellings, and its settings of which only one value exists here."""
        if not isinstance(given, dict):
            return given
        fields = dict(given)
        heads = fields.get("num_attention_heads", cls.model_fields["num_attention_heads"].default)
        if str(fields.get("num_key_value_heads")) == str(heads):  # which is what leaving it out means
            del fields["num_key_value_heads"]
        for key, values in _ONLY_VALUES.items():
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
        """A block's MTP depth, which is 0 in the trunk."""
        return max(0, block - self.num_hidden_layers + 1)

    def layer_type_of(self, block: int) -> str:
        if self.depth_of(block):
            return self.mtp_layer_types.get(self.layer_type_of(self.num_hidden_layers - 1), FULL_ATTENTION)
        return self.layer_types[block % len(self.layer_types)]

    @model_validator(mode="after")
    def _shape_is_possible(self) -> Self:
        layers = self.num_hidden_layers
        if not 1 <= len(self.layer_types) <= layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries; give 1 to num_hidden_layers={layers}")
        if self.mla_use_nope and self.rope_parameters.rope_type == "yarn":
            raise ValueError("mla_use_nope leaves YaRN nothing to stretch; try model.rope_parameters.rope_type=default")
        if self.qk_rope_head_dim % 2:
            raise ValueError(
                f"qk_rope_head_dim must be even, as channels turn in pairs; try {self.qk_rope_head_dim + 1}"
            )
        for check in self.layer_checks:
            check(self)
        return self
