"""The spec of DeepSeek-V3.2's sparse attention: latent attention over only the keys that a lightning indexer selects.

With `model.index_topk` set, it takes the place of latent attention in every block. The indexer is whole on each
tensor-parallel rank, and scores all tokens there, so that all ranks select the same keys.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from megatrain.errors import UserError
from megatrain.recipes import Recipe
from megatrain.schema.config import Config
from megatrain.schema.fields import AnyCase, OptionalSize, Size
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig
from megatrain.schema.precision import PrecisionConfig
from megatrain.schema.training import TrainConfig
from megatrain.spec.costs import FP32_BYTES, ContextTraffic, Footprint, Workload
from megatrain.spec.layer import LAYER_KINDS, Addition, Collective, LayerCases, LayerSpec
from megatrain.spec.layers.latent_attention import LatentAttentionSpec
from megatrain.spec.parameters import (
    SCALARS,
    ComputeFormat,
    Constant,
    HeadPart,
    ParameterSpec,
    linear_weight,
    norm_weight,
)

SPARSE_RUN_ON_CPU, SPARSE_RUN_ON_GPU = 1 << 20, 1 << 28
"""The definitions take a run of queries at a time, so that their largest temporary has at most this many values. All
temporaries together have about 8 bytes for each, and so do the Triton kernels' in their longer runs."""


class IndexerKeys(LayerKeys):
    extends = ModelConfig

    index_topk: OptionalSize = None
    """Sparse attention: the keys that the lightning indexer selects for each query. `null` is dense attention."""
    index_n_heads: Size = 4
    """Heads of the indexer."""
    index_head_dim: Size = 64
    """Channels of an indexer head. Of these, `qk_rope_head_dim` are rotated."""
    indexer_rope_interleave: bool = False
    """Whether latent attention's indexer rotates adjacent pairs of channels, as GLM-5's does, or the two halves."""


class IndexerTrainingKeys(LayerKeys):
    extends = TrainConfig
    fixed = ("indexer_stage",)

    indexer_stage: Annotated[Literal["sparse", "warmup"], AnyCase] = "sparse"
    """In `warmup`, attention is dense and only the indexers train. In `sparse`, everything trains."""


class IndexerPrecisionKeys(LayerKeys):
    extends = PrecisionConfig

    fp4_indexer: bool | None = None
    """Round the indexer's queries and keys to MXFP4. By default it follows the experts, and so `fp4_qat`."""
    fp8_indexer: bool = False
    """Under a recipe with FP8 activations, round the indexer's queries and keys to FP8, unless they are in MXFP4."""


def indexer_element(settings: PrecisionConfig, recipe: Recipe) -> str | None:
    """What the indexer's queries and keys are rounded to while `recipe` is in force: `e2m1`, `e4m3` or nothing."""
    asked = settings.model_extra or {}  # every pass asks, and `IndexerPrecisionKeys.of` is slow and cannot be compiled
    if recipe.qat if asked["fp4_indexer"] is None else asked["fp4_indexer"]:
        return "e2m1"
    return "e4m3" if asked["fp8_indexer"] and recipe.quantized else None


def warms_up(config: Config) -> bool:
    """Whether this run trains the indexers alone, to imitate dense attention."""
    return IndexerTrainingKeys.of(config.train).indexer_stage == "warmup"


class IndexedAttentionSpec(LayerSpec):
    """All that follows from having an `indexer`. A spec lists this base first, and then the attention it extends."""

    config_keys: ClassVar[tuple[type[LayerKeys], ...]] = (IndexerKeys, IndexerTrainingKeys, IndexerPrecisionKeys)
    auxiliary_loss = "indexer_loss"
    compiles = False
    addition = Addition(
        "indexer",
        "{source} has dense attention; the indexers are newly initialised, for train.indexer_stage=warmup to train",
    )

    def __init__(self, model: ModelConfig, block: int) -> None:
        super().__init__(model, block)
        keys = IndexerKeys.of(model)
        self.topk, self.index_heads, self.index_head_dim = keys.index_topk or 0, keys.index_n_heads, keys.index_head_dim

    @classmethod
    def is_in(cls, model: ModelConfig, block: int) -> bool:
        return super().is_in(model, block) and IndexerKeys.of(model).index_topk is not None

    @classmethod
    def check_model(cls, model: ModelConfig) -> None:
        keys = IndexerKeys.of(model)
        if not keys.index_topk:
            return
        if not model.q_lora_rank:
            raise ValueError("index_topk needs the query latent, which the indexer reads; try model.q_lora_rank=128")
        if keys.index_head_dim < model.qk_rope_head_dim:
            raise ValueError(f"index_head_dim is less than qk_rope_head_dim; try {model.qk_rope_head_dim} or more")
        kinds = [kind for kind in LAYER_KINDS if issubclass(kind, IndexedAttentionSpec)]
        if not any(kind.is_in(model, block) for kind in kinds for block in range(model.n_blocks)):
            raise ValueError(
                "index_topk has no effect, as no block has latent attention or another kind that takes an indexer; "
                "try model.index_topk=null"
            )

    @classmethod
    def check_run(cls, config: Config) -> None:
        keys = IndexerKeys.of(config.model)
        if warms_up(config) and (not keys.index_topk or config.train.freeze_trunk):
            raise UserError(
                "train.indexer_stage=warmup trains the indexers: set model.index_topk, and not freeze_trunk"
            )
        element = indexer_element(config.precision, config.precision.formats)
        if keys.index_topk and element and keys.index_head_dim.bit_count() > 1:
            size = 1 << keys.index_head_dim.bit_length()
            cause = "fp4_qat" if element == "e2m1" else "fp8_indexer"
            raise UserError(f"{cause} rotates the indexer by a Hadamard matrix; try model.index_head_dim={size}")

    @classmethod
    def keys_kept_from_run(cls, run: ModelConfig, source: ModelConfig, given: Collection[str]) -> dict[str, Any]:
        """A run may select another number of keys than its source. It sizes the indexer only if the source has none."""
        keys = IndexerKeys.of(run)
        free = ["index_topk"] if IndexerKeys.of(source).index_topk else IndexerKeys.model_fields
        return {name: getattr(keys, name) for name in free if keys.index_topk or f"model.{name}" in given}

    @classmethod
    def read_quantization_config(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{dtype}_indexer": settings.get("indexer_dtype") == dtype for dtype in ("fp4", "fp8")}

    def write_quantization_config(self, precision: PrecisionConfig) -> dict[str, Any]:
        element = indexer_element(precision, precision.formats)
        return {"indexer_dtype": "fp4" if element == "e2m1" else "fp8"} if element else {}

    def trained_alone(self, config: Config) -> str | None:
        return "indexer" if warms_up(config) else None

    def plan_notes(self, config: Config) -> Sequence[str]:
        if warms_up(config):
            return ["The indexers' warm-up is counted as a forward pass alone, which understates it."]
        return []


class SparseAttentionSpec(IndexedAttentionSpec, LatentAttentionSpec):
    module = "megatrain.model.layers.sparse_attention:SparseAttention"
    recomputed_projections = ()

    def parameters(self) -> Sequence[ParameterSpec]:
        width, normal, heads, size = self.model.hidden_size, self.normal, self.index_heads, self.index_head_dim
        indexer = [
            replace(
                linear_weight("wq_b", self.model.q_lora_rank or 0, heads * size, normal), head_parts=(HeadPart(size),)
            ),
            linear_weight("wk", width, size, normal),
            norm_weight("k_norm", size),
            ParameterSpec("k_norm.bias", (size,), Constant(0), SCALARS),
            linear_weight("weights_proj", width, heads, normal, compute=ComputeFormat.UNQUANTISED),
        ]
        return [*super().parameters(), *(parameter.under("indexer") for parameter in indexer)]

    def collectives(self) -> Sequence[tuple[str, Collective]]:
        gathered = [("indexer.wk", Collective.GATHER_OUTPUT), ("indexer.weights_proj", Collective.GATHER_OUTPUT)]
        return [*super().collectives(), *gathered]

    def context_traffic(self, work: Workload) -> ContextTraffic:
        """What the KV cache would hold, which includes the indexer's keys. Nothing is expanded."""
        return work.context_gather(work.tokens * self.cache_width)

    def kernel_cases(self, tp: int) -> LayerCases:
        heads, rank = self.model.num_attention_heads // tp, self.model.kv_lora_rank
        attention = heads, rank + self.model.qk_rope_head_dim, rank, self.topk, False
        indexer = self.index_heads, self.index_head_dim, self.topk
        return LayerCases("megatrain.kernels.sparse_attention:cases", (*attention, *indexer))

    def mixing_flops(self, seq_len: int) -> float:
        """The indexer scores every earlier key. The heads then read the selected ones in the latent space."""
        model, top = self.model, min(self.topk, seq_len)
        selected = top - top * (top - 1) / 2 / seq_len  # on average, as the first queries see fewer than `top` keys
        scoring = self.index_heads * self.index_head_dim * (seq_len + 1)
        return scoring + 2 * model.num_attention_heads * (2 * model.kv_lora_rank + model.qk_rope_head_dim) * selected

    @property
    def cache_width(self) -> int:
        return super().cache_width + self.index_head_dim

    @property
    def score_heads(self) -> int:
        return max(super().score_heads, self.index_heads)

    def decoding_flops(self, context: int) -> float:
        """It attends in the latent space in training too, so this is the average of a sequence twice as long."""
        return self.mixing_flops(2 * context - 1)

    def footprint(self, work: Workload) -> Footprint:
        model, tokens, value = self.model, work.tokens, work.value_bytes
        heads, top = model.num_attention_heads // work.tp, min(self.topk, work.seq_len)
        q_rank, kv_rank = model.q_lora_rank or 0, model.kv_lora_rank
        key_width = kv_rank + model.qk_rope_head_dim
        index_width = self.index_heads * self.index_head_dim

        # The bytes that are saved for each token.
        latents_and_key = (q_rank + 2 * key_width) * value
        queries = heads * (model.qk_head_dim + key_width) * value  # before and after they absorb the keys' projection
        summed_latents = heads * kv_rank * value
        indexer_gradient = index_width * value  # which its loss forms in forward
        selection = 4 * top  # 32-bit positions
        linear_inputs = (heads * model.v_head_dim + q_rank) * work.saved_bytes  # of o_proj and the indexer's wq_b
        saved = tokens * (latents_and_key + queries + summed_latents + indexer_gradient + selection + linear_inputs)
        saved += (work.cp - 1) * tokens * self.cache_width * value  # other ranks' keys; of the indexer's, the gradient
        # The norm's input, and its output for the indexer's weights_proj and wk.
        saved += work.own_tokens * model.hidden_size * (2 * value + (work.saved_bytes if work.quantized else 0))

        # The kernels take a run of queries at a time, and hold its selected keys and two copies of their gradient.
        # Selecting holds a run's scores instead.
        per_query = max(top * heads, top * key_width, work.seq_len)
        run = min(SPARSE_RUN_ON_GPU if work.gpu else SPARSE_RUN_ON_CPU, tokens * per_query)
        selected_keys = run * (2 * (work.widened_bytes or value) + FP32_BYTES)
        head_gradients = tokens * heads * (key_width + kv_rank) * value  # of the queries and the summed latents
        keys_gradient = work.cp * tokens * key_width * FP32_BYTES
        in_indexer_loss = tokens * (index_width * (value + work.widened_bytes) + FP32_BYTES * top)
        peak = saved + selected_keys + keys_gradient + max(head_gradients, in_indexer_loss)
        return Footprint(saved, peak, super().footprint(work).delayed + head_gradients)

    def extra_tensor_bytes(self, work: Workload) -> float:
        """The indexer's target is the attention of all heads, so the ranks gather their FP32 sums for each key."""
        return (work.tp - 1) * FP32_BYTES * work.tokens * min(self.topk, work.seq_len)
