"""The function that joins the two halves of every MLP's first projection: SwiGLU, with or without a clamp, or SiTU.

Each is a factor of the gate times a factor of up:

    SwiGLU                      gate · σ(gate)                  × up
    clamped (DeepSeek-V4)       the same of min(gate, limit)    × clamp(up, −limit, limit)
    SiTU (Kimi K3)              β · tanh(gate / β) · σ(gate)    × λ · tanh(up / λ)

`kernels/activations.py` has the arithmetic.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import field_validator

from megatrain.schema.fields import NoneAsText, Positive
from megatrain.schema.layer_keys import LayerKeys
from megatrain.schema.model import ModelConfig


class ActivationKeys(LayerKeys):
    extends = ModelConfig

    hidden_act: Literal["silu", "situ"] = "silu"
    """The [activation](experts.md#activations) of every MLP and expert: `silu` is SwiGLU, and `situ` is Kimi K3's."""
    swiglu_limit: Annotated[Positive | None, NoneAsText] = None
    """Clamps SwiGLU's gate from above, and its other half on both sides, as DeepSeek-V4 does at 10."""
    activation_situ_beta: Positive = 4.0
    """SiTU's soft limit on the gate."""
    activation_situ_linear_beta: Annotated[Positive | None, NoneAsText] = 25.0
    """SiTU's soft limit on the other half; `null` leaves that as it is."""

    @field_validator("hidden_act", mode="before")
    @classmethod
    def _is_known(cls, given: Any) -> str:
        name = str(given).lower()
        if name not in ("silu", "swish", "situ"):
            raise ValueError(f"{given} is not supported; try model.hidden_act=silu, or situ")
        return "silu" if name == "swish" else name

    def check(self) -> None:
        """Raises ValueError for a key that the chosen activation would ignore."""
        changed = sorted(self.model_dump(exclude_defaults=True, exclude={"hidden_act", "swiglu_limit"}))
        if self.hidden_act == "silu" and changed:
            raise ValueError(f"{', '.join(changed)} has no effect without model.hidden_act=situ")
        if self.hidden_act == "situ" and self.swiglu_limit is not None:
            raise ValueError("hidden_act=situ has limits of its own, and takes no clamp; try model.swiglu_limit=null")


@dataclass(frozen=True)
class Activation:
    """The bounds on gate and up. With none it is plain SwiGLU."""

    limit: float | None = None
    """The hard one, on both."""
    gate_cap: float | None = None
    up_cap: float | None = None
    """The soft ones, β and λ."""

    @property
    def gate_bound(self) -> float | None:
        """The gate's bound of either kind."""
        return self.limit or self.gate_cap

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        keys = ActivationKeys.of(model)
        if keys.hidden_act == "situ":
            return cls(gate_cap=keys.activation_situ_beta, up_cap=keys.activation_situ_linear_beta)
        return cls(limit=keys.swiglu_limit)


SWIGLU = Activation()
