"""Gathers all that a folder says about its tokenizer and about generation into one dict, called the settings.

transformers spreads this over tokenizer_config.json, special_tokens_map.json, chat templates and more. The settings
have the form of a tokenizer_config.json, and are saved as one, so that they travel with the tokenizer in a single file.
"""

from collections.abc import Container
from pathlib import Path
from typing import Any

from megatrain.files import read_json

SETTINGS_FILE = "tokenizer_config.json"
GENERATION = "generation_config"  # the key that holds the source's generation_config.json
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# These say how to build the tokenizer from the source's files and code. Once it is built, they would mislead.
_BUILD_KEYS = {"tokenizer_class", "auto_map", "added_tokens_decoder", "backend", "name_or_path", "is_local"}


def read_settings(folder: Path) -> dict[str, Any]:
    """The folder's tokenizer_config.json, with what transformers keeps in files beside it."""
    settings = _read_optional(folder / SETTINGS_FILE)
    older = _read_optional(folder / "special_tokens_map.json")
    # As in transformers, the older file counts only where the newer one does not list the added tokens.
    if "added_tokens_decoder" not in settings and not written_by_megatrain(settings):
        settings |= older
        if added := _read_optional(folder / "added_tokens.json"):
            settings["added_tokens_decoder"] = {str(i): {"content": name} for name, i in added.items()}
    if (template := _read_chat_template(folder)) is not None:
        settings["chat_template"] = template
    generation = _read_generation_config(folder)
    return {GENERATION: generation} | settings if generation else settings


def _read_chat_template(folder: Path) -> str | list[dict[str, str]] | None:
    """The folder's one template as text, several as a list of named ones, or None."""
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    templates = [{"name": name, "template": file.read_text("utf-8")} for name, file in files.items()]
    return templates[0]["template"] if list(files) == ["default"] else templates or None


def _read_generation_config(folder: Path) -> dict[str, Any]:
    """The folder's generation_config.json, on top of the token ids that its config.json names."""
    model = _read_optional(folder / "config.json")
    generation = {key: model[key] for key in ("bos_token_id", "eos_token_id") if model.get(key) is not None}
    generation |= _read_optional(folder / "generation_config.json")
    generation.pop("_from_model_config", None)  # with it, transformers would prefer config.json to these settings
    return generation


def _read_optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def written_by_megatrain(settings: dict[str, Any]) -> bool:
    """Whether these are the settings of `Tokenizer.save`, which describe the model beside them completely."""
    return {"eos_token", "add_bos_token"} <= settings.keys() and _BUILD_KEYS.isdisjoint(settings)


def token_name(token: Any) -> Any:
    """A token's text. transformers writes either just that, or an object that also says how to match it."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(settings: dict[str, Any]) -> set[str]:
    """The special tokens that the settings name."""
    portable = portable_settings(settings)
    names = {name for key, name in portable.items() if key.endswith("_token") and isinstance(name, str)}
    return names | set(portable.get(TOKEN_LISTS[0], ()))


def portable_settings(settings: dict[str, Any], vocabulary: Container[str] | None = None) -> dict[str, Any]:
    """The settings that hold for a finished tokenizer.json, in the form that every release of transformers reads.

    Given a `vocabulary`, it leaves out other tokens, for which transformers would make up ids that no model has.
    """
    portable = {key: value for key, value in settings.items() if key not in _BUILD_KEYS and not key.endswith("_file")}
    if isinstance(templates := portable.get("chat_template"), dict):
        portable["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    listed: list[str] = []
    for tokens in (portable.pop(key, None) or [] for key in TOKEN_LISTS):
        if isinstance(tokens, dict):  # tokens with roles of their own, such as image_token
            portable |= tokens
        else:
            listed += map(token_name, tokens)
    for key in [key for key in portable if key.endswith("_token")]:
        portable[key] = name = token_name(portable[key])
        if name is None or (isinstance(name, str) and vocabulary is not None and name not in vocabulary):
            del portable[key]
    if listed := [name for name in dict.fromkeys(listed) if vocabulary is None or name in vocabulary]:
        portable[TOKEN_LISTS[0]] = listed
    return portable
