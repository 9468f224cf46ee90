"""How a kind of layer adds keys of its own to a section of the config.

To the user they are keys like any other: `model.NAME=VALUE` sets one, and it is checked, saved and documented with the
rest. In the code only the layer reads them, through its own `LayerKeys` class, so the sections need not know the layer.
"""

from functools import cache
from typing import ClassVar, Self

from pydantic import ConfigDict, model_validator
from pydantic.fields import FieldInfo

from megatrain.schema.fields import Section


class ExtensibleSection(Section):
    """A section that holds the layers' keys beside its own. Any other key is still an error."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        return cls.model_fields | _joined(keys_added_to(cls)).model_fields

    @model_validator(mode="after")
    def _check_and_complete_layer_keys(self) -> Self:
        given = self.model_extra
        assert given is not None
        given.update(_joined(keys_added_to(type(self))).model_validate(given))
        return self


class LayerKeys(Section):
    """Subclass this with a field and a docstring for each key, and list the class in the layer's spec."""

    extends: ClassVar[type[ExtensibleSection]]
    """The section that the keys belong to."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """Keys that a resumed run can never change. In the `model` section that holds for all keys anyway."""

    @classmethod
    def of(cls, section: ExtensibleSection) -> Self:
        """The values that a section has for these keys."""
        values = section.model_extra or {}
        return cls.model_construct(**{name: values[name] for name in cls.model_fields if name in values})


_ADDED: list[type[LayerKeys]] = []


def add_keys(keys: type[LayerKeys]) -> None:
    """From now on, the section that `keys` extends takes them."""
    if keys in _ADDED:  # two kinds of layer may share their keys
        return
    taken = set(keys.extends.model_fields).union(*(other.model_fields for other in keys_added_to(keys.extends)))
    if clashes := sorted(taken.intersection(keys.model_fields)):
        raise TypeError(f"{keys.__name__} declares {', '.join(clashes)}, which the config already has")
    _ADDED.append(keys)


def keys_added_to(section: type[Section]) -> tuple[type[LayerKeys], ...]:
    return tuple(keys for keys in _ADDED if keys.extends is section)


@cache
def _joined(parts: tuple[type[LayerKeys], ...]) -> type[Section]:
    """One section with the keys of all the parts, in their order."""
    return type("AddedKeys", (*reversed(parts), Section), {})
