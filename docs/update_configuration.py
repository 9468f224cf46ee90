"""Rewrites the tables of keys in configuration.md from the schema. A test fails if they are out of date."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from megatrain.config import Config
from megatrain.config.loading import sections_in
from megatrain.schema.fields import Section

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- The rest of this page is written by docs/update_configuration.py. -->\n"


def _shown(value: Any) -> str:
    if isinstance(value, dict) and list(value) == [1]:
        value = value[1]
    return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]


def _rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.all_fields().items():
        if field.description:
            default = "required" if field.is_required() else f"`{_shown(field.default)}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            yield f"| `{prefix}{name}` | {default} | {' '.join(field.description.split())}{listed} |\n"
        for inner in sections_in(field.annotation):
            yield from _rows(inner, f"{prefix}{name}.")


def page() -> str:
    text = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    for name, section in Config():
        text += f"\n## `{name}`\n\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(_rows(type(section)))
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
