"""The types of the config's keys, and the base class of its sections.

YAML scalars and command-line overrides both arrive as text, and a key's type decides what the text means. So `1e4` is
an integer for a size and a float for a rate.
"""

import re
from decimal import Decimal
from math import isqrt
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

LARGEST_FP32 = 3.4e38


class Section(BaseModel):
    """A group of keys: frozen, closed to unknown keys, and documented by its fields' docstrings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        """Every key that the section takes."""
        return cls.model_fields

    def replace(self, **keys: Any) -> Self:
        """A copy with other values, which are not checked."""
        return self.model_copy(update=keys)


def _whole_number(value: Any) -> Any:
    """Reads 1e4, 1.5e3 and 10,000 as integers."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
        return value.replace(",", "")
    if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE]\+?\d{1,2}", value):
        return Decimal(value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
        raise ValueError(f"{value} may be a fraction or {value.replace('.', '')}; write it without the dot")
    return value


def _none(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "none" else value


def _fits_fp32(value: float) -> float:
    if value > LARGEST_FP32:
        raise ValueError(f"{value:g} is too large for the 32-bit float that holds it; check the sign of its exponent")
    return value


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole_number)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole_number)]
NoneAsText = BeforeValidator(_none)
OptionalSize = Annotated[Size | None, NoneAsText]
Amount = Annotated[float, Field(ge=0)]
Rate = Annotated[Amount, AfterValidator(_fits_fp32)]
Positive = Annotated[float, Field(gt=0)]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _from_step_one(changes: dict[int, float]) -> dict[int, float]:
    if 1 not in changes:
        raise ValueError("a schedule needs a value for step 1, as in {1: 0.3, 5000: 0.1}")
    return changes


# A number, or {step: value, ...} where each value holds from its step on.
Stepwise = Annotated[
    dict[Size, Amount],
    BeforeValidator(lambda value: value if isinstance(value, dict) else {1: value}),
    AfterValidator(_from_step_one),
]
StepwiseRate = Annotated[Stepwise, AfterValidator(lambda changes: {s: _fits_fp32(v) for s, v in changes.items()})]


def value_at(changes: dict[int, float], step: int) -> float:
    """The value that a stepwise schedule has at this step."""
    return changes[max(start for start in changes if start <= step)]


def divisors(number: int) -> list[int]:
    """The divisors in order. Above 10¹⁰ some are left out, so that a huge number does not hang an error message."""
    return sorted({d for i in range(1, min(isqrt(number), 10**5) + 1) if number % i == 0 for d in (i, number // i)})


def nearest_divisor(number: int, near: int) -> int:
    return min(divisors(number), key=lambda d: abs(d - near))


def nearest_multiple(factor: int, near: int) -> int:
    return max(1, round(near / factor)) * factor
