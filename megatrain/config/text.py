"""YAML as people write it: scalars stay text for the schema to read, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from megatrain.errors import UserError

MAX_FILE_BYTES, MAX_VALUES = 1 << 20, 100_000


class _Loader(yaml.SafeLoader):
    # YAML 1.1 would read 1e-4 as text, 010 as 8 and `no` as false, whatever the key.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise yaml.YAMLError(f"the key {name} is repeated, on lines {lines[name]} and {line}; keep one")
            lines[name] = line
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def _check_size(root: yaml.Node) -> None:
    """Aliases can make a small file endless."""
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
    raise yaml.YAMLError(f"it holds more than {MAX_VALUES} values")


def parse_yaml(source: str | bytes, origin: str) -> Any:
    try:
        loader = _Loader(source)
        if (root := loader.get_single_node()) is None:
            return None
        _check_size(root)
        return loader.construct_document(root)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"cannot read {origin}: {error}") from None


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than 1 MiB; it must hold {what}")
    if not isinstance(tree := parse_yaml(path.read_bytes(), str(path)) or {}, dict):
        raise UserError(f"{path} must hold {what}")
    return tree
