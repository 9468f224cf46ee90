"""DeepSeek-V4: compressed attention, hyper-connections, and experts in every block, the first of them routed by hash.

Its folders name their tensors as DeepSeek's inference code does, and transformers renames them as it loads. Its
config.json comes in two forms: the release's, and the one that transformers saves. Both are read, and the first is
written.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

from megatrain.errors import UserError
from megatrain.export_formats import SCALE_SUFFIX
from megatrain.spec.families.rope_scaling import read_rope, write_rope
from megatrain.spec.family import Family, PublishedTensor, Settings, check_allowed
from megatrain.spec.layers.compressed_attention import (
    CompressedSparseAttentionSpec,
    CompressionKeys,
    HeavilyCompressedAttentionSpec,
    IndexedCompressedAttentionSpec,
    SlidingAttentionSpec,
)
from megatrain.spec.layers.moe import MoESpec
from megatrain.spec.model import HEAD

CSA, HCA = CompressedSparseAttentionSpec.layer_type, HeavilyCompressedAttentionSpec.layer_type
_TYPE_OF_RATIO = {0: SlidingAttentionSpec.layer_type, 4: CSA, 128: HCA}
_RATE_KEYS = {CSA: "compress_rate_csa", HCA: "compress_rate_hca"}
MOST_BLOCKS = 4096
"""A config that states more is refused afterwards, so no longer list of blocks is built for it."""

# From our names to those of transformers' modules, and from these to the release's. Each list is applied in order.
_TO_TRANSFORMERS = {
    "indexer.compressor": "indexer",
    "indexer.weights_proj": "indexer.scorer.weights_proj",
    "indexer": "compressor.indexer",
}
_TO_RELEASE = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "shared_head.norm": "norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"hc_head.hc_{name}": f"hc_head_{name}" for name in ("fn", "base", "scale")},
    **{f"{site}_hc.{name}": f"hc_{site}_{name}" for site in ("attn", "ffn") for name in ("fn", "base", "scale")},
    "compressor.indexer.scorer": "indexer",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "self_attn": "attn",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    **{f"{matrix}_proj": f"w{matrix}" for matrix in ("q_a", "q_b", "kv", "o_a", "o_b")},
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def _renamed(name: str, renamings: dict[str, str]) -> str:
    """Replaces whole words between the dots."""
    name = f".{name}."
    for old, new in renamings.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name[1:-1]


class DeepseekV4(Family):
    model_type = "deepseek_v4"
    architecture = "DeepseekV4ForCausalLM"
    layer_kinds = (SlidingAttentionSpec, HeavilyCompressedAttentionSpec, IndexedCompressedAttentionSpec, MoESpec)

    defaults: ClassVar[Settings] = {
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "num_hash_layers": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "num_attention_heads": 64,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rate_csa": 4,
        "compress_rate_hca": 128,
        "compress_rope_theta": 160000.0,
        "index_topk": 512,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-6,
        "num_nextn_predict_layers": 1,
        "tie_word_embeddings": False,
        "initializer_range": 0.02,
    }
    allowed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "scoring_func": ("sqrtsoftplus", "sigmoid"),
        "topk_method": ("noaux_tc",),
        # transformers ignores these three, and computes with these values.
        "n_shared_experts": (1,),
        "norm_topk_prob": (True,),
        "first_k_dense_replace": (0,),
    }
    derived_keys = (
        *("rope_parameters", "qk_rope_head_dim", "first_k_dense_replace"),
        *("intermediate_size", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "indexer_rope_interleave"),  # unused
    )
    constant_settings: ClassVar[Settings] = {"hidden_act": "silu", "num_key_value_heads": 1, "topk_method": "noaux_tc"}

    def resembles(self) -> bool:
        return bool(self.layers_of(SlidingAttentionSpec))

    def unsupported_sizes(self) -> list[str]:
        """transformers always has streams, a clamp and an indexer, and finds the rotary channels by a float's share."""
        model, values = self.model, self.model.model_dump()
        needed = ["hc_mult", "swiglu_limit", *["index_topk"] * bool(self.layers_of(CompressedSparseAttentionSpec))]
        rounds_down = int(self._head_dim * (model.qk_rope_head_dim / self._head_dim)) != model.qk_rope_head_dim
        keys = [key for key in needed if values[key] is None] + ["qk_rope_head_dim"] * rounds_down
        return keys + ["rope_parameters"] * (model.rope_parameters.rope_type not in ("default", "yarn"))

    @property
    def _head_dim(self) -> int:
        return self.model.head_dim or self.model.qk_head_dim

    # config.json

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        check_allowed(given, {"num_key_value_heads": (1,)})
        rates = {
            key: rate for kind, key in _RATE_KEYS.items() if (rate := (given.get("compress_rates") or {}).get(kind))
        }
        model: Settings = super().read_settings(rates | given) | {"first_k_dense_replace": 0}
        blocks = min(model["num_hidden_layers"], MOST_BLOCKS)
        model["layer_types"] = _read_layer_types(given, blocks)[:blocks]
        if CSA not in model["layer_types"]:
            model["index_topk"] = None
        if given.get("mlp_layer_types"):  # if the hashed blocks are not the first, the tensors will not fit
            model["num_hash_layers"] = given["mlp_layer_types"][:blocks].count("hash_moe")
        model["num_hash_layers"] = min(model["num_hash_layers"], blocks)
        return model | _read_rotary(given, model)

    def write_settings(self) -> Settings:
        model, keys = self.model, CompressionKeys.of(self.model)
        settings = {key: value for key, value in super().write_settings().items() if key not in _RATE_KEYS.values()}
        attention = [layer for layer in self.spec.layers if isinstance(layer, SlidingAttentionSpec)]
        return settings | {
            "head_dim": self._head_dim,
            "qk_rope_head_dim": model.qk_rope_head_dim,
            "index_topk": settings["index_topk"] or self.defaults["index_topk"],
            "compress_ratios": [layer.rate for layer in attention],
            # transformers knows only the ratios 0, 4 and 128, and prefers these two keys to them.
            "layer_types": [layer.layer_type for layer in attention[: model.num_hidden_layers]],
            "compress_rates": {kind: getattr(keys, key) for kind, key in _RATE_KEYS.items()},
            **write_rope(model.rope_parameters),
        }

    # Tensors

    def published_name(self, name: str) -> str:
        """The MTP modules are `mtp.0` and so on."""
        name = _renamed(_renamed(name, _TO_TRANSFORMERS), _TO_RELEASE)
        if (block := re.match(r"layers\.(\d+)", name)) and (depth := self.model.depth_of(int(block[1]))):
            return f"mtp.{depth - 1}{name[block.end() :]}"
        return name

    def usual_name(self, name: str) -> str:
        """transformers saves some names as its modules', and one as neither. The release calls scales `scale`."""
        name = _renamed(name.removeprefix("model."), _TO_RELEASE | {"attn.norm": "attn.kv_norm"})
        return re.sub(r"\.scale$", f".weight{SCALE_SUFFIX}", name)

    def repeated_tensors(self) -> Iterator[tuple[PublishedTensor, str]]:
        """Its MTP modules repeat nothing, which leaves a tied head."""
        return (pair for pair in super().repeated_tensors() if pair[0].name == self.published_name(HEAD))

    def engine_names(self, modules: Collection[str]) -> set[str]:
        """transformers asks by the names of its own modules."""
        ours = (name for each in self.spec.parameters.values() for name, _ in each.logical_matrices())
        wanted = (module for name in ours if self.published_name(module := name.removesuffix(".weight")) in modules)
        return {*modules, "lm_head", *(f"model.{_renamed(module, _TO_TRANSFORMERS)}" for module in wanted)}

    def engine_limits(self) -> Iterator[str]:
        yield "this folder has the names of DeepSeek's release; only transformers is known to load it"


def _read_layer_types(given: Settings, blocks: int) -> list[str | None]:
    """As transformers finds them. Its default order is that of neither release."""
    if given.get("layer_types"):
        return given["layer_types"]
    if not (ratios := given.get("compress_ratios")):
        return [CSA if block > 1 and block % 2 else HCA for block in range(blocks)]
    for ratio in ratios:
        check_allowed({"compress_ratios": ratio}, {"compress_ratios": tuple(_TYPE_OF_RATIO)})
    if len(ratios) < blocks or any(ratios[blocks:]):
        raise UserError(f"compress_ratios must have a ratio for each of {blocks} blocks, and then 0 for each of MTP")
    return [_TYPE_OF_RATIO[ratio] for ratio in ratios]


def _read_rotary(given: Settings, model: Settings) -> Settings:
    """Our keys for the rotary embedding. transformers saves one set for `main` layers and one for `compress` ones."""
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    share = (
        given.get("partial_rotary_factor") or given.get("qk_rope_head_dim", model["head_dim"] / 8) / model["head_dim"]
    )
    theta, compress_theta = given.get("rope_theta", 10000.0), model["compress_rope_theta"]
    magnitude: int | None = 1
    if "main" in rope and "compress" in rope:
        main, rope, magnitude = rope["main"], rope["compress"], None
        share, theta, compress_theta = rope.get("partial_rotary_factor", 1), main["rope_theta"], rope["rope_theta"]
        check_allowed(
            {"partial_rotary_factor": 1} | main, {"rope_type": ("default",), "partial_rotary_factor": (share,)}
        )
    # With a magnitude of 1, transformers ignores YaRN's temperatures.
    ignored = ("main", "compress", "partial_rotary_factor", "attention_factor", "mscale", "mscale_all_dim")
    scaling = {key: value for key, value in rope.items() if key not in ignored} | {"rope_theta": theta}
    parameters = read_rope({"rope_scaling": scaling}, model["max_position_embeddings"])
    check_allowed(parameters, {"rope_type": ("default", "yarn")})
    if parameters["rope_type"] == "yarn":
        check_allowed({"attention_factor": magnitude} | rope, {"attention_factor": (1,)})
    rotary_channels = int(model["head_dim"] * share)
    return {"rope_parameters": parameters, "compress_rope_theta": compress_theta, "qk_rope_head_dim": rotary_channels}
