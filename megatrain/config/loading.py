"""From a preset or file, and overrides, to a checked Config."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError

from megatrain.config.text import MAX_FILE_BYTES, parse_yaml, read_mapping
from megatrain.errors import UserError, did_you_mean
from megatrain.files import expand_home, read_json
from megatrain.schema.config import Config
from megatrain.schema.fields import Section

S = TypeVar("S", bound=Section)
Tree = dict[str, Any]
PUBLISHED = "config.json"


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("megatrain.presets"))).glob("*.yaml"))}


@dataclass(frozen=True)
class ConfigRequest:
    """`[CONFIG] [section.key=value ...]`, with the layers kept apart. Each layer beats the one before it."""

    file: Path | None
    """CONFIG, unless it is a preset or was left out."""
    preset: str | None
    """The preset that CONFIG or its bases name."""
    defaults: Tree
    """The keys of that preset, or of `tiny` without a CONFIG, and the default `run.dir`."""
    bases: Tree
    own: Tree
    """The keys of `file` itself."""
    overrides: Tree
    names_folder: bool = False
    """Whether CONFIG was a run's folder or a checkpoint, and `file` is the config that was saved in it."""

    @property
    def given(self) -> Tree:
        """What the user set, in their files and on the command line, as opposed to a preset or a default."""
        return merge(self.bases, self.own, self.overrides)

    @property
    def tree(self) -> Tree:
        return merge(self.defaults, self.given)


def load_config(arguments: Sequence[str] = ()) -> Config:
    """Reads `[CONFIG] [section.key=value ...]`."""
    return validate(Config, read_request(arguments).tree)


def names_config(arguments: Sequence[str]) -> bool:
    """Whether the first argument is a CONFIG, and not an override."""
    return bool(arguments) and ("=" not in arguments[0] or "/" in arguments[0].partition("=")[0])


def read_request(arguments: Sequence[str], read_published: Callable[[Path], Tree] | None = None) -> ConfigRequest:
    """`read_published` gives the model section for a Hugging Face config.json, which may then be CONFIG or a base."""
    named = names_config(arguments)
    top = _find(arguments[0], Path()) if named else presets()["tiny"]
    files = list(_read_files(top, (), read_published))
    in_presets = [(path, tree) for path, tree in files if path in presets().values()]
    *bases, own = [tree for path, tree in files if path not in presets().values()] or [{}]
    name = top.absolute().parent.name if top.name == PUBLISHED else top.stem
    return ConfigRequest(
        file=None if top in presets().values() else top,
        preset=in_presets[-1][0].stem if named and in_presets else None,
        defaults=merge({"run": {"dir": f"runs/{name}"}}, *(tree for _, tree in in_presets)),
        bases=merge(*bases),
        own=own,
        overrides=_read_overrides(arguments[named:]),
    )


def with_overrides(config: Config, *overrides: str) -> Config:
    return validate(Config, merge(config.model_dump(mode="json"), _read_overrides(overrides)))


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
    path = folder / expand_home(name)
    if path.is_file():
        return path
    if name in presets():
        return presets()[name]
    if (path / PUBLISHED).is_file():
        return path / PUBLISHED
    if path.is_dir():
        raise UserError(f"{name} is a folder; give a YAML file, such as {path / 'config.yaml'}, or a preset's name")
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise UserError(f"no config file or preset is named {name}. {did_you_mean(name, [*presets(), *nearby])}")


def _read_files(
    path: Path, children: tuple[Path, ...], read_published: Callable[[Path], Tree] | None
) -> Iterator[tuple[Path, Tree]]:
    """A file's bases and then the file, each with its keys."""
    if path.resolve() in children:
        raise UserError(f"{path} is its own base")
    if _is_published(path):
        if not read_published:
            raise UserError(f"{path} is a Hugging Face config, which only the commands read; give a YAML file")
        yield path, {"model": read_published(path)}
        return
    tree = read_mapping(path, f"sections such as `model:` and `train:`. If it is data, give it as data.path={path}")
    if base := tree.pop("base", None):
        yield from _read_files(_find(str(base), path.parent), (*children, path.resolve()), read_published)
    yield path, {name: keys for name, keys in tree.items() if keys is not None or name not in Config.model_fields}


def _is_published(path: Path) -> bool:
    if path.suffix != ".json" or path.stat().st_size > MAX_FILE_BYTES:
        return False
    try:
        return bool({"architectures", "model_type"} & read_json(path).keys())
    except UserError:  # it is then read as YAML, whose errors name the line
        return False


def _read_overrides(overrides: Sequence[str]) -> Tree:
    """Of a key that is given twice the last value counts, so that a wrapper script can append its own."""
    texts: dict[str, str] = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (equals and text):
            raise UserError(f"{override!r} is not of the form section.key=value (write null for no value)")
        texts.pop(key, None)
        texts[key] = text
    tree: Tree = {}
    for key, text in texts.items():
        # Only lists, mappings and null are YAML, so a path may hold `#` or `: `.
        value: Any = parse_yaml(text, key) if text[0] in "[{\"'" or text.lower() == "null" else text
        for name in reversed(key.split(".")):
            value = {name: value}
        tree = merge(tree, value)
    return tree


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and not any(str(key)[:1].isdigit() for key in value)


def merge(*layers: Tree) -> Tree:
    """Each layer's keys replace those of the layers before it. Sections are merged key by key."""
    merged: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            both = _is_section(merged.get(key)) and (_is_section(value) or (value == {} and key in Config.model_fields))
            merged[key] = merge(merged[key], value) if both else value
    return merged


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def known_keys(schema: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in schema.all_fields().items():
        yield prefix + name
        for section in sections_in(field.annotation):
            yield from known_keys(section, f"{prefix}{name}.")


def _explain(schema: type[Section], problem: Mapping[str, Any]) -> str:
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
