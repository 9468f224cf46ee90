"""The spec of grouped-query attention (GQA), in which groups of query heads share one head of keys and values.

With `model.attention_type=grouped_query`, it takes the place of latent attention in every block, MTP's included. One
GEMM makes the queries, keys and values. Under tensor parallelism a rank runs its share of the groups on all tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from megatrain.errors import UserError
from megatrain.schema.config import Config
from megatrain.schema.fields import AnyCase, NoneAsText, OptionalSize, nearest_divisor
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import FULL_ATTENTION, ModelConfig
from megatrain.spec.costs import FP32_BYTES, ContextTraffic, Footprint, Workload, share_sent
from megatrain.spec.layer import LAYER_KINDS, Collective, HeadSizes, LayerCases, LayerSpec
from megatrain.spec.parameters import (
    SCALARS,
    Constant,
    Cut,
    HeadPart,
    LogicalMatrix,
    ParameterSpec,
    linear_weight,
    norm_weight,
)

_ASKED_BY = "model.attention_type=grouped_query"


class GroupedQueryKeys(LayerKeys):
    extends = ModelConfig

    attention_type: Annotated[Literal["latent", "grouped_query"], AnyCase] = "latent"
    """What the `full_attention` blocks have. The next four keys and `head_dim` are for [`grouped_query`](gqa.md)."""
    num_key_value_heads: OptionalSize = None
    """Heads of keys and values, each shared by a group of query heads. `null` is `num_attention_heads`."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a head's channels that are rotated. They are its first."""
    attention_bias: bool = False
    """Give the projections of queries, keys and values a bias. The output's never has one."""
    qk_norm: Annotated[Literal["per_head", "all_heads"] | None, NoneAsText, AnyCase] = None
    """An RMSNorm of queries and of keys before they are rotated: `per_head`, or over `all_heads` at once."""


class GroupedQueryAttentionSpec(LayerSpec):
    module = "megatrain.model.layers.grouped_query_attention:GroupedQueryAttention"
    layer_type = FULL_ATTENTION
    config_keys = (GroupedQueryKeys,)
    recomputed_projections = ("qkv_proj",)

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        self.keys = GroupedQueryKeys.of(model)
        self.heads = model.num_attention_heads
        self.kv_heads = self.keys.num_key_value_heads or self.heads
        self.head_dim = model.head_dim or model.hidden_size // self.heads
        self.rotated = int(self.head_dim * self.keys.partial_rotary_factor)

    @classmethod
    def is_in(cls, model: ModelConfig, block: int) -> bool:
        return super().is_in(model, block) and GroupedQueryKeys.of(model).attention_type == "grouped_query"

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        if GroupedQueryKeys.of(model).attention_type != "grouped_query":
            _refuse_keys_without_effect(model)
            return
        block = next((block for block in range(model.n_blocks) if cls.is_in(model, block)), None)
        if block is None:
            raise ValueError(f"{_ASKED_BY} has no effect, as no entry of layer_types is {FULL_ATTENTION}")
        for kind in LAYER_KINDS:
            # A kind with keys of its own that wants the same block builds on latent attention, and would be left out.
            if kind.slot is cls.slot and not issubclass(kind, cls) and kind.is_in(model, block):
                for keys in (keys for keys in kind.config_keys if keys.extends is ModelConfig):
                    if changed := keys.of(model).model_dump(exclude_defaults=True):
                        raise ValueError(f"{', '.join(changed)} needs latent attention; try attention_type=latent")
        if model.mla_use_output_gate:
            raise ValueError("mla_use_output_gate needs latent attention; try attention_type=latent, or leave it out")
        if model.rope_parameters.mscale or model.rope_parameters.mscale_all_dim:
            raise ValueError("rope_parameters.mscale and mscale_all_dim are for latent attention; try 0 for both")
        layer = cls(model, block)
        if layer.heads % layer.kv_heads:
            raise ValueError(
                f"num_key_value_heads={layer.kv_heads} does not divide num_attention_heads={layer.heads}; "
                f"try model.num_key_value_heads={nearest_divisor(layer.heads, layer.kv_heads)}"
            )
        if layer.rotated % 2 or not layer.rotated:
            raise ValueError(
                f"a head of {layer.head_dim} channels with partial_rotary_factor={layer.keys.partial_rotary_factor} "
                f"rotates {layer.rotated}, but channels turn in pairs; try another factor, or another model.head_dim"
            )

    @classmethod
    def check_run(cls, config: Config) -> None:
        if config.optimizer.qk_clip and GroupedQueryKeys.of(config.model).qk_norm:
            raise UserError(
                "optimizer.qk_clip scales the queries' weights, which model.qk_norm undoes; try optimizer.qk_clip=null"
            )

    def parameters(self) -> Sequence[ParameterSpec]:
        width, size, cut = self.model.hidden_size, self.head_dim, Cut.COLUMN_PARALLEL
        rows = {"q_proj": self.heads * size, "k_proj": self.kv_heads * size, "v_proj": self.kv_heads * size}
        side = "the heads (num_attention_heads × head_dim, or num_key_value_heads × head_dim)"
        # A group shares its key, so QK-clip cannot touch that, and scales a head's query by all of γ instead.
        parts = (HeadPart(size, clip_exponent=1),)
        qkv_proj = replace(linear_weight("qkv_proj", width, rows, self.normal, cut, side), head_parts=parts)
        found = []
        if self.keys.attention_bias:
            biases = tuple(LogicalMatrix(f"{name}.bias", count) for name, count in rows.items())
            bias = ParameterSpec("qkv_bias", (qkv_proj.rows,), Constant(0), SCALARS, cut)
            found.append(replace(bias, stacks=biases, head_parts=parts))
        found.append(qkv_proj)
        if self.keys.qk_norm == "per_head":
            found += [norm_weight(f"{each}_norm", size) for each in "qk"]
        elif self.keys.qk_norm == "all_heads":
            found += [replace(norm_weight(f"{each}_norm", rows[f"{each}_proj"]), cut=cut) for each in "qk"]
        return [*found, linear_weight("o_proj", rows["q_proj"], width, self.normal, Cut.ROW_PARALLEL, side)]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        return [("qkv_proj", Collective.GATHER_INPUT), ("o_proj", Collective.SCATTER_OUTPUT)]

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        return {"model.num_attention_heads": self.heads, "model.num_key_value_heads": self.kv_heads}

    def extra_tensor_bytes(self, work: Workload) -> float:
        """The norm over all heads all-reduces two FP32 numbers for each token: in forward, recomputed, and in backward.

        Where whole blocks are recomputed, the planner counts this twice.
        """
        passes = {"none": 2, "projections": 3, "blocks": 3 / 2}[work.recompute] * (self.keys.qk_norm == "all_heads")
        return passes * 2 * share_sent(work.tp) * work.tokens * 2 * FP32_BYTES

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """The ranks gather the keys and values, and again in backward if those are recomputed."""
        gather = work.context_gather(work.tokens * self.cache_width // work.tp)
        return gather.plus(ContextTraffic(0, gather.forward)) if work.recompute == "projections" else gather

    def kernel_cases(self, tp: int) -> LayerCases:
        return LayerCases("megatrain.kernels.split_heads:cases", (self.head_dim, self.rotated))

    def mixing_flops(self, seq_len: int) -> float:
        """A query sees (seq_len + 1) / 2 keys on average, and spends 2 FLOPs on each channel of each key and value."""
        return 2 * self.heads * self.head_dim * (seq_len + 1)

    @property
    def head_sizes(self) -> HeadSizes:
        return HeadSizes(self.heads, self.kv_heads, self.head_dim, self.head_dim, self.rotated)

    @property
    def clipped_heads(self) -> int:
        return self.heads

    @property
    def cache_width(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def score_heads(self) -> int:
        return self.heads

    def footprint(self, work: Workload) -> Footprint:
        tokens, width, value = work.tokens, self.model.hidden_size, work.value_bytes
        query_width = self.heads * self.head_dim // work.tp
        qkv_width = query_width + self.cache_width // work.tp

        norm_input = tokens * width * value  # under tensor parallelism, as it was gathered
        log_sum_exp = tokens * self.heads // work.tp * FP32_BYTES
        qkv = tokens * (query_width + work.cp * self.cache_width // work.tp) * value  # with the gathered keys
        before_norm = tokens * qkv_width * value if self.keys.qk_norm else 0
        up_to_qkv = norm_input + log_sum_exp + before_norm + qkv
        output = tokens * query_width * value
        quantized_output = tokens * query_width * work.saved_bytes if work.quantized else 0  # o_proj saves this or that
        saved = up_to_qkv + output + quantized_output

        # Backward peaks in one of three places. A tensor's gradient is as large as the tensor.
        tiles = work.gradient_bytes if work.quantized else 0
        layer_gradient = tokens * width * ((value if work.tp > 1 else 0) + tiles)
        in_o_proj = saved + layer_gradient + output + work.widened(tokens, width, query_width)
        in_attention = up_to_qkv + output + (qkv + output)
        in_qkv_proj = 2 * norm_input + tokens * qkv_width * (value + tiles) + work.widened(tokens, qkv_width, width)

        delayed = tokens * (2 * width + qkv_width) * work.operand_bytes + (quantized_output or output)
        if work.recompute == "projections":  # which gathers the input again, too
            saved -= before_norm + qkv + (tokens - work.own_tokens) * width * value
        return Footprint(saved, max(in_o_proj, in_attention, in_qkv_proj), delayed)


def _refuse_keys_without_effect(model: ModelConfig) -> None:
    """Raises ValueError if a model without this layer has a setting that only this layer would read."""
    changed = GroupedQueryKeys.of(model).model_dump(exclude_defaults=True)
    if "num_key_value_heads" in changed:
        raise ValueError(
            f"num_key_value_heads={changed['num_key_value_heads']} needs {_ASKED_BY}; "
            f"set that, or try model.num_key_value_heads={model.num_attention_heads}"
        )
    if model.head_dim and FULL_ATTENTION in model.layer_types:
        changed["head_dim"] = model.head_dim
    if model.rope_parameters.rope_type == "llama3":
        changed["rope_parameters.rope_type"] = "llama3"
    if changed:
        settings = ", ".join(f"{key}={value}" for key, value in changed.items())
        raise ValueError(f"{settings} is not supported without {_ASKED_BY}; set that, or leave it out")
