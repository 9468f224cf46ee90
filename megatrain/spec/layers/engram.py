"""The spec of Engram: a large table of n-gram embeddings, looked up by hashes of the last few tokens.

All ranks of a pipeline stage share the table's rows. Under tensor parallelism a rank looks up its own tokens, and only
the short convolution at the end needs the others'.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import count, islice
from math import isqrt
from typing import Annotated

from pydantic import Field

from megatrain.schema.fields import Amount, Count, Size
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig
from megatrain.schema.training import OptimizerConfig
from megatrain.spec.costs import FP32_BYTES, ContextTraffic, Footprint, Workload
from megatrain.spec.layer import Collective, LayerSpec, Slot
from megatrain.spec.parameters import (
    FILTERS,
    NOT_OPTIMIZED,
    Constant,
    Cut,
    MergedVocabulary,
    OptimizerGroup,
    ParameterSpec,
    linear_weight,
    norm_weight,
)

CONVOLUTION_TAPS = 4


class EngramKeys(LayerKeys):
    extends = ModelConfig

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


class EngramOptimizerKeys(LayerKeys):
    extends = OptimizerConfig

    engram_lr_factor: Amount = 5.0
    """The rate of Engram's tables, as a multiple of the others'. They do not decay."""


def _table_lr_factor(optimizer: OptimizerConfig) -> float:
    return EngramOptimizerKeys.of(optimizer).engram_lr_factor


ENGRAM_TABLES = OptimizerGroup("Engram tables", decay=False, lr_factor=_table_lr_factor)


class EngramSpec(LayerSpec):
    module = "megatrain.model.layers.engram:Engram"
    slot = Slot.BEFORE_ATTENTION
    path = "engram"
    config_keys = (EngramKeys, EngramOptimizerKeys)
    compiles = False

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        self.keys = keys = EngramKeys.of(model)
        self.hashes = (keys.engram_max_ngram - 1) * keys.engram_heads
        self.recalled_width = self.hashes * keys.engram_head_dim
        """The values that a token reads from the table."""
        self.reach = (CONVOLUTION_TAPS - 1) * keys.engram_max_ngram
        """How many tokens back the convolution looks."""

    @classmethod
    def is_in(cls, model: ModelConfig, block: int) -> bool:
        return block in EngramKeys.of(model).engram_layers

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        blocks, trunk = EngramKeys.of(model).engram_layers, model.num_hidden_layers
        if len(set(blocks) & set(range(trunk))) != len(blocks):
            raise ValueError(f"engram_layers={list(blocks)} must be different blocks from 0 to {trunk - 1}")

    @cached_property
    def primes(self) -> tuple[int, ...]:
        """The rows of each hash, by n-gram length and then by head. No prime is used twice in a model."""
        tables_so_far = sorted(self.keys.engram_layers).index(self.block) + 1
        return _primes(self.keys.engram_table_size, self.hashes * tables_so_far)[-self.hashes :]

    def parameters(self) -> Sequence[ParameterSpec]:
        width, table = self.model.hidden_size, (sum(self.primes), self.keys.engram_head_dim)
        key_and_value = linear_weight("kv_proj", self.recalled_width, 2 * width, self.normal)
        return [
            ParameterSpec("conv_weight", (width, CONVOLUTION_TAPS), Constant(0), FILTERS),
            # FP32 like all state, which holds ids up to 2²⁴ exactly.
            ParameterSpec("merged_ids", (self.model.vocab,), MergedVocabulary(), NOT_OPTIMIZED),
            ParameterSpec("table.weight", table, self.normal, ENGRAM_TABLES, Cut.LOOKUP_TABLE),
            replace(key_and_value, unpublished_parts=(width, width)),
            norm_weight("q_norm", width),
            norm_weight("k_norm", width),
            norm_weight("conv_norm", width),
        ]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        return [("conv_norm", Collective.GATHER_OUTPUT)]

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """The convolution's last rows. Every rank has all the ids, so the hashes need nothing."""
        return work.context_look_back(self.reach, self.model.hidden_size)

    def mixing_flops(self, seq_len: int) -> float:
        return 0

    def active_size(self, parameter: ParameterSpec) -> int:
        return self.recalled_width if parameter.cut is Cut.LOOKUP_TABLE else parameter.size

    def footprint(self, work: Workload) -> Footprint:
        """This counts only what is saved. It leaves out the gradients of the rows, and kv_proj's operands."""
        width, value = self.model.hidden_size, work.value_bytes
        gating = work.own_tokens * width * (5 * value + FP32_BYTES)  # keys, values, and the gate's inputs and result
        convolution = work.tokens * width * (CONVOLUTION_TAPS * value + FP32_BYTES)  # each tap's input, and SiLU's
        return Footprint(gating + convolution, gating + convolution, 0)

    def cost_key(self) -> Hashable:
        """Every table is planned as the first. They differ only in their primes, which lie close together."""
        return ()


@cache
def _primes(start: int, number: int) -> tuple[int, ...]:
    """The first `number` primes from `start` up."""
    return tuple(islice((n for n in count(max(start, 2)) if all(n % d for d in range(2, isqrt(n) + 1))), number))
