"""The model families that megatrain imports and exports. `megatrain.spec.family` says what a family declares."""

from megatrain.schema.model import ModelConfig
from megatrain.spec.families.deepseek_v2 import DeepseekV2
from megatrain.spec.families.deepseek_v3 import DeepseekV3
from megatrain.spec.families.deepseek_v4 import DeepseekV4
from megatrain.spec.families.deepseek_v32 import DeepseekV32, GlmMoeDsa
from megatrain.spec.families.glm4_moe_lite import Glm4MoeLite
from megatrain.spec.families.kimi_k3 import KimiK3
from megatrain.spec.families.kimi_linear import KimiLinear
from megatrain.spec.families.llama import Glm4Moe, Llama, MiniMaxM2, Qwen3, Qwen3Moe
from megatrain.spec.families.own_form import OwnForm
from megatrain.spec.family import Family

FAMILIES: tuple[type[Family], ...] = (
    DeepseekV3,
    Glm4MoeLite,
    DeepseekV2,
    DeepseekV32,
    GlmMoeDsa,
    KimiLinear,
    KimiK3,
    Llama,
    Qwen3,
    Glm4Moe,
    Qwen3Moe,
    MiniMaxM2,
    DeepseekV4,
    OwnForm,
)
"""From the most general to the most particular, since a model exports as the last one that it resembles."""


def nearest_family(model: ModelConfig) -> Family:
    """The model as a member of the family of transformers that is most like it. It may still not belong there."""
    candidates = (family(model) for family in reversed(FAMILIES))
    return next(candidate for candidate in candidates if candidate.resembles())
