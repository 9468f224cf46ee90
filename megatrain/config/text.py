"""Parses the YAML of config files, overrides and device files.

It uses PyYAML's safe loader, with three changes. Scalars other than null stay strings, so that each key's type in the
schema decides what its text means. A repeated key is an error, where PyYAML would keep the last. And aliases may not
expand a small file into an enormous tree.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from megatrain.errors import UserError

MAX_FILE_BYTES = 1 << 20
MAX_EXPANDED_SIZE = 4 * MAX_FILE_BYTES


class _Loader(yaml.SafeLoader):
    # YAML 1.1 would read 1e-4 as text, 010 as 8 and `no` as false, whatever the key.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        # Roughly the characters that the text so far, and each finished node, would have with aliases written out.
        self._size = 0
        self._node_sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        size_before = self._size
        node: Any = super().compose_node(parent, index)
        if is_alias:
            # A node that is not finished yet would contain itself, without end.
            self._size += self._node_sizes.get(node, MAX_EXPANDED_SIZE)
            if self._size >= MAX_EXPANDED_SIZE:
                raise yaml.YAMLError(f"its aliases expand it to more than {MAX_EXPANDED_SIZE >> 20} MiB")
        else:
            self._size += 1 + len(node.value)
            self._node_sizes[node] = self._size - size_before
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(name, str):
                raise yaml.YAMLError(f"a key must be plain text, and that on line {line} is a list or a mapping")
            if name in lines:
                raise yaml.YAMLError(f"the key {name} is repeated, on lines {lines[name]} and {line}; keep one")
            lines[name] = line
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """The dicts, lists and strings of a YAML document. `origin` names the file or key in an error."""
    try:
        return yaml.load(source, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"cannot read {origin}: {error}") from None


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    """Reads a YAML file that must hold a mapping or nothing. `what` completes the error "it must hold ..."."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than 1 MiB; it must hold {what}")
    if not isinstance(tree := parse_yaml(path.read_bytes(), str(path)) or {}, dict):
        raise UserError(f"{path} must hold {what}")
    return tree
