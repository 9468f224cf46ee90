"""Turns a command line of the form `[CONFIG] [section.key=value ...]` into a checked `Config`.

1. `read_request` finds CONFIG, follows its chain of `base:` files, and parses the overrides. It keeps them apart, since
   a resume must know which keys the user set.
2. `merge` lays them over each other, as trees of plain dicts whose values are still text.
3. `validate` has the schema read that tree, and rewords pydantic's errors in terms of keys.
"""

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
HF_CONFIG = "config.json"


def presets() -> dict[str, Path]:
    """The YAML file of each built-in preset, by name."""
    return {path.stem: path for path in sorted(Path(str(resources.files("megatrain.presets"))).glob("*.yaml"))}


@dataclass(frozen=True)
class ConfigRequest:
    """A parsed command line, before it is merged and checked.

    `defaults`, `bases`, `own` and `overrides` are trees of keys, and each beats those before it.
    """

    file: Path | None
    """CONFIG, unless it is a preset or was left out."""
    preset: str | None
    """The preset that CONFIG or its bases name."""
    defaults: Tree
    """The keys of that preset, or of `tiny` without a CONFIG, and the default `run.dir`."""
    bases: Tree
    """The keys of the user's files that `file` builds on through `base:`."""
    own: Tree
    """The keys of `file` itself."""
    overrides: Tree
    """The keys given on the command line."""
    files: tuple[tuple[Path, Tree], ...] = ()
    """The files that make up `bases` and `own`, each with its keys. The deepest base comes first."""
    names_folder: bool = False
    """Whether CONFIG was a run's folder or a checkpoint, and `file` is the config that was saved in it."""

    @property
    def given(self) -> Tree:
        """What the user set, in their files and on the command line, as opposed to a preset or a default."""
        return merge(self.bases, self.own, self.overrides)

    @property
    def tree(self) -> Tree:
        """All the keys, merged."""
        return merge(self.defaults, self.given)


def load_config(arguments: Sequence[str] = ()) -> Config:
    """The config for `[CONFIG] [section.key=value ...]`. CONFIG is a YAML file or a preset, and `tiny` by default."""
    return validate(Config, read_request(arguments).tree)


def names_config(arguments: Sequence[str]) -> bool:
    """Whether the first argument is a CONFIG and not an override. A path may hold `=` after a slash."""
    return bool(arguments) and ("=" not in arguments[0] or "/" in arguments[0].partition("=")[0])


def read_request(arguments: Sequence[str], read_published: Callable[[Path], Tree] | None = None) -> ConfigRequest:
    """Reads the files and overrides of `[CONFIG] [section.key=value ...]`, without checking the keys.

    `read_published` gives the model section for a Hugging Face config.json, which may then be CONFIG or a base.
    """
    named = names_config(arguments)
    top = _find_config_file(arguments[0], Path()) if named else presets()["tiny"]
    files = list(_read_files(top, (), read_published))
    preset_paths = set(presets().values())
    preset_files = [(path, tree) for path, tree in files if path in preset_paths]
    user_files = tuple((path, tree) for path, tree in files if path not in preset_paths)
    *bases, own = [tree for _, tree in user_files] or [{}]
    run_name = top.absolute().parent.name if top.name == HF_CONFIG else top.stem
    return ConfigRequest(
        file=None if top in preset_paths else top,
        preset=preset_files[-1][0].stem if named and preset_files else None,
        defaults=merge({"run": {"dir": f"runs/{run_name}"}}, *(tree for _, tree in preset_files)),
        bases=merge(*bases),
        own=own,
        overrides=_read_overrides(arguments[1:] if named else arguments),
        files=user_files,
    )


def with_overrides(config: Config, *overrides: str) -> Config:
    """A copy of the config with `section.key=value` overrides applied, and checked again."""
    return validate(Config, merge(config.model_dump(mode="json"), _read_overrides(overrides)))


def to_yaml(config: Config) -> str:
    """Every key of the config, as YAML that loads back to an equal config."""
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested keys into dotted ones, such as `train.steps`. A schedule, {step: value}, stays one value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if _is_section(value) else {f"{prefix}{key}": value}
    return flat


def validate(schema: type[S], tree: Any) -> S:
    """Builds `schema` from a tree of keys. The first 20 problems become one UserError, with a line for each."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_explain(schema, problem) for problem in error.errors()[:20])) from None


def _find_config_file(name: str, folder: Path) -> Path:
    """The file that CONFIG or a `base:` names: a path relative to `folder`, a preset, or a Hugging Face folder."""
    path = folder / expand_home(name)
    if path.is_file():
        return path
    if name in presets():
        return presets()[name]
    if (path / HF_CONFIG).is_file():
        return path / HF_CONFIG
    if path.is_dir():
        raise UserError(f"{name} is a folder; give a YAML file, such as {path / 'config.yaml'}, or a preset's name")
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise UserError(f"no config file or preset is named {name}. {did_you_mean(name, [*presets(), *nearby])}")


def _read_files(
    path: Path, children: tuple[Path, ...], read_published: Callable[[Path], Tree] | None
) -> Iterator[tuple[Path, Tree]]:
    """Yields each file of a chain of bases with its keys, the deepest base first.

    `children` are the files that led to this one, by which a cycle is noticed.
    """
    if path.resolve() in children:
        raise UserError(f"{path} is its own base")
    if _is_hf_config(path):
        if not read_published:
            raise UserError(f"{path} is a Hugging Face config, which only the commands read; give a YAML file")
        yield path, {"model": read_published(path)}
        return
    tree = read_mapping(path, f"sections such as `model:` and `train:`. If it is data, give it as data.path={path}")
    if base := tree.pop("base", None):
        yield from _read_files(_find_config_file(str(base), path.parent), (*children, path.resolve()), read_published)
    # A section with nothing under it, such as a bare `model:`, sets no key.
    yield path, {name: keys for name, keys in tree.items() if keys is not None or name not in Config.model_fields}


def _is_hf_config(path: Path) -> bool:
    if path.suffix != ".json" or path.stat().st_size > MAX_FILE_BYTES:
        return False
    try:
        return bool({"architectures", "model_type"} & read_json(path).keys())
    except UserError:  # it is then read as YAML, whose errors name the line
        return False


def _read_overrides(overrides: Sequence[str]) -> Tree:
    """Turns `section.key=value` arguments into a tree.

    Of a key that is given twice the last value counts, so that a wrapper script can append its own.
    """
    texts: dict[str, str] = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (equals and text):
            raise UserError(f"{override!r} is not of the form section.key=value (write null for no value)")
        texts.pop(key, None)
        texts[key] = text
    tree: Tree = {}
    if texts.keys() >= {"train.steps", "train.tokens"} and "null" not in texts["train.tokens"].lower():
        raise UserError("train.steps and train.tokens both set the run's length; give one of them")
    for key, text in texts.items():
        # Only lists, mappings and null are YAML, so a path may hold `#` or `: `.
        value: Any = parse_yaml(text, key) if text[0] in "[{\"'" or text.lower() == "null" else text
        for name in reversed(key.split(".")):
            value = {name: value}
        tree = merge(tree, value)
    return tree


def _is_section(value: Any) -> bool:
    """Whether a value holds keys of its own. A mapping whose keys are steps is a schedule, which is one value."""
    return isinstance(value, dict) and bool(value) and not any(str(key)[:1].isdigit() for key in value)


def merge(*trees: Tree) -> Tree:
    """Lays each tree over those before it. Sections are merged key by key, and any other value is replaced whole.

    `train.steps` and `train.tokens` are two ways to give the run's length, so either replaces the other.
    """
    merged: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            is_empty_section = value == {} and key in Config.model_fields
            if _is_section(merged.get(key)) and (_is_section(value) or is_empty_section):
                merged[key] = merge(_without_other_length(merged[key], value) if key == "train" else merged[key], value)
            else:
                merged[key] = value
    return merged


def _without_other_length(lower: Tree, upper: Tree) -> Tree:
    gives_length = "steps" in upper or upper.get("tokens") is not None
    return {key: value for key, value in lower.items() if not (gives_length and key in ("steps", "tokens"))}


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """The section classes that a key's type mentions, as in `BatchRamp | None` or `list[DataSource]`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def known_keys(schema: type[Section], prefix: str = "") -> Iterator[str]:
    """The dotted name of every section and key of the schema."""
    for name, field in schema.all_fields().items():
        yield prefix + name
        for section in sections_in(field.annotation):
            yield from known_keys(section, f"{prefix}{name}.")


def _explain_unknown_key(schema: type[Section], names: list[str]) -> str:
    """Suggests the same name in another section, or else a similar name in this one."""
    key = ".".join(names)
    keys = list(known_keys(schema))
    if key in keys:  # A file has `train.steps:` as one key.
        return f"write {key} as nested keys: `{key.replace('.', ':` then, indented, `')}:`"
    if elsewhere := [known for known in keys if known.rpartition(".")[2] == names[-1]]:
        return f"unknown key {key}. Did you mean {' or '.join(elsewhere)}?"
    parent = key.removesuffix(names[-1])
    siblings = [known.removeprefix(parent) for known in keys if known.rpartition(".")[0] == parent[:-1]]
    return f"unknown key {key}. {did_you_mean(names[-1], siblings).replace('mean ', 'mean ' + parent)}"


def _explain(schema: type[Section], problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as a line that names the key."""
    names = [part for part in problem["loc"] if isinstance(part, str) and part != "[key]"]
    key, given = ".".join(names), problem["input"]
    if problem["type"] == "extra_forbidden":
        return _explain_unknown_key(schema, names)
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
