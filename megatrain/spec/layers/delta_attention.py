"""The spec of Kimi's delta attention (KDA): linear attention, which keeps a state of fixed size in place of a KV cache.

Under tensor parallelism a rank runs its share of the heads on all tokens. The convolution's filters and the decay's
parameters are small, so each rank has them whole and reads its own heads' part.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from megatrain.schema.fields import NoneAsText, Size
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig
from megatrain.spec.costs import FP32_BYTES, ContextTraffic, Footprint, Workload, share_sent
from megatrain.spec.layer import Collective, LayerCases, LayerSpec
from megatrain.spec.parameters import (
    FILTERS,
    SCALARS,
    Constant,
    Cut,
    Exported,
    HeadPart,
    LogicalMatrix,
    Normal,
    ParameterSpec,
    Quantiles,
    linear_weight,
    norm_weight,
)

RULE_CHUNK = 64
"""Tokens that the delta rule takes at a time."""
RULE_COPIES = 6 * 3 + 12
"""The FP32 copies of a channel in its backward: three for each of a chunk's six merges, and the inputs and results."""


class DeltaAttentionKeys(LayerKeys):
    extends = ModelConfig

    linear_num_heads: Size = 4
    """Heads of delta attention, in the blocks whose `layer_types` entry is `linear_attention`."""
    linear_head_dim: Size = 64
    """Key and value channels of each."""
    linear_conv_kernel_dim: Annotated[Size, Field(le=64)] = 4
    """Width of delta attention's causal convolution."""
    linear_lower_bound: Annotated[Annotated[float, Field(ge=-50, lt=0)] | None, NoneAsText] = None
    """The least log-decay of a token in delta attention, which is −5 in Kimi K3. `null` leaves it unbounded."""
    linear_full_rank_gate: bool = False
    """Give delta attention's output gate one full matrix, as Kimi K3 does, in place of two of low rank."""


def _log_decay_rate(quantile: Any) -> Any:
    """The rates are uniform from 1 to 16."""
    return (1 + 15 * quantile).log()


def _time_step_bias(quantile: Any) -> Any:
    """After softplus, the time steps are log-uniform from 0.001 to 0.1."""
    return (0.001 * 100**quantile).expm1().log()


class DeltaAttentionSpec(LayerSpec):
    module = "megatrain.model.layers.delta_attention:DeltaAttention"
    layer_type = "linear_attention"
    config_keys = (DeltaAttentionKeys,)
    compiles = False

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        keys = DeltaAttentionKeys.of(model)
        self.heads, self.head_dim, self.taps = keys.linear_num_heads, keys.linear_head_dim, keys.linear_conv_kernel_dim
        self.channels = self.heads * self.head_dim
        self.lower_bound, self.has_full_gate = keys.linear_lower_bound, keys.linear_full_rank_gate

    def parameters(self) -> Sequence[ParameterSpec]:
        width, normal, size, channels = self.model.hidden_size, self.normal, self.head_dim, self.channels
        filters = tuple(LogicalMatrix(f"{each}_conv1d.weight", channels) for each in "qkv")
        qkv = {"q_proj": channels, "k_proj": channels, "v_proj": channels}
        # The low-rank inputs of the decay (f) and of the output gate (g), and each head's β.
        latents = {"f_a_proj": size, "g_a_proj": 0 if self.has_full_gate else size, "b_proj": self.heads}
        side = "linear attention (linear_num_heads × linear_head_dim)"

        def by_head(name: str, inputs: int, outputs: int | dict[str, int]) -> ParameterSpec:
            weight = linear_weight(name, inputs, outputs, normal, Cut.COLUMN_PARALLEL, side)
            return replace(weight, head_parts=(HeadPart(size),))

        convolution = ParameterSpec("conv_weight", (3 * channels, self.taps), Normal(self.taps**-0.5), FILTERS)
        first_rates = Quantiles(_log_decay_rate) if self.lower_bound is None else Constant(0)
        decay_rates = ParameterSpec("A_log", (self.heads,), first_rates, SCALARS, exported=Exported.FP32)
        return [
            replace(convolution, stacks=filters, published_shape=(channels, 1, self.taps)),
            ParameterSpec("dt_bias", (channels,), Quantiles(_time_step_bias), SCALARS, exported=Exported.FP32),
            replace(decay_rates, published_shape=(1, 1, self.heads, 1)),
            by_head("qkv_proj", width, qkv),
            replace(linear_weight("latent_proj", width, latents, normal), scalar_rows=self.heads),
            by_head("f_b_proj", size, channels),
            by_head("g_proj", width, channels) if self.has_full_gate else by_head("g_b_proj", size, channels),
            norm_weight("o_norm", size),
            linear_weight("o_proj", channels, width, normal, Cut.ROW_PARALLEL, side),
        ]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        return [
            ("latent_proj", Collective.GATHER_OUTPUT),
            ("qkv_proj", Collective.GATHER_INPUT),
            *([("g_proj", Collective.GATHER_INPUT)] if self.has_full_gate else []),
            ("o_proj", Collective.SCATTER_OUTPUT),
        ]

    def tensor_parallel_heads(self) -> Mapping[str, int]:
        return {"model.linear_num_heads": self.heads}

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """The convolutions' last rows. For each head and chunk, two matrices go out and a memory comes back."""
        scan = share_sent(work.cp) * self._memory_values(work) * (2 * FP32_BYTES + work.value_bytes)
        rows = work.context_look_back(self.taps - 1, 3 * self.channels // work.tp)
        return ContextTraffic(scan, scan, all_to_all=scan).plus(rows)

    @property
    def shortest_chunk(self) -> int:
        """At this length, a chunk's two matrices are a quarter as many numbers as its values."""
        return 8 * self.head_dim

    def _memory_values(self, work: Workload) -> int:
        """In one matrix for each of a rank's chunks and heads. The scan pads the heads to a multiple of `cp`."""
        heads = work.sequences * self.heads // work.tp
        return work.chunks * (heads + -heads % work.cp) * self.head_dim**2

    def kernel_cases(self, tp: int) -> LayerCases:
        return LayerCases("megatrain.model.layers.delta_attention:cases", (self.heads // tp, self.head_dim, self.taps))

    def mixing_flops(self, seq_len: int) -> float:
        """Each head's state is read by the key, written, and read by the query."""
        return 6 * self.heads * self.head_dim**2

    @property
    def state_size(self) -> int:
        """Each head's matrix, and the last inputs of the three convolutions."""
        return self.channels * (self.head_dim + 3 * (self.taps - 1))

    def footprint(self, work: Workload) -> Footprint:
        """It allows for either form of the rule: fla's kernel saves more, and plain torch has the higher peak."""
        width, value = self.model.hidden_size, work.value_bytes
        values = work.tokens * self.channels // work.tp  # in one tensor [tokens, this rank's channels]

        saved = values * self._saved_for_each_value(work)
        if work.cp > 1:  # the rule's output of twice the width; the scan's steps; each chunk's memory beside I
            saved += 2 * values * value + self._memory_values(work) * (5 * FP32_BYTES + 2 * value)
        gathered_tokens = work.tokens * (1 + self.has_full_gate) if work.tp > 1 else 0
        saved += (work.own_tokens + gathered_tokens) * width * value  # the input, for each projection of it

        # Backward runs the rule again, and holds its steps, each chunk's state, and the scores within a chunk.
        states, scores = 2 * self.head_dim / RULE_CHUNK, 3 * RULE_CHUNK / self.head_dim
        in_rule = values * (FP32_BYTES * (RULE_COPIES + states + scores))

        # The gradients of q, k, v, the decay and the gate, and o_proj's input; the input twice, and o_proj's gradient.
        wgrad_operands = 6 * values + (3 + self.has_full_gate) * work.tokens * width
        return Footprint(saved, saved + in_rule, wgrad_operands * work.operand_bytes)

    def _saved_for_each_value(self, work: Workload) -> float:
        """The bytes that are saved for each token and channel, between the projections."""
        value = work.value_bytes
        if work.gpu and value < FP32_BYTES:  # each kernel saves its inputs
            convolutions, decay = 3 * value, value
            rule = 3 * value + FP32_BYTES  # q, k, v and the log-decay
            by_fla = FP32_BYTES + 2 * value * RULE_CHUNK / self.head_dim  # sums of that; scores within a chunk
            output = 2 * value + work.saved_bytes  # as it is, its gate, and gated for o_proj
            return convolutions + decay + rule + by_fla + output
        convolutions = 3 * (value * self.taps + 2 * FP32_BYTES)  # each tap's input; SiLU's input and output
        heads = (3 if value < FP32_BYTES else 2) * value  # in FP32, the values are a part of SiLU's output
        decay = 3 * FP32_BYTES  # its three steps
        output = 3 * FP32_BYTES + work.saved_bytes  # as it is, normed, its gate, and gated for o_proj
        return convolutions + heads + decay + output
