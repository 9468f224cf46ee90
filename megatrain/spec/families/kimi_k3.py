"""Kimi K3: Kimi-Linear with attention residuals, output gates, bounded decay, SiTU and experts in a latent.

transformers has no class for it, so the names are those of Moonshot's release. That wraps the language model together
with a vision tower, which is neither read nor written. The language model's own config calls itself `kimi_linear`,
and transformers would take it for one. So an export always has the wrapper's form, and an import takes either.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import ClassVar

from megatrain.spec.families.kimi_linear import KimiLinear
from megatrain.spec.family import PublishedTensor, Settings
from megatrain.spec.layers.delta_attention import DeltaAttentionSpec
from megatrain.spec.parameters import ParameterSpec

WRAPPER = "language_model."
# What it adds to Kimi-Linear, each with the value that the release's code assumes if config.json is silent.
_SWITCHES: Settings = {
    "attn_res_block_size": None,
    "mla_use_output_gate": False,
    "linear_lower_bound": None,
    "linear_full_rank_gate": False,
    "hidden_act": "silu",
    "routed_expert_hidden_size": None,
}


class KimiK3(KimiLinear):
    model_type = "kimi_k3"
    architecture = "KimiK3ForConditionalGeneration"

    defaults = KimiLinear.defaults | _SWITCHES
    defaults |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0, "latent_moe_use_norm": True}
    allowed = KimiLinear.allowed | {"hidden_act": ("silu", "swish", "situ")}
    nested_keys = KimiLinear.nested_keys | {
        "linear_lower_bound": "gate_lower_bound",
        "linear_full_rank_gate": "use_full_rank_gate",
    }
    constant_settings: ClassVar[Settings] = {"moe_layer_freq": 1, "pad_token_id": None, "use_grouped_topk": True}
    unread_prefixes = ("vision_tower.", "mm_projector.")

    def resembles(self) -> bool:
        return super().resembles() and any(getattr(self.model, key) != off for key, off in _SWITCHES.items())

    @classmethod
    def recognises(cls, published: Settings) -> bool:
        has_its_type = published.get("model_type") == KimiLinear.model_type
        if not has_its_type and published.get("architectures") != [KimiLinear.architecture]:
            return False
        nested = published.get("linear_attn_config")
        given = published | (nested if isinstance(nested, dict) else {})
        switches = {key: given.get(cls.nested_keys.get(key, key)) for key in _SWITCHES}
        return switches.pop("hidden_act") == "situ" or any(switches.values())

    @classmethod
    def read_config(cls, published: Settings) -> Settings:
        return super().read_config(published.get("text_config", published))

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        """The release's code has defaults of its own for three keys, which count only if their part is there."""
        model = super().read_settings(given)
        if model["routed_expert_hidden_size"] is None:
            del model["latent_moe_use_norm"]
        else:
            model["latent_moe_use_norm"] = given.get("latent_moe_use_norm", False)
        del model["activation_situ_beta"], model["activation_situ_linear_beta"]
        if model["hidden_act"] == "situ":
            model["activation_situ_beta"] = given.get("activation_situ_beta") or 1.0
            model["activation_situ_linear_beta"] = given.get("activation_situ_linear_beta")
        return model

    def write_config(self) -> Settings:
        config = super().write_config()
        text = config | {"architectures": [KimiLinear.architecture], "model_type": KimiLinear.model_type}
        wrapper = {key: config[key] for key in ("architectures", "model_type", "tie_word_embeddings")}
        return wrapper | {"text_config": text}

    def published_name(self, name: str) -> str:
        return WRAPPER + re.sub(r"_res\.(proj|norm)$", r"_res_\1.weight", super().published_name(name))

    def usual_name(self, name: str) -> str:
        return WRAPPER + super().usual_name(name.removeprefix(WRAPPER))

    def _split(self, parameter: ParameterSpec) -> list[PublishedTensor]:
        """The decay rates are a plain vector."""
        return super()._split(replace(parameter, published_shape=()) if _is_rates(parameter.name) else parameter)

    def usual_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The release pads the decay rates to a head's width, and Kimi-Linear's code gives them four dimensions."""
        for layer in self.layers_of(DeltaAttentionSpec)[:1] if _is_rates(name) else ():
            assert isinstance(layer, DeltaAttentionSpec)
            if shape in ((max(layer.heads, layer.head_dim),), (1, 1, layer.heads, 1)):
                return (layer.heads,)
        return shape

    def engine_limits(self) -> Iterator[str]:
        yield (
            "this folder has the form of Kimi K3's release without its vision tower and its code; transformers 5.27 "
            "has no such model, and no serving engine has been tried on it"
        )

    def fp8_limits(self, kept_in_bf16: Collection[str]) -> Iterator[str]:
        yield "Kimi K3's release has no FP8, and packs its FP4 otherwise; for another program, export in bf16"


def _is_rates(name: str) -> bool:
    return name.endswith(".A_log")
