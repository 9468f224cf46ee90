"""config.json, to and from our model config. Neither side ever reads a setting that it would compute differently."""

import json
import math
from pathlib import Path
from typing import Any

from megatrain import hub
from megatrain.config import ModelConfig
from megatrain.config.loading import validate
from megatrain.errors import UserError
from megatrain.files import expand_home, read_json
from megatrain.schema.model import RopeParameters
from megatrain.spec.sizes import TILE

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
V2, V3, V32, KIMI = "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_linear"
OWN = "megatrain"  # for what transformers cannot express; it refuses a model_type that it does not know
ARCHITECTURES = {
    V3: "DeepseekV3ForCausalLM",
    V2: "DeepseekV2ForCausalLM",
    V32: "DeepseekV32ForCausalLM",
    KIMI: "KimiLinearForCausalLM",
    OWN: "MegatrainForCausalLM",
}

# What transformers assumes where config.json is silent.
_V3_DEFAULTS: dict[str, Any] = {
    **{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048},
    **{"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_attention_heads": 128, "num_nextn_predict_layers": 1},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"routed_scaling_factor": 2.5, "norm_topk_prob": True, "scoring_func": "sigmoid", "rope_interleave": True},
    **{"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "initializer_range": 0.02},
}
_V2_DEFAULTS = _V3_DEFAULTS | {
    **{"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "moe_intermediate_size": 1407},
    **{"num_hidden_layers": 32, "first_k_dense_replace": 0, "num_attention_heads": 32, "num_nextn_predict_layers": 0},
    **{"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": None, "n_group": None, "topk_group": None},
    **{"routed_scaling_factor": 1.0, "norm_topk_prob": False, "scoring_func": "softmax"},
    "max_position_embeddings": 2048,
}
_V32_DEFAULTS = _V3_DEFAULTS | {
    **{"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    **{"max_position_embeddings": 163840, "num_nextn_predict_layers": 0},
}
_KIMI_DEFAULTS = _V3_DEFAULTS | {
    **{"vocab_size": 163840, "hidden_size": 2304, "intermediate_size": 9216, "moe_intermediate_size": 1024},
    **{"num_hidden_layers": 27, "first_k_dense_replace": 1, "num_attention_heads": 32, "num_nextn_predict_layers": 0},
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446, "q_lora_rank": None, "rms_norm_eps": 1e-5},
    **{"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "layer_types": None},
    **{"max_position_embeddings": 1048576, "mla_use_nope": True},
}
_DEFAULTS = {V3: _V3_DEFAULTS, V2: _V2_DEFAULTS, V32: _V32_DEFAULTS, KIMI: _KIMI_DEFAULTS}

# Kimi's names for our keys: at the top of config.json, and inside `linear_attn_config`.
_KIMI_NAMES = {
    **{"max_position_embeddings": "model_max_length", "norm_topk_prob": "moe_renormalize"},
    **{"n_group": "num_expert_group", "n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"},
    **{"num_experts_per_tok": "num_experts_per_token", "scoring_func": "moe_router_activation_func"},
}
_KIMI_LINEAR_NAMES = {
    **{"linear_num_heads": "num_heads", "linear_head_dim": "head_dim"},
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}

# The values that each setting may have, if it is given.
_V3_ALLOWED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "moe_layer_freq": (1,),
    "partial_rotary_factor": (1,),
    "mtp_hidden_states_first": (False,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
}
_V2_ALLOWED = _V3_ALLOWED | {
    "scoring_func": ("softmax",),
    "topk_method": ("greedy", "group_limited_greedy"),
    "norm_topk_prob": (False,),
    "rope_interleave": (True,),
}
_ALLOWED = {
    V3: _V3_ALLOWED,
    V2: _V2_ALLOWED,
    V32: _V3_ALLOWED | {"rope_interleave": (True,)},
    KIMI: _V3_ALLOWED | {"mla_use_nope": (True,), "num_nextn_predict_layers": (0,)},
}
_ROPE_ALLOWED: dict[str, tuple[Any, ...]] = {
    "attention_factor": (None,),
    "truncate": (True,),
    "partial_rotary_factor": (1,),
}
_FP8_ALLOWED: dict[str, tuple[Any, ...]] = {
    "quant_method": ("fp8",),
    "fmt": ("e4m3",),
    "activation_scheme": ("dynamic",),
    "weight_block_size": ([TILE, TILE],),
}


def local_model(given: str | Path, weights: bool = True) -> Path:
    """Where a model lies on this machine. A path is returned whether or not it exists, and a hub name is downloaded.

    The config comes first, so that a model which megatrain cannot read is refused before its weights are fetched.
    """
    if (name := hub.hub_name(given)) is None:
        return expand_home(given)
    folder = hub.download(name, hub.CONFIG_FILES)
    if not is_hf_folder(folder):
        raise UserError(f"{name} on the Hugging Face hub has no {CONFIG}")
    read_model_config(folder)
    if not weights:
        return folder
    read_quantization(folder)
    return hub.download(name, (*hub.CONFIG_FILES, *hub.TOKENIZER_FILES, *hub.WEIGHT_FILES))


def is_hf_folder(path: str | Path) -> bool:
    return (expand_home(path) / CONFIG).is_file()


def _config_file(path: str | Path) -> Path:
    """`path` is a folder, or the JSON file itself under any name."""
    path = expand_home(path)
    return path if path.is_file() else path / CONFIG


def read_architecture(path: str | Path) -> str:
    """One of ARCHITECTURES."""
    tree = read_json(file := _config_file(path))
    named = tree.get("architectures") or [ARCHITECTURES.get(str(tree.get("model_type")), tree.get("model_type"))]
    for kind, name in ARCHITECTURES.items():
        if named == [name]:
            return kind
    raise UserError(
        f"{file} has the unsupported architecture {named} (model_type {tree.get('model_type')}); "
        f"megatrain reads {', '.join(ARCHITECTURES.values())}"
    )


def read_model_config(path: str | Path) -> ModelConfig:
    """The shape that a config.json or its folder gives. Its MTP depth is as stated there, with or without weights."""
    kind, tree = read_architecture(path), read_json(file := _config_file(path))
    try:
        return validate(ModelConfig, tree.get("model", "nothing") if kind == OWN else _read_fields(tree, kind))
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"cannot use {file}: {error}") from None


def _read_fields(tree: dict[str, Any], kind: str) -> dict[str, Any]:
    linear = tree.get("linear_attn_config") or {}
    for names, given in ((_KIMI_NAMES, tree), (_KIMI_LINEAR_NAMES, linear)) if kind == KIMI else ():
        tree |= {ours: given[theirs] for ours, theirs in names.items() if theirs in given}
    for theirs, ours in (("num_mtp_layers", "num_nextn_predict_layers"), ("num_local_experts", "n_routed_experts")):
        tree = ({ours: tree[theirs]} if theirs in tree else {}) | tree
    _check(tree, _ALLOWED[kind])
    fields = {key: tree.get(key, default) for key, default in _DEFAULTS[kind].items()}
    fields["n_shared_experts"] = fields["n_shared_experts"] or 0
    if kind == V2 and tree.get("topk_method", "greedy") == "greedy":
        fields |= {"n_group": 1, "topk_group": 1}
    if kind in (V32, KIMI) and tree.get("mlp_layer_types"):  # if they are not the first, the tensors will not fit
        fields["first_k_dense_replace"] = tree["mlp_layer_types"].count("dense")
    if kind != KIMI:
        return fields | {"rope_parameters": _read_rope(tree, fields["max_position_embeddings"])}
    numbers = range(1, min(fields["num_hidden_layers"], 4096) + 1)
    full = linear.get("full_attn_layers", numbers[4::4])
    listed = ["full_attention" if number in full else "linear_attention" for number in numbers]
    return fields | {"layer_types": fields["layer_types"] or listed}


def read_quantization(folder: Path) -> dict[str, Any]:
    """`quantization_config`, or nothing if the folder is not quantised."""
    settings = read_json(folder / CONFIG).get("quantization_config") or {}
    try:
        if not isinstance(settings, dict):
            raise TypeError(f"it must be an object with a quant_method, and is {json.dumps(settings)[:60]}")
        _check(settings, _FP8_ALLOWED)
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot use the quantization_config of {folder / CONFIG}: {error}") from None
    return settings


def _check(tree: dict[str, Any], allowed: dict[str, tuple[Any, ...]]) -> None:
    for key, values in allowed.items():
        if key in tree and tree[key] not in values:
            raise UserError(f"{key}={json.dumps(tree[key])} is not supported; only {json.dumps(values)[1:-1]} is")


def _read_rope(tree: dict[str, Any], context: int) -> dict[str, Any]:
    """DeepSeek's releases have `rope_theta` and `rope_scaling`; transformers 5 saves `rope_parameters`."""
    given = dict(tree.get("rope_scaling") or tree.get("rope_parameters") or {})
    _check(given, _ROPE_ALLOWED)
    rope = {"rope_type": given.pop("type", "default"), "rope_theta": tree.get("rope_theta", 10000.0)}
    rope |= {key: value for key, value in given.items() if value is not None and key not in _ROPE_ALLOWED}
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", context / rope.setdefault("original_max_position_embeddings", context))
    return rope


def nearest_architecture(config: ModelConfig) -> tuple[str, list[str]]:
    """The model of transformers that is most like this one, and the settings that it would compute differently."""
    hybrid = config.mla_use_nope or "linear_attention" in config.layer_types
    kind = KIMI if hybrid else V32 if config.index_topk else V2 if config.scoring_func == "softmax" else V3
    tree, allowed = config.model_dump(mode="json"), _ALLOWED[kind]
    # Every architecture takes these two, or under `mla_use_nope` ignores the second.
    unused = {"layer_types", "rope_parameters"}
    parts = {"index_": config.index_topk, "linear_": hybrid, "engram_": config.engram_layers}
    for prefix, used in (parts | {"mtp_": config.num_nextn_predict_layers}).items():
        unused |= {key for key in tree if key.startswith(prefix) and not used}
    beyond = config.model_dump(exclude={*_DEFAULTS[kind], *unused}, exclude_defaults=True)
    keys = [*beyond, *(key for key in tree if key in allowed and tree[key] not in allowed[key])]
    if kind == V2 and config.hidden_size % config.num_attention_heads:
        keys.append("num_attention_heads")
    if kind != V2 and config.n_routed_experts == 1 and config.is_moe(config.n_blocks - 1):  # it ranks the best two
        keys.append("n_routed_experts")
    return kind, [f"model.{key}={json.dumps(tree[key])}" for key in keys]


def published_config(config: ModelConfig, kind: str) -> dict[str, Any]:
    """The model's part of config.json."""
    tree: dict[str, Any] = {"architectures": [ARCHITECTURES[kind]], "model_type": kind}
    if kind == OWN:
        return tree | {"model": config.model_dump(mode="json")}
    tree |= config.model_dump(include=set(_DEFAULTS[kind]) - {"layer_types"})
    tree |= {"num_key_value_heads": config.num_attention_heads, "hidden_act": "silu", "moe_layer_freq": 1}
    if config.n_group == config.n_routed_experts:  # groups of one limit nothing, and transformers cannot rank them
        tree |= {"n_group": 1, "topk_group": 1}
    if kind == KIMI:
        linear = {theirs: tree.pop(ours) for ours, theirs in _KIMI_LINEAR_NAMES.items()}
        for key, attention in (("kda_layers", "linear_attention"), ("full_attn_layers", "full_attention")):
            linear[key] = [block + 1 for block in range(config.n_blocks) if config.layer_type_of(block) == attention]
        renamed = {_KIMI_NAMES.get(key, key): value for key, value in tree.items()}
        return renamed | {"linear_attn_config": linear, "pad_token_id": None}
    tree["rope_theta"] = config.rope_parameters.rope_theta
    return tree | {
        "rope_scaling": _published_yarn(config.rope_parameters),
        "topk_method": "noaux_tc" if kind != V2 else "group_limited_greedy" if tree["n_group"] > 1 else "greedy",
        "attention_bias": False,
    }


def _published_yarn(rope: RopeParameters) -> dict[str, Any] | None:
    """`rope_scaling`, with temperatures that mean the same to transformers, vLLM and SGLang.

    With T(m) = 1 + 0.1·m·ln(factor), the engines always scale the rotary channels by T(mscale) / T(mscale_all_dim),
    and take 1 and 0 for missing keys. transformers and megatrain do so only if neither is 0, and otherwise use T(1).
    """
    if rope.rope_type != "yarn":
        return None
    tree = {"type": "yarn", **rope.model_dump(exclude={"rope_type", "rope_theta", "mscale", "mscale_all_dim"})}
    if not (whole := rope.mscale_all_dim):
        return tree
    # In place of an unset mscale, the one for which T(mscale) = T(1)·T(mscale_all_dim).
    return tree | {"mscale": rope.mscale or 1 + whole + 0.1 * whole * math.log(rope.factor), "mscale_all_dim": whole}
