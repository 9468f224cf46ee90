"""Translates `model.rope_parameters` to and from config.json, for any family that rotates.

DeepSeek's releases have `rope_theta` and `rope_scaling`, and transformers 5 saves `rope_parameters`. Both forms are
read, and the first is written.
"""

import math

from megatrain.schema.model import ROPE_KEYS, RopeParameters
from megatrain.spec.family import AllowedValues, Settings, check_allowed

_ALLOWED: AllowedValues = {"attention_factor": (None,), "truncate": (True,), "partial_rotary_factor": (1,)}


def read_rope(config: Settings, max_positions: int) -> Settings:
    """Our `rope_parameters` for the contents of a config.json. Missing keys are set as transformers would."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    check_allowed(given, _ALLOWED)
    rope = {"rope_type": given.pop("type", "default"), "rope_theta": config.get("rope_theta", 10000.0)}
    rope |= {key: value for key, value in given.items() if value is not None and key not in _ALLOWED}
    if rope["rope_type"] != "default":
        if stated_beside := config.get("original_max_position_embeddings"):  # transformers prefers this one
            rope["original_max_position_embeddings"] = stated_beside
        original_context = rope.setdefault("original_max_position_embeddings", max_positions)
        rope.setdefault("factor", max_positions / original_context)
    return rope


def write_rope(rope: RopeParameters) -> Settings:
    """The keys of config.json that describe the rotary embedding."""
    scaling = None
    if rope.rope_type == "yarn":
        scaling = _write_yarn(rope)
    elif rope.rope_type != "default":
        scaling = rope.model_dump(include={"rope_type", *ROPE_KEYS[rope.rope_type]})
    return {"rope_theta": rope.rope_theta, "rope_scaling": scaling}


def _write_yarn(rope: RopeParameters) -> Settings:
    """`rope_scaling`, with temperatures that mean the same to transformers, vLLM and SGLang.

    With T(m) = 1 + 0.1·m·ln(factor), the engines always scale the rotary channels by T(mscale) / T(mscale_all_dim),
    and take 1 and 0 for missing keys. transformers and megatrain do so only if neither is 0, and otherwise use T(1).
    """
    scaling = {"type": "yarn", **rope.model_dump(include=set(ROPE_KEYS["yarn"]), exclude={"mscale", "mscale_all_dim"})}
    all_dim = rope.mscale_all_dim
    if not all_dim:
        return scaling
    # In place of an unset mscale, the one for which T(mscale) = T(1)·T(mscale_all_dim).
    mscale = rope.mscale or 1 + all_dim + 0.1 * all_dim * math.log(rope.factor)
    return scaling | {"mscale": mscale, "mscale_all_dim": all_dim}
