"""From a preset or file, and overrides, to a checked Config."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from megatrain.config.schema import Config
from megatrain.config.text import parse_yaml, read_mapping
from megatrain.errors import UserError, did_you_mean

S = TypeVar("S", bound=BaseModel)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("megatrain.presets"))).glob("*.yaml"))}


def load_config(arguments: Sequence[str] = ()) -> Config:
    """Reads `[CONFIG] [section.key=value ...]`."""
    path, overrides = _split(arguments)
    tree = _merge({"run": {"dir": f"runs/{path.stem}"}}, _read_file(path, ()))
    return validate(Config, _merge(tree, _read_overrides(overrides)))


def given_keys(arguments: Sequence[str]) -> set[str]:
    """The dotted keys that the user's own file and overrides set, as opposed to a preset or a default."""
    path, overrides = _split(arguments)
    own = {} if path in presets().values() else parse_yaml(path.read_bytes(), str(path)) or {}
    return set(flatten(own)) | set(flatten(_read_overrides(overrides)))


def _split(arguments: Sequence[str]) -> tuple[Path, Sequence[str]]:
    if arguments and ("=" not in arguments[0] or "/" in arguments[0].partition("=")[0]):
        return _find(arguments[0], Path()), arguments[1:]
    return presets()["tiny"], arguments


def with_overrides(config: Config, *overrides: str) -> Config:
    return validate(Config, _merge(config.model_dump(mode="json"), _read_overrides(overrides)))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. A schedule stays one value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if _is_section(value) else {f"{prefix}{key}": value}
    return flat


def validate(schema: type[S], tree: Any) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_explain(schema, problem) for problem in error.errors()[:20])) from None


def _find(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if name in presets():
        return presets()[name]
    if path.is_dir():
        raise UserError(f"{name} is a folder; give a YAML file, such as {path / 'config.yaml'}, or a preset's name")
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise UserError(f"no config file or preset is named {name}. {did_you_mean(name, [*presets(), *nearby])}")


def _read_file(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} is its own base")
    tree = read_mapping(path, f"sections such as `model:` and `train:`. If it is data, give it as data.path={path}")
    base = tree.pop("base", None)
    sections = {name: keys for name, keys in tree.items() if keys is not None or name not in Config.model_fields}
    return _merge(_read_file(_find(str(base), path.parent), (*children, path.resolve())) if base else {}, sections)


def _read_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    seen: set[str] = set()
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (equals and text):
            raise UserError(f"{override!r} is not of the form section.key=value (write null for no value)")
        if key in seen:
            raise UserError(f"the key {key} is repeated on the command line; keep one")
        seen.add(key)
        # Only lists, mappings and null are YAML, so a path may hold `#` or `: `.
        value: Any = parse_yaml(text, key) if text[0] in "[{\"'" or text.lower() == "null" else text
        for name in reversed(key.split(".")):
            value = {name: value}
        tree = _merge(tree, value)
    return tree


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and not any(str(key)[:1].isdigit() for key in value)


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        merged[key] = _merge(base[key], value) if _is_section(base.get(key)) and _is_section(value) else value
    return merged


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def known_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        for section in sections_in(field.annotation):
            yield from known_keys(section, f"{prefix}{name}.")


def _explain(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    names = [part for part in problem["loc"] if isinstance(part, str) and part != "[key]"]
    key, given = ".".join(names), problem["input"]
    if problem["type"] == "extra_forbidden":
        keys, parent = list(known_keys(schema)), key.removesuffix(names[-1])
        if key in keys:
            return f"write {key} as nested keys: `{key.replace('.', ':` then, indented, `')}:`"
        if elsewhere := [known for known in keys if known.rpartition(".")[2] == names[-1]]:
            return f"unknown key {key}. Did you mean {' or '.join(elsewhere)}?"
        siblings = [known.removeprefix(parent) for known in keys if known.rpartition(".")[0] == parent[:-1]]
        return f"unknown key {key}. {did_you_mean(names[-1], siblings).replace('mean ', 'mean ' + parent)}"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key} cannot be {given}. {did_you_mean(str(given), choices)}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "model_type":
        return f"{key} is a section, and needs keys under it; got {str(given)[:80]}"
    return f"{key}={str(given)[:80]}: {problem['msg'].replace('Input', 'the value')}"
